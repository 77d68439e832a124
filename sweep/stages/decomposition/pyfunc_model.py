"""The MLflow pyfunc model of `ipd-decomposer`.

MLflow copies this file into each registered version, and executes it to load that version.
"""

import base64
import tempfile
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.pyfunc.model import PythonModel

from ipd.errors import InputError
from ipd.images import SUFFIXES, write_image
from ipd.inference.full_size import Decomposition
from ipd.inference.model import Model, decompose

OUTPUT_FORMATS = ("png", "exr", "npy")


def _to_pixel_array(model_input: Any) -> np.ndarray:
    """Convert the input to an array. JSON has no uint8, so integers are read as 8-bit sRGB."""
    pixels = np.asarray(model_input)
    if pixels.dtype.kind == "i":
        if pixels.size and not 0 <= pixels.min() <= pixels.max() <= 255:
            raise InputError(
                f"integer pixels must be from 0 to 255, got {pixels.min()} to {pixels.max()}"
            )
        return pixels.astype(np.uint8)
    return pixels


def _get_layers(decomposition: Decomposition) -> dict[str, np.ndarray]:
    return {"albedo": decomposition.albedo, "shading": decomposition.shading}


def _encode_layer(name: str, layer: np.ndarray, path: Path) -> str:
    """Write `layer` to `path`, whose suffix selects the format, and return the file in base64."""
    write_image(path, layer, brighten=name == "shading")
    return base64.b64encode(path.read_bytes()).decode()


class ServedDecomposer(PythonModel):
    def load_context(self, context: Any) -> None:
        self.model = Model.load(context.artifacts["file"], trust_code=True)

    def _decompose_file(self, request: dict[str, Any]) -> dict[str, Any]:
        suffix = str(request.get("suffix")).lower()
        output_format = str(request.get("format", "")).lower()
        if request.keys() - {"format"} != {"file", "suffix"} or suffix not in SUFFIXES:
            raise InputError(
                f"expected an H×W×3 array, or `file` in base64 with a `suffix` in {SUFFIXES}"
            )
        if output_format and output_format not in OUTPUT_FORMATS:
            raise InputError(f"`format`: expected one of {OUTPUT_FORMATS}, got {output_format!r}")
        with tempfile.TemporaryDirectory() as temp_directory:
            input_path = Path(temp_directory, f"photo{suffix}")
            input_path.write_bytes(base64.b64decode(str(request["file"]), validate=True))
            layers = _get_layers(decompose(input_path, self.model))
            if not output_format:
                return layers
            output_path = Path(temp_directory, f"layer.{output_format}")
            return {name: _encode_layer(name, layer, output_path) for name, layer in layers.items()}

    def predict(self, context: Any, model_input: np.ndarray, params: Any = None) -> dict[str, Any]:
        """Decompose one photo.

        Args:
            context: Unused.
            model_input: An H×W×3 array, or `{"file": <base64>, "suffix": ".jpg"}` with an optional
                `"format"` from OUTPUT_FORMATS.
            params: Unused.

        Returns:
            `albedo` and `shading` as linear arrays, or as base64 files if `format` is set.

        Raises:
            MlflowException: The input is invalid. A model server responds with status 400.
        """
        try:
            if isinstance(model_input, dict):
                return self._decompose_file(model_input)
            return _get_layers(decompose(_to_pixel_array(model_input), self.model))
        except ValueError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(ServedDecomposer())
