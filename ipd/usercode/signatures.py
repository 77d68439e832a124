"""Inspection of the signatures of user functions."""

import inspect
import sys
from collections.abc import Callable, Mapping


def get_parameters(function: Callable) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, even if an annotation uses a TYPE_CHECKING import."""
    if sys.version_info < (3, 14):  # on a bare GPU image
        return inspect.signature(function).parameters
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
