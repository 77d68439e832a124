"""The `ipd illuminant` command."""

import json
import subprocess
import sys

import numpy as np
from PIL import Image

from ipd.illuminant.colorimetry import compute_angle_deg, uv_to_srgb, uv_to_xyz
from ipd.illuminant.estimator import SHIPPED_PRIOR_PATHS
from ipd.images import SRGB_TO_XYZ, read_image, write_image
from ipd.paradigms.photos import find_photos
from tests.helpers.illuminant_fixtures import render_surfaces
from tests.helpers.image_files import (
    CHROMATICITIES,
    XYZ_TO_CAMERA,
    encode_pixels,
    make_icc_profile,
    write_dng,
)

WARM_UV = (0.24, 0.51)
PHOTO = read_image(find_photos(None)[0])


def run_illuminant(*arguments):
    command = [sys.executable, "-c", "from ipd.cli import main; main()", "illuminant"]
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, encoding="utf-8", check=False
    )


def test_shipped_prior_estimates_and_removes_a_warm_cast(tmp_path):
    write_image(tmp_path / "room.png", (PHOTO * uv_to_srgb(np.array(WARM_UV)) / 1.6).clip(0, 1))
    process = run_illuminant(tmp_path / "room.png", "--json", "--out", tmp_path / "out")
    (light,) = json.loads(process.stdout)["photos"]
    assert light["kind"] == "rendered"
    assert np.linalg.norm(np.subtract(light["uv"], WARM_UV)) < 0.012
    assert 3000 < light["cct_k"] < 4200
    assert light["cct_interval_k"][0] < light["cct_k"] < light["cct_interval_k"][1]
    balanced_mean = read_image(tmp_path / "out" / "room_balanced.png").mean(axis=(0, 1))
    assert compute_angle_deg(balanced_mean, PHOTO.mean(axis=(0, 1))) < 5


def test_prior_is_selected_by_file_type_and_options(ipd, tmp_path):
    to_camera = XYZ_TO_CAMERA @ SRGB_TO_XYZ
    light_rgb = XYZ_TO_CAMERA @ uv_to_xyz(np.array(WARM_UV))
    sensor_rgb = PHOTO @ to_camera.T / to_camera.sum(axis=1) * light_rgb / light_rgb.max()
    sensor_rgb[:40, :40] = [0.9, 1, 0.6]  # A lamp in which only the green channel is clipped.
    write_dng(tmp_path / "a.dng", sensor_rgb, [1, 1, 1])
    write_image(tmp_path / "a.png", PHOTO)
    raw, rendered = json.loads(ipd("illuminant", ".", "--json", "--out=out"))["photos"]
    assert (raw["kind"], rendered["kind"]) == ("raw", "rendered")
    assert compute_angle_deg(np.array(raw["rgb"]), light_rgb) < 4
    assert compute_angle_deg(np.array(rendered["rgb"]), np.ones(3)) < 2
    assert compute_angle_deg(read_image(tmp_path / raw["balanced"])[20, 20], np.ones(3)) < 1
    for option in ("--kind=raw", "--camera=linear-srgb"):
        assert "kind: raw" in ipd("illuminant", "a.png", option)


def test_prior_of_a_different_kind_is_used_with_a_warning(tmp_path):
    write_image(tmp_path / "a.png", PHOTO)
    process = run_illuminant(tmp_path / "a.png", "--prior", SHIPPED_PRIOR_PATHS["raw"])
    assert process.returncode == 0
    assert "for raw photos, and may be inaccurate for rendered photos" in process.stderr


def test_estimate_is_independent_of_the_colour_space_of_the_file(tmp_path):
    warm_photo = (PHOTO * uv_to_srgb(np.array([0.25, 0.52])) / 1.8).clip(0, 1)
    for space in CHROMATICITIES:
        image = Image.fromarray(encode_pixels(space, warm_photo))
        image.save(tmp_path / f"{space}.png", icc_profile=make_icc_profile(space))
    results = json.loads(run_illuminant(tmp_path, "--json").stdout)["photos"]
    lights_rgb = np.array([result["rgb"] for result in results])
    assert len(lights_rgb) == 4 and compute_angle_deg(lights_rgb, lights_rgb[-1]).max() < 0.7


def test_invalid_photo_is_reported_and_the_remaining_photos_are_processed(tmp_path):
    write_image(tmp_path / "black.png", np.zeros((32, 32, 3), np.float32))
    write_image(tmp_path / "valid.png", render_surfaces(WARM_UV))
    process = run_illuminant(tmp_path)
    assert process.returncode == 2
    assert "black.png: only 0 pixels" in process.stderr
    assert "valid.png: u′v′" in process.stdout


def test_input_file_is_never_overwritten(tmp_path):
    for name in ("a.png", "a_balanced.png"):
        write_image(tmp_path / name, render_surfaces(WARM_UV))
    original_content = (tmp_path / "a_balanced.png").read_bytes()
    process = run_illuminant(tmp_path, "--out", tmp_path)
    assert process.returncode == 0 and (tmp_path / "a_png_balanced.png").exists()
    assert (tmp_path / "a_balanced.png").read_bytes() == original_content


def test_settings_module_imports_no_heavy_library():
    script = (
        "import sys, ipd.illuminant.settings; "
        "print({'numpy', 'scipy', 'torch', 'colour'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
