"""Rendering of the pages of `sweep ui`, whose templates extend the HTML report's."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal, NamedTuple

from plotly.offline import get_plotlyjs

from dashboards.html_report import get_page_script, render_page
from dashboards.page_model import Page

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; "
    "style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
)


class Link(NamedTuple):
    """A hyperlink."""

    text: str
    url: str


class ActionButton(NamedTuple):
    """A button that sends a POST request to `url` once the reader accepts `confirmation`."""

    text: str
    url: str
    confirmation: str
    is_destructive: bool = False


@dataclass(frozen=True)
class Toolbar:
    """The navigation and the actions at the top of a page."""

    breadcrumbs: Sequence[Link]
    links: Sequence[Link] = ()
    buttons: Sequence[ActionButton] = ()
    notice: str = ""
    """The status of an action that is in progress or has finished."""


@functools.cache
def get_scripts() -> dict[str, str]:
    """Return the source of each script that the pages load from /scripts, by file name."""
    live_script = (resources.files("dashboards") / "templates/live/live.js").read_text("utf-8")
    return {"plotly.js": get_plotlyjs(), "page.js": f"{get_page_script()}\n{live_script}"}


def render_live_page(
    kind: Literal["home", "sweep", "trial"],
    page: Page,
    toolbar: Toolbar,
    link_prefix: str,
    **context: Any,
) -> bytes:
    """Render a page that updates itself, as UTF-8.

    Args:
        kind: Selects the template.
        page: The content.
        toolbar: The links and buttons above the content.
        link_prefix: Precedes `Cell.link` in the URLs of table cells.
        context: Further template variables. A trial's page needs `log` and `log_url`.
    """
    html = render_page(
        page, f"live/{kind}.html", toolbar=toolbar, link_prefix=link_prefix, **context
    )
    return html.encode(errors="backslashreplace")
