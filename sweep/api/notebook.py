"""The progress display for notebooks: one table that is updated in place."""

import html
import sys
from typing import Any

from sweep.api.result import format_html_table


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookDisplay:
    """A `ProgressDisplay` that writes to the output of a Jupyter cell."""

    is_live = True

    def __init__(self) -> None:
        self._handle: Any = None

    def log(self, line: str) -> None:
        print(line, flush=True)

    def _update_output(self, text: str, markup: str) -> None:
        from IPython.display import display  # an optional dependency

        content = {"text/plain": text, "text/html": markup}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def draw(self, title: str, rows: list[dict[str, Any]]) -> None:
        self._update_output(title, f"<p>{html.escape(title)}</p>{format_html_table(rows)}")

    def clear(self) -> None:
        if self._handle is not None:
            self._update_output("", "")
            self._handle = None
