"""Intrinsic image decomposition (photo = albedo × shading) and illuminant estimation."""

from typing import TYPE_CHECKING, Any

from ipd.errors import InputError

if TYPE_CHECKING:
    from ipd.inference.model import Model, decompose

__all__ = ["InputError", "Model", "decompose"]


def __getattr__(name: str) -> Any:
    # Importing torch takes a second, which would slow down `ipd --help` and spec validation.
    if name in __all__:
        from ipd.inference import model

        return getattr(model, name)
    raise AttributeError(f"module 'ipd' has no attribute {name!r}")
