"""Conversion of a trial's files in the object store to the artifacts of its MLflow run."""

import io
import uuid
from collections.abc import Callable

from sweep.errors import format_error
from sweep.naming import to_safe_name
from sweep.results.records import ReportRecord
from sweep.storage.layout import ARTIFACTS, ERROR_FILE
from sweep.storage.object_store import ObjectStore

THUMBNAIL_PX = 256
CHART_IMAGES_PREFIX = "images/"
"""The artifact directory that MLflow's image charts read."""


def collect_artifacts(
    store: ObjectStore,
    trial_prefix: str,
    reports: list[ReportRecord],
    *,
    failed: bool,
    warn: Callable[[str], None],
) -> dict[str, bytes]:
    """Read the artifacts and images of `reports`, and return them by their paths in the run.

    Args:
        store: The object store.
        trial_prefix: The trial's prefix in `store`.
        reports: The reports whose files to read.
        failed: Whether to include the trial's traceback.
        warn: Receives a message for each image that cannot be decoded.
    """
    latest_reports = {name: report for report in reports for name in report.files}
    files: dict[str, bytes] = {}
    for name in [*latest_reports, ERROR_FILE] if failed else latest_reports:
        data = store.get(f"{trial_prefix}/{name}")
        if data is None:
            continue
        kind, _, path = name.partition("/")
        if kind == ARTIFACTS:
            files[to_safe_name(path)] = data
            continue
        index, _, key = path.partition("/")
        try:
            files |= _create_chart_files(data, to_safe_name(key), latest_reports[name])
        except Exception as error:  # Pillow raises many exception types for invalid images.
            reason = format_error(error)[:40]
            warn(f"the image {key} is not charted, and is stored as a file ({reason})")
            files[f"uncharted/{index}/{to_safe_name(key)}"] = data
    return files


def _create_chart_files(data: bytes, key: str, report: ReportRecord) -> dict[str, bytes]:
    """Return the files of `log_image`, with deterministic names and faster compression."""
    from PIL import Image

    parts = [key.replace("/", "~"), "step", report.step, "timestamp", int(1000 * report.time)]
    stem = CHART_IMAGES_PREFIX + "+".join(map(str, [*parts, uuid.UUID(int=report.index)]))
    image, png_buffer, thumbnail_buffer = Image.open(io.BytesIO(data)), io.BytesIO(), io.BytesIO()
    image.save(png_buffer, "PNG", compress_level=1)
    image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    image.save(thumbnail_buffer, "WEBP", method=0)
    return {
        f"{stem}.png": png_buffer.getvalue(),
        f"{stem}+compressed.webp": thumbnail_buffer.getvalue(),
    }
