import shutil

import numpy as np
import pytest
from PIL import Image

from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.images.fingerprints import compute_fingerprint, find_copies, fingerprint_files


@pytest.mark.parametrize(
    ("width", "suffix", "quality"), [(256, ".jpg", 75), (96, ".webp", 50), (900, ".jpg", 20)]
)
def test_resized_and_reencoded_image_matches_only_its_original(tmp_path, width, suffix, quality):
    originals = sorted(ROOMS_DIRECTORY.glob("*.jpg"))
    copies = [tmp_path / f"{index}{suffix}" for index in range(12)]
    for original, copy in zip(originals, copies, strict=False):
        with Image.open(original) as image:
            image.resize((width, width * image.height // image.width)).save(copy, quality=quality)
    queries, references = (list(fingerprint_files(paths).values()) for paths in (copies, originals))
    assert list(find_copies(queries, references)) == [[index] for index in range(12)]


def test_uniform_images_are_not_copies_of_each_other():
    fingerprints = [compute_fingerprint(np.full((9, 9, 3), level)) for level in (0, 0.5)]
    assert list(find_copies(fingerprints, fingerprints)) == [[], []]


def test_cached_fingerprint_changes_with_the_file_content(tmp_path):
    for name in ("001.jpg", "002.jpg", "001.jpg"):
        path = shutil.copyfile(ROOMS_DIRECTORY / name, tmp_path / "photo.jpg")
        assert fingerprint_files([path], tmp_path / "cache") == fingerprint_files([path])
