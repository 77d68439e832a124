"""Perceptual hashes, which identify an image after it is resized, re-encoded or re-exposed.

A fingerprint is the signs of the lowest 16×16 DCT coefficients of the grey image, in hexadecimal.
Model files and split histories store fingerprints, so their definition must not change.
"""

import contextlib
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from ipd.files import write_atomically
from ipd.images.pixels import GAMMA
from ipd.images.reading import read_image

THUMBNAIL_PX = 64
FREQUENCY_COUNT = 16
BIT_COUNT = FREQUENCY_COUNT**2
MAX_DISTANCE_BITS = 50
"""The largest Hamming distance between copies. Unrelated images differ by about 128 bits."""
MIN_CONTRAST = 1e-3
"""An image whose encoded thumbnail has a lower standard deviation has no fingerprint."""
THREAD_COUNT = 4
_QUERY_BATCH_SIZE = 256


def compute_fingerprint(image: np.ndarray) -> str:
    """Return the fingerprint of a linear (H, W, 3) image, or "" if the image is uniform."""
    size = (THUMBNAIL_PX, THUMBNAIL_PX)
    linear = cv2.resize(np.asarray(image, np.float32), size, interpolation=cv2.INTER_AREA)
    thumbnail = linear.clip(0).mean(axis=2) ** (1 / GAMMA)
    if thumbnail.std() < MIN_CONTRAST:
        return ""
    coefficients = cv2.dct(thumbnail)[:FREQUENCY_COUNT, :FREQUENCY_COUNT]
    return np.packbits(coefficients > 0).tobytes().hex()


def _read_cache(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def fingerprint_files(
    paths: Iterable[Path], cache_directory: Path | None = None
) -> dict[Path, str]:
    """Return the fingerprint of each image file.

    Args:
        paths: The image files.
        cache_directory: Keeps fingerprints by file content, so that no file is decoded twice.

    Raises:
        InputError: A file is not a readable image.
    """
    paths = list(dict.fromkeys(paths))
    cache_files = {
        parent: cache_directory / hashlib.sha256(bytes(parent.resolve())).hexdigest()[:32]
        for parent in {path.parent for path in paths}
        if cache_directory
    }
    cached = {parent: _read_cache(file) for parent, file in cache_files.items()}
    computed: dict[Path, dict[str, str]] = defaultdict(dict)

    def fingerprint_file(path: Path) -> str:
        with path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        fingerprint = cached.get(path.parent, {}).get(checksum)
        if fingerprint is None:
            fingerprint = computed[path.parent][checksum] = compute_fingerprint(read_image(path))
        return fingerprint

    pool = ThreadPoolExecutor(THREAD_COUNT)
    try:
        return dict(zip(paths, pool.map(fingerprint_file, paths), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
        for parent in computed.keys() & cache_files.keys():
            entries = json.dumps(cached[parent] | computed[parent])
            with contextlib.suppress(OSError):
                write_atomically(cache_files[parent], entries.encode())


def _to_signs(fingerprints: Sequence[str]) -> np.ndarray:
    """Return (N, BIT_COUNT) values of ±1. An empty fingerprint gives zeros, which match nothing."""
    data = b"".join(bytes.fromhex(value or "00" * (BIT_COUNT // 8)) for value in fingerprints)
    bits = np.unpackbits(np.frombuffer(data, np.uint8)).reshape(-1, BIT_COUNT)
    is_present = np.array([bool(value) for value in fingerprints], bool)
    return (2 * bits.astype(np.float32) - 1) * is_present[:, None]


def find_copies(queries: Sequence[str], references: Sequence[str]) -> Iterator[list[int]]:
    """For each of `queries`, yield the indices of its copies in `references`, nearest first."""
    reference_signs = _to_signs(references).T
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        for similarities in _to_signs(queries[start : start + _QUERY_BATCH_SIZE]) @ reference_signs:
            indices = np.flatnonzero(similarities >= BIT_COUNT - 2 * MAX_DISTANCE_BITS)
            yield indices[np.argsort(-similarities[indices], kind="stable")].tolist()
