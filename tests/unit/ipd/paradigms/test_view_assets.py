"""Tests of the furniture, skies and lights from which views are rendered."""

import numpy as np
import pytest

from ipd.errors import InputError
from ipd.paradigms.geometry import normalise_vectors
from ipd.paradigms.views.furniture import find_libraries, load_parts, read_catalogue
from ipd.paradigms.views.lights import create_sky_light
from ipd.paradigms.views.skies import SKY_DIRECTIONS, SKY_SHAPE, find_skies, look_up_sky
from tests.helpers.view_assets import PYRAMID_OBJ, write_library, write_sky


def test_furniture_has_its_catalogue_size_and_stands_upright(tmp_path):
    (item,) = read_catalogue(write_library(tmp_path / "a.sh3f"))
    parts = load_parts(item)
    assert sorted(len(part.faces) for part in parts) == [2, 4]
    points = np.concatenate([part.vertices for part in parts])
    assert points.min(axis=0) == pytest.approx([-0.3, -0.2, 0])
    assert points.max(axis=0) == pytest.approx([0.3, 0.2, 0.8])
    assert points[points[:, 2].argmax()] == pytest.approx([0, 0, 0.8], abs=1e-6)


def test_model_rotation_is_applied_before_the_size(tmp_path):
    upside_down = {"modelRotation": "1 0 0 0 -1 0 0 0 -1"}
    (item,) = read_catalogue(write_library(tmp_path / "a.sh3f", upside_down))
    points = np.concatenate([part.vertices for part in load_parts(item)])
    assert points[points[:, 2].argmin()] == pytest.approx([0, 0, 0], abs=1e-6)


def test_furniture_of_benchmark_scenes_is_excluded(tmp_path):
    entries = [{"creator": "Jay-Artist & eTeks"}, {"creator": "Scopia"}, {"model": "/a.dae"}]
    items = read_catalogue(write_library(tmp_path / "a.sh3f", *entries))
    assert [item.creator for item in items] == ["Scopia"]


def test_libraries_are_found_in_subdirectories_and_any_letter_case(tmp_path):
    paths = [write_library(tmp_path / name) for name in ("A.SH3F", "more/b.sh3f")]
    assert find_libraries(tmp_path) == paths


@pytest.mark.parametrize("entry", [{"width": "wide"}, {"model": "/missing.obj"}, None])
def test_invalid_library_is_rejected_by_name(tmp_path, entry):
    path = write_library(tmp_path / "bad.sh3f", entry or {})
    if entry is None:
        path.write_bytes(b"not a zip archive")
    with pytest.raises(InputError, match=r"bad\.sh3f: cannot read"):
        find_libraries(tmp_path)


def test_damaged_or_empty_model_is_rejected_before_rendering(tmp_path):
    damaged = write_library(tmp_path / "damaged/a.sh3f")
    damaged.write_bytes(damaged.read_bytes().replace(b"v 0.5 3 0.5", b"v 0.5 9 0.5"))
    empty = write_library(tmp_path / "empty/a.sh3f", obj_text="v 0 0 0\n")
    for path in (damaged, empty):
        with pytest.raises(InputError, match=r"a\.sh3f: cannot read.*pyramid\.obj"):
            find_libraries(path.parent)


def test_model_with_an_invalid_vertex_index_is_rejected_by_name(tmp_path):
    path = write_library(tmp_path / "a.sh3f", obj_text=f"{PYRAMID_OBJ}f 1 2 99\n")
    with pytest.raises(InputError, match=r"a\.sh3f: cannot read pyramid\.obj"):
        load_parts(*read_catalogue(path))


@pytest.mark.parametrize("find_files", [find_libraries, find_skies])
def test_empty_or_missing_directory_is_rejected(tmp_path, find_files):
    for directory in (tmp_path, tmp_path / "missing"):
        with pytest.raises(InputError, match="expected"):
            find_files(directory)


def test_sky_that_is_not_a_panorama_is_rejected(tmp_path):
    write_sky(tmp_path / "square.hdr", (16, 16))
    with pytest.raises(InputError, match=r"square\.hdr.*16×16"):
        find_skies(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_sky_light_comes_from_the_bright_part_of_the_sky(seed):
    row, column = np.random.default_rng(seed).integers(2, [30, 126])
    sky = np.full((*SKY_SHAPE, 3), 1e-7)
    sky[row, column] = 1
    sun_direction = SKY_DIRECTIONS[row, column]
    directions = normalise_vectors(create_sky_light(sky, has_ground=True).positions)
    assert np.median(directions @ sun_direction) == pytest.approx(1, abs=1e-5)
    assert look_up_sky(sky, sun_direction[None, None]) == pytest.approx(1, abs=0.05)
