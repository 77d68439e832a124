"""The MLflow pyfunc model of an illuminant prior.

MLflow copies this file into each registered version, and executes it when the version is loaded.
"""

import dataclasses
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.pyfunc.model import PythonModel

from ipd.illuminant.estimator import Estimator
from ipd.illuminant.photo import estimate_light
from ipd.images import to_linear


class ServedPrior(PythonModel):
    def load_context(self, context: Any) -> None:
        self.estimator = Estimator.load(Path(context.artifacts["file"]))

    def predict(self, context: Any, model_input: np.ndarray, params: Any = None) -> dict[str, Any]:
        """Estimate the illuminant of one image.

        Args:
            context: MLflow's model context.
            model_input: An (H, W, 3) array of 8-bit sRGB integers (0 to 255) or linear sRGB floats.
            params: Unused.

        Returns:
            The fields of `Light`, as in the output of `ipd illuminant --json`.

        Raises:
            MlflowException: If the image is invalid.
        """
        try:
            pixels = np.asarray(model_input)
            if pixels.dtype.kind == "i" and np.array_equal(pixels, pixels.astype(np.uint8)):
                pixels = pixels.astype(np.uint8)  # JSON input loses the uint8 dtype.
            return dataclasses.asdict(estimate_light(to_linear(pixels), self.estimator))
        except ValueError as error:
            raise mlflow.MlflowException.invalid_parameter_value(str(error)) from error


mlflow.models.set_model(ServedPrior())
