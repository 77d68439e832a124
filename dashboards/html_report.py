"""Rendering of a `Page` as one self-contained HTML file."""

import base64
import functools
import hashlib
import math
import re
import time
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import yaml
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from dashboards import html_tables
from dashboards.glossary import Glossary
from dashboards.page_model import ImageViewer, Page

HEADINGS = {
    "running": "Running trials",
    "winner": "Best trial",
    "pareto": "Trade-offs",
    "evidence": "Evaluation",
    "pictures": "Images",
    "progress": "Search progress",
    "settings": "Parameter importance",
    "trials": "Trials",
    "cost": "Compute cost",
}
"""The page's headings in order, by topic. Stored report sections refer to these keys."""
PAGE_SCRIPT_FILES = ("filters.js", "tables.js", "image_viewer.js", "charts.js")
REPORT_SCRIPT_FILES = ("logs.js", "refresh.js")
"""The scripts that only the self-contained report needs."""
LOG_URL_PREFIX = "#log/"
"""The prefix of the links that logs.js handles."""


class InlineScript(NamedTuple):
    """A script, with the hash by which the content security policy allows it."""

    source: str
    sha256: str


def _to_data_url(image: bytes) -> str:
    image_format = "png" if image[1:4] == b"PNG" else "jpeg"
    return f"data:image/{image_format};base64,{base64.b64encode(image).decode()}"


def _serialize_viewer(viewer: ImageViewer) -> dict[str, Any]:
    """Return the input of image_viewer.js. Samples refer to deduplicated `urls` by index."""
    indices: dict[bytes, int] = {}
    samples = []
    for sample in viewer.samples:
        images = [
            [indices.setdefault(image, len(indices)) for image in layers]
            for layers in sample.images
        ]
        samples.append(sample._asdict() | {"images": images})
    urls = list(map(_to_data_url, indices))
    return {"models": viewer.models, "layers": viewer.layers, "samples": samples, "urls": urls}


def _render_text(text: str) -> Markup:
    """Escape `text` and wrap its backtick-quoted spans in `<code>`."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinities, which JSON cannot represent, with None at any depth.

    Sums of very large scores can overflow to infinity.
    """
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _concatenate_scripts(file_names: tuple[str, ...]) -> str:
    directory = resources.files("dashboards") / "templates"
    return "\n".join((directory / name).read_text("utf-8") for name in file_names)


def get_page_script() -> str:
    """Return the JavaScript of the tables, image viewers and charts. Charts also need plotly.js."""
    return _concatenate_scripts(PAGE_SCRIPT_FILES)


@functools.cache
def _get_inline_scripts() -> list[InlineScript]:
    sources = [_concatenate_scripts(PAGE_SCRIPT_FILES + REPORT_SCRIPT_FILES), get_plotlyjs()]
    return [
        InlineScript(source, base64.b64encode(hashlib.sha256(source.encode()).digest()).decode())
        for source in sources
    ]


@functools.cache
def get_environment() -> jinja2.Environment:
    """Return the environment of this package's templates, which escapes all values."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dashboards", "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        estimate_min_width_em=html_tables.estimate_min_width_em,
        render_column_name=html_tables.render_column_name,
        render_rows=html_tables.render_rows,
        render_text=_render_text,
        replace_non_finite=_replace_non_finite,
        serialize_viewer=_serialize_viewer,
        to_data_url=_to_data_url,
    )
    environment.globals.update(
        get_inline_scripts=_get_inline_scripts, headings=HEADINGS, link_prefix=LOG_URL_PREFIX
    )
    return environment


def render_page(page: Page, template_name: str = "report.html", **context: Any) -> str:
    """Render `page`, by default as HTML that embeds its scripts and images and makes no requests.

    Args:
        page: The content.
        template_name: `report.html`, or a template that extends it.
        context: Further template variables. `link_prefix` precedes `Cell.link` in links.
            `expiry_time` is the Unix time by which a running sweep will have rewritten the page.
    """
    blocks_by_topic = {
        topic: blocks
        for topic in HEADINGS
        if (blocks := [block for block in page.blocks if block.topic == topic])
    }
    template = get_environment().get_template(template_name)
    return template.render(
        page=page,
        blocks_by_topic=blocks_by_topic,
        glossary=Glossary(page.has_image_terms),
        timestamp=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        spec_yaml=yaml.safe_dump(page.spec, sort_keys=False, default_flow_style=None),
        **context,
    )
