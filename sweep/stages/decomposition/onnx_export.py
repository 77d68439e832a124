"""Conversion of a registered decomposer to ONNX, for `sweep export`."""

import importlib.util

from ipd.errors import InputError
from sweep.stages.decomposition.scores import load_trusted_model

REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def convert_to_onnx(model: bytes, *, linear: bool) -> bytes:
    """Convert a model file to an ONNX file.

    Args:
        model: The content of a trusted model file.
        linear: Whether the graph takes linear float32 pixels instead of sRGB uint8.

    Raises:
        InputError: The optional ONNX packages are not installed.
    """
    if missing := [name for name in REQUIRED_PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"ONNX needs {', '.join(missing)}. Install this package's `onnx` extra.")
    from ipd.onnx_export.model import export_onnx

    return export_onnx(load_trusted_model(model), linear=linear)
