"""Helpers that open pages in Chromium, which is restricted to loopback."""

import contextlib
import io
import shutil

import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.helpers.harness import skip_unless

DESKTOP_VIEWPORT = {"width": 1366, "height": 768}
MOBILE_VIEWPORT = {"width": 400, "height": 800}
A4_VIEWPORT = {"width": 695, "height": 1000}
"""The width is that of an A4 page between the HTML report's print margins."""
TIMEOUT_MS = 90_000
_LOCAL_URL_PREFIXES = ("http://127.0.0.1", "file:", "data:", "blob:")
_FIND_OVERFLOWING_ELEMENTS = """selector => [...document.querySelectorAll(selector)]
    .filter(element => element.getBoundingClientRect().right > innerWidth + 1)
    .map(element => element.outerHTML.slice(0, 200))"""


@contextlib.contextmanager
def open_browser_page():
    """Yield a page that collects its `errors` and the URLs of its `external_requests`."""
    chromium = skip_unless(shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        block_dns = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[block_dns])
        page = browser.new_page(viewport=DESKTOP_VIEWPORT)
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        page.external_requests, page.errors = [], []

        def on_request(request):
            if not request.url.startswith(_LOCAL_URL_PREFIXES):
                page.external_requests.append(request.url)

        def on_console_message(message):
            if message.type == "error":
                page.errors.append(message.text)

        page.on("request", on_request)
        page.on("console", on_console_message)
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        yield page


def open_report(page, path):
    """Open the HTML report at `path` and wait until its charts are drawn."""
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn], body:not(:has(.chart))")


def find_block(page, title):
    """Return the first block whose heading contains `title`."""
    return page.locator("article", has=page.locator("h3", has_text=title)).first


def read_table_rows(page, title):
    """Return the visible rows of the table in the block `title`, as dicts by column name."""
    read_cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    columns, *rows = find_block(page, title).locator("tr:visible").evaluate_all(read_cells)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def read_chart_traces(page, title):
    """Return the plotly.js traces of the first chart in the block `title`."""
    return find_block(page, title).locator(".chart").first.evaluate("chart => chart.data")


def capture_pixels(element):
    """Return a screenshot of `element` as a 24×32×3 RGB array in [0, 255]."""
    screenshot = Image.open(io.BytesIO(element.screenshot())).convert("RGB")
    return np.asarray(screenshot.resize((32, 24), Image.BOX), float)


def assert_fits_mobile_and_print(page):
    """Assert that nothing overflows in print, and that only tables scroll on a phone."""
    page.emulate_media(media="print")
    page.set_viewport_size(A4_VIEWPORT)
    assert page.evaluate(_FIND_OVERFLOWING_ELEMENTS, "th, td, img, .chart svg, p") == []
    page.emulate_media(media="screen")
    page.set_viewport_size(MOBILE_VIEWPORT)
    page.reload()
    page.wait_for_selector("body[data-drawn]")
    assert page.evaluate("document.documentElement.scrollWidth") == MOBILE_VIEWPORT["width"]
    assert page.evaluate(_FIND_OVERFLOWING_ELEMENTS, ".chart svg, .layers img, select, p") == []
