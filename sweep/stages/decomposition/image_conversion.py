"""Preparation of the user's images for the store.

All images are validated. They are downsized if no score depends on their resolution.
"""

import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ipd.images import read_image, rescale_image, to_srgb8
from ipd.paradigms.photos import PHOTO_PX, read_training_photo
from sweep.stages.base import StoredHeaders
from sweep.storage.datasets import LocalFiles

CONVERSION_VERSION = f"long edge {PHOTO_PX}, converted to sRGB"
"""Identifies the conversion of downsized images. It is part of their dataset's digest."""
_LEGACY_CONVERSION_VERSION = f"long edge {PHOTO_PX}"
"""Identifies the earlier conversion, which ignored colour profiles."""


def _encode_png(linear_image: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(to_srgb8(linear_image)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _read_validated_file(path: Path) -> bytes:
    if path.suffix.lower() not in (".json", ".sh3f"):
        read_image(path)
    return path.read_bytes()


def _convert_photo(path: Path) -> bytes:
    return _encode_png(read_training_photo(path))


def _convert_frame(path: Path) -> bytes:
    """Downsize a frame or mask. Keep its brightness, since `stack_error` skips clipped pixels."""
    image = read_image(path)
    image = rescale_image(image, min(1, PHOTO_PX / max(image.shape)))
    return _encode_png((image > 0).astype(np.float32) if path.stem.lower() == "mask" else image)


def index_by_digest(paths: Iterable[Path]) -> dict[str, Path]:
    """Return `paths` by the digests of their contents, which removes duplicates."""
    digests = LocalFiles({str(path): path for path in paths}).digests
    return {digest: Path(name) for name, digest in digests.items()}


def create_original_files(paths: Iterable[Path], root: Path) -> LocalFiles:
    """Return a dataset that stores `paths` unchanged, under their names relative to `root`."""
    paths_by_name = {path.relative_to(root).as_posix(): path for path in paths}
    return LocalFiles(paths_by_name, _read_validated_file)


def create_photo_files(paths_by_digest: dict[str, Path]) -> LocalFiles:
    """Return a dataset that stores downsized photos, named by the digests of their originals."""
    paths = {f"{digest}.png": path for digest, path in paths_by_digest.items()}
    return LocalFiles(paths, _convert_photo, CONVERSION_VERSION, {name: name for name in paths})


def create_frame_files(paths_by_name: dict[str, Path]) -> LocalFiles:
    """Return a dataset that stores downsized stack frames and masks."""
    return LocalFiles(paths_by_name, _convert_frame, CONVERSION_VERSION)


def match_stored_version(name: str, files: LocalFiles, stored_headers: StoredHeaders) -> LocalFiles:
    """Return `files` with the legacy conversion version if a resumed sweep's dataset `name` has it.

    All trials of a sweep then read the same pixels.
    """
    if files.version != CONVERSION_VERSION:
        return files
    legacy_files = replace(files, version=_LEGACY_CONVERSION_VERSION, known_digests=files.digests)
    stored_digests = {header.identity.data.get(name) for header in stored_headers()}
    return legacy_files if legacy_files.dataset.digest in stored_digests else files
