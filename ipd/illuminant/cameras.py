"""Camera profiles, which define an image's colour space: sRGB, LMS, XYZ or linear camera RGB."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.colorimetry import LMS_TO_XYZ, SRGB_TO_XYZ
from ipd.illuminant.csv_table import normalise_column_name, read_table
from ipd.illuminant.settings import ImageKind
from ipd.images import is_raw_file, read_image, read_sensor_image, read_sensor_matrix

MATRIX_COLUMNS = tuple(f"{row}_{column}" for row in "xyz" for column in "rgb")
_MAX_CONDITION_NUMBER = 1e6


@dataclass(frozen=True, eq=False)
class CameraProfile:
    """The colour space and clipping level of an image's channels."""

    to_xyz: np.ndarray
    """The (3, 3) matrix from the image's linear channels to CIE 1931 XYZ."""
    is_encoded: bool = False
    """Whether a file is decoded from the colour space that it declares (by default sRGB). If False,
    its values are already the linear channels."""
    white_level: float = 1.0
    """The fraction of full scale at which the sensor clips."""

    @property
    def kind(self) -> ImageKind:
        return "rendered" if self.is_encoded else "raw"

    def read_image(self, path: Path) -> np.ndarray:
        """Read an (H, W, 3) image in this camera's linear channels, where full scale is 1."""
        if is_raw_file(path):
            return read_sensor_image(path)
        return read_image(path, srgb=self.is_encoded)


BUILT_IN_CAMERAS = {
    "srgb": CameraProfile(SRGB_TO_XYZ, is_encoded=True),
    "linear_srgb": CameraProfile(SRGB_TO_XYZ),
    "lms": CameraProfile(LMS_TO_XYZ),
    "xyz": CameraProfile(np.eye(3)),
}


def read_cameras(path: Path | None) -> dict[str, CameraProfile]:
    """Read a table with the columns `camera`, `x_r` … `z_b` and optionally `white_level`.

    Returns:
        The profiles by normalised name. The result is empty if `path` is None.

    Raises:
        InputError: If a column is missing, a name is repeated or a matrix is singular.
    """
    if path is None:
        return {}
    table = read_table(path, ("camera",))
    table.require_columns(*MATRIX_COLUMNS, purpose="cameras")
    names = [normalise_column_name(name) for name in table.read_strings("camera")]
    matrices = table.read_numbers(*MATRIX_COLUMNS).reshape(-1, 3, 3)
    white_levels = np.ones(len(names))
    if table.has_columns("white_level"):
        white_levels = table.read_numbers("white_level", low=0.001, high=1)[:, 0]
    for row, name in enumerate(names):
        if name in names[:row]:
            table.add_error([row], f"duplicate camera {name!r}")
    table.raise_for_errors()
    singular_rows = np.flatnonzero(np.linalg.cond(matrices) > _MAX_CONDITION_NUMBER)
    table.add_error(singular_rows, "the matrix x_r … z_b is singular")
    table.raise_for_errors()
    return {
        name: CameraProfile(matrices[row], white_level=float(white_levels[row]))
        for row, name in enumerate(names)
    }


def select_camera(name: str | None, user_cameras: dict[str, CameraProfile]) -> CameraProfile:
    """Return the camera called `name`. The default is the only user camera, or sRGB if none exists.

    Raises:
        InputError: If `name` is unknown, or is empty while there are several user cameras.
    """
    if not name:
        if len(user_cameras) > 1:
            raise InputError(
                f"a camera name is required, because several are defined: {', '.join(user_cameras)}"
            )
        return next(iter(user_cameras.values()), BUILT_IN_CAMERAS["srgb"])
    cameras = BUILT_IN_CAMERAS | user_cameras
    if normalise_column_name(name) not in cameras:
        raise InputError(
            f"unknown camera {name!r}: expected one of {', '.join(cameras)}. "
            "Add its matrix to cameras.csv."
        )
    return cameras[normalise_column_name(name)]


def resolve_camera(path: Path, selected_camera: CameraProfile) -> CameraProfile:
    """Return the profile for `path`. A raw file's embedded matrix overrides a built-in camera."""
    if is_raw_file(path) and selected_camera in BUILT_IN_CAMERAS.values():
        return CameraProfile(read_sensor_matrix(path))
    return selected_camera
