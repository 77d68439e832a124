"""Progress events from the driver to the caller: marked JSON lines in the driver's output."""

import contextlib
import json
import os
from typing import Any

_EVENT_MARKER = "\x1esweep:"


def send_event(method_name: str, *arguments: Any) -> None:
    """Ask the caller to call a method of its `ProgressDisplay`."""
    with contextlib.suppress(BrokenPipeError):  # the sweep shuts down cleanly if the caller died
        os.write(1, f"{_EVENT_MARKER}{json.dumps([method_name, *arguments])}\n".encode())


def parse_output_line(line: str) -> tuple[str, list[Any]]:
    """Split `line` into ordinary output and an event, which is an empty list if there is none."""
    text, _, event = line.partition(_EVENT_MARKER)
    with contextlib.suppress(ValueError):  # there is no event, or other output interleaved with it
        return text, json.loads(event)
    return text, []
