"""Small furniture libraries and environment maps, generated for tests."""

import zipfile

import cv2
import numpy as np

from ipd.paradigms.views.furniture import CATALOGUE_NAME

# A pyramid with a square base, and its apex at +y, which is up in an OBJ file.
PYRAMID_OBJ = """v 0 0 0
v 1 0 0
v 1 0 1
v 0 0 1
v 0.5 3 0.5
usemtl base
f 1 2 3 4
usemtl sides
f 1 5 2
f 2 5 3
f 3 5 4
f 4 5 1
"""
DEFAULT_ENTRY = {
    **{"model": "/pyramid.obj", "category": "Living room", "creator": "Tests"},
    **{"width": 60, "depth": 40, "height": 80},
}


def write_library(path, *entries, obj_text=PYRAMID_OBJ):
    """Write a library whose catalogue has each of `entries`, over DEFAULT_ENTRY."""
    lines = [
        f"{key}#{number}={value}"
        for number, entry in enumerate(entries or [{}], 1)
        for key, value in (DEFAULT_ENTRY | entry).items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(CATALOGUE_NAME, "\r\n".join(lines))
        archive.writestr("pyramid.obj", obj_text)
    return path


def write_sky(path, shape=(16, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.random.default_rng(0).lognormal(size=(*shape, 3)).astype(np.float32))
    return path
