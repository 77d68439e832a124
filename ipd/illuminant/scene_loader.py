"""Loading and validation of a user's scene directory. All errors are reported before fitting."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.cameras import CameraProfile, read_cameras, resolve_camera, select_camera
from ipd.illuminant.colorimetry import is_visible, xyz_to_uv
from ipd.illuminant.constancy import MIN_CONTEXTS, AchromaticObservations, average_by_context
from ipd.illuminant.csv_table import CsvTable, read_table
from ipd.illuminant.sampling import ViewingGeometry, create_view
from ipd.illuminant.scenes import MIN_TRAINING_SCENES, IlluminantScenes, to_view_array

MAX_SCENES = 5000
_MIN_LIGHT_RANGE_UV = 0.002
_TABLE_SUFFIXES = (".csv", ".tsv")
_SETTING_COLUMNS = ("setting_u", "setting_v")
_LIGHT_UV_COLUMNS = ("illuminant_u", "illuminant_v")
_LIGHT_RGB_COLUMNS = ("r", "g", "b")


def load_scene_directory(
    directory: Path, working_px: int
) -> IlluminantScenes | AchromaticObservations:
    """Load the scenes that the table in `directory` lists.

    Args:
        directory: Contains `scenes.csv`, the images and optionally `cameras.csv`.
        working_px: The longer side to which images are downsampled.

    Returns:
        The scenes, or only the achromatic settings if the table has no `image` column.

    Raises:
        InputError: If a table or an image is invalid. Errors in rows are listed by line number.
    """
    table_path, cameras_path = _find_tables(directory)
    table = read_table(table_path, ("image", "setting_u"))
    if not table.has_columns("image"):
        return _read_observations(table)
    has_settings = table.has_columns(*_SETTING_COLUMNS)
    if not (
        has_settings
        or table.has_columns(*_LIGHT_UV_COLUMNS)
        or table.has_columns(*_LIGHT_RGB_COLUMNS)
    ):
        raise InputError(
            f"{table_path}: no target columns. Add achromatic settings (setting_u, setting_v) or "
            "measured lights (r, g, b or illuminant_u, illuminant_v). "
            f"Found columns: {', '.join(table.columns)}."
        )
    names = _read_image_names(table, directory)
    cameras = _resolve_cameras(
        table, [directory / name for name in names], read_cameras(cameras_path)
    )
    geometries = _read_geometries(table) if has_settings else [None] * len(table)
    settings = _read_chromaticities(table, _SETTING_COLUMNS) if has_settings else None
    to_xyz = np.array([camera.to_xyz for camera in cameras])
    lights = _read_lights(table, to_xyz)
    folds, observers = _read_labels(table, "fold"), _read_labels(table, "observer")
    table.raise_for_errors()

    # A scene is an image with a viewing geometry, and is identified by its first row.
    first_rows: dict[tuple[str, ViewingGeometry | None], int] = {}
    scene_keys = zip(names, geometries, strict=True)
    scene_ids = np.array([first_rows.setdefault(key, row) for row, key in enumerate(scene_keys)])
    _validate_repeated_images(table, names, to_xyz, lights, folds, allow_repeats=has_settings)
    rows = np.array(list(first_rows.values()))
    if not MIN_TRAINING_SCENES <= len(rows) <= MAX_SCENES:
        raise InputError(
            f"{table_path}: expected {MIN_TRAINING_SCENES} to {MAX_SCENES} scenes, got {len(rows)}."
        )
    views = []
    for row in rows.tolist():
        try:
            image = cameras[row].read_image(directory / names[row])
        except InputError as error:
            table.add_error([row], str(error))
            continue
        try:
            views.append(create_view(image, cameras[row], working_px, geometries[row]))
        except InputError as error:
            table.add_error([row], f"{names[row]}: {error}")
    table.raise_for_errors()
    if settings is not None:
        settings = average_by_context(settings, scene_ids, observers).to_numpy()
    return IlluminantScenes(
        names=np.array(names)[rows],
        views=to_view_array(views),
        to_xyz=to_xyz[rows],
        lights=None if lights is None else lights[rows],
        achromatic_settings=settings,
        folds=None if folds is None else folds[rows],
    )


def _find_tables(directory: Path) -> tuple[Path, Path | None]:
    """Return the paths of the scene table and, if there is one, the camera table."""
    if not directory.is_dir():
        raise InputError(
            f"{directory}: no such directory. Pass the directory that contains scenes.csv."
        )
    files = sorted(path for path in directory.iterdir() if not path.name.startswith((".", "~")))
    tables = [path for path in files if path.suffix.lower() in _TABLE_SUFFIXES]
    camera_tables = [path for path in tables if path.stem.lower() == "cameras"]
    candidates = [path for path in tables if path not in camera_tables]
    scene_tables = [
        path for path in candidates if path.stem.lower() in ("scenes", "settings")
    ] or candidates
    if not scene_tables:
        raise InputError(
            f"{directory}: no scene table found. Save one as scenes.csv, in the format 'CSV UTF-8'."
        )
    for paths in (scene_tables, camera_tables):
        if len(paths) > 1:
            raise InputError(
                f"{directory}: ambiguous tables: {', '.join(path.name for path in paths)}. "
                "Keep one scenes.csv and at most one cameras.csv."
            )
    return scene_tables[0], next(iter(camera_tables), None)


def _read_image_names(table: CsvTable, directory: Path) -> list[str]:
    names = [name.replace("\\", "/") for name in table.read_strings("image")]
    if (image_count := len(set(names))) > MAX_SCENES:
        raise InputError(f"{table.path}: expected at most {MAX_SCENES} images, got {image_count}.")
    for row, name in enumerate(names):
        if name and not (directory / name).is_file():
            table.add_error([row], f"image {name} not found in {directory}")
    return names


def _read_labels(table: CsvTable, column: str) -> np.ndarray | None:
    """Read an optional grouping column, ignoring case, spacing and a trailing `.0`."""
    if not table.has_columns(column):
        return None
    cells = (
        " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
        for cell in table.read_strings(column)
    )
    return np.array([re.sub(r"^(\d+)[.,]0+$", r"\1", cell) for cell in cells])


def _resolve_cameras(
    table: CsvTable, image_paths: list[Path], user_cameras: dict[str, CameraProfile]
) -> list[CameraProfile]:
    cameras = []
    for row, name in enumerate(table.columns.get("camera", [""] * len(table))):
        try:
            cameras.append(resolve_camera(image_paths[row], select_camera(name, user_cameras)))
        except InputError as error:
            table.add_error([row], str(error))
            cameras.append(CameraProfile(np.full((3, 3), np.nan)))
    return cameras


def _read_geometries(table: CsvTable) -> list[ViewingGeometry | None]:
    table.require_columns(
        "fov_deg", "patch_x", "patch_y", purpose="achromatic settings with images"
    )
    fov_deg = table.read_numbers("fov_deg", low=1, high=170)
    columns = [fov_deg, table.read_numbers("patch_x", "patch_y", low=0, high=1)]
    if table.has_columns("patch_deg"):
        patch_deg = table.read_numbers("patch_deg", low=0, high=90)
        table.add_error(np.flatnonzero(patch_deg >= fov_deg), "patch_deg must be less than fov_deg")
        columns.append(patch_deg)
    return [ViewingGeometry(*values) for values in np.hstack(columns).tolist()]


def _validate_chromaticities(table: CsvTable, uv: np.ndarray, columns: tuple[str, ...]) -> None:
    for row in np.flatnonzero(np.isfinite(uv).all(axis=1) & ~is_visible(uv)).tolist():
        u, v = uv[row]
        table.add_error(
            [row], f"{', '.join(columns)}: u′v′ ({u:.4g}, {v:.4g}) is outside the visible gamut"
        )


def _read_chromaticities(table: CsvTable, columns: tuple[str, str]) -> np.ndarray:
    uv = table.read_numbers(*columns)
    _validate_chromaticities(table, uv, columns)
    return uv


def _read_lights(table: CsvTable, to_xyz: np.ndarray) -> np.ndarray | None:
    """Read the measured lights as u′v′, or return None if the table has none."""
    if table.has_columns(*_LIGHT_UV_COLUMNS):
        return _read_chromaticities(table, _LIGHT_UV_COLUMNS)
    if not table.has_columns(*_LIGHT_RGB_COLUMNS):
        return None
    rgb = table.read_numbers(*_LIGHT_RGB_COLUMNS)
    is_invalid = (rgb <= 0).any(axis=1)
    table.add_error(np.flatnonzero(is_invalid), "r, g and b must all be above 0")
    rgb[is_invalid] = np.nan
    uv = xyz_to_uv(np.einsum("nij,nj->ni", to_xyz, rgb))
    _validate_chromaticities(table, uv, _LIGHT_RGB_COLUMNS)
    return uv


def _validate_repeated_images(
    table: CsvTable,
    names: list[str],
    to_xyz: np.ndarray,
    lights: np.ndarray | None,
    folds: np.ndarray | None,
    *,
    allow_repeats: bool,
) -> None:
    """Require all rows of an image to have the same camera, light and fold."""
    first_rows: dict[str, int] = {}
    for row, name in enumerate(names):
        first_row = first_rows.setdefault(name, row)
        if first_row == row:
            continue
        message = f"{name} is also on line {table.line_numbers[first_row]}"
        if not allow_repeats:
            table.add_error([row], f"{message}. Each image must have exactly one measured light")
            continue
        for attribute, values in (("camera", to_xyz), ("light", lights), ("fold", folds)):
            if values is not None and not np.array_equal(values[row], values[first_row]):
                table.add_error([row], f"{message}, with a different {attribute}")
    table.raise_for_errors()


def _read_observations(table: CsvTable) -> AchromaticObservations:
    table.require_columns(
        *_SETTING_COLUMNS, *_LIGHT_UV_COLUMNS, purpose="achromatic settings without images"
    )
    settings = _read_chromaticities(table, _SETTING_COLUMNS)
    lights = _read_chromaticities(table, _LIGHT_UV_COLUMNS)
    observers, light_names, conditions = (
        _read_labels(table, column) for column in ("observer", "illuminant", "condition")
    )
    table.raise_for_errors()
    contexts = (
        np.array([f"({u:.4f}, {v:.4f})" for u, v in lights]) if light_names is None else light_names
    )
    if conditions is not None:
        contexts = conditions + ": " + contexts
    if len(set(contexts)) < MIN_CONTEXTS or np.ptp(lights, axis=0).max() < _MIN_LIGHT_RANGE_UV:
        raise InputError(
            f"{table.path}: the constancy analysis requires settings under at least "
            f"{MIN_CONTEXTS} different lights."
        )
    return AchromaticObservations(contexts, observers, lights, settings)
