"""Loading and validation of scene directories."""

import re

import cv2
import numpy as np
import pytest

from ipd.errors import InputError
from ipd.illuminant.colorimetry import SRGB_TO_XYZ, XYZ_TO_LMS, has_no_negative_power, uv_to_srgb
from ipd.illuminant.comparison import score_baselines
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.scene_loader import load_scene_directory
from ipd.illuminant.settings import ResolutionSettings
from ipd.illuminant.surfaces import load_nickerson_model
from ipd.images import write_image
from tests.helpers.illuminant_fixtures import render_surfaces

DIALECT_CONVERTERS = {
    "semicolons and decimal commas": lambda text: re.sub(
        r"0\.(\d)", r"0,\1", text.replace(",", ";")
    ),
    "tabs": lambda text: text.replace(",", "\t"),
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "a title and empty rows": lambda text: (
        "Lights, measured in May,\n,,\n" + text.replace("\n", "\n,,\n\n")
    ),
    "unnormalised headings": lambda text: text.replace(
        "image,illuminant_u,illuminant_v", " Image,Illuminant u′,ILLUMINANT-V"
    ),
    "quotes and spaces": lambda text: re.sub(r"([^,\n]+)", r' "\1"', text),
}


@pytest.mark.parametrize("dialect", DIALECT_CONVERTERS)
def test_every_csv_dialect_gives_the_same_lights(measured_scenes, dialect):
    directory, expected_lights = measured_scenes
    table_path = directory / "scenes.csv"
    table_path.write_bytes(DIALECT_CONVERTERS[dialect](table_path.read_text()).encode())
    assert np.array_equal(load_scene_directory(directory, 128).lights, expected_lights)


def test_all_invalid_rows_are_reported_in_one_error(measured_scenes):
    with (measured_scenes.directory / "scenes.csv").open("a") as table_file:
        table_file.write(
            'absent.png,0.2,0.47\n1.npy,n/a,0.47\n2.npy,0.6,0.1\n3.npy,0.2,\n4.npy,"1,234",0.47\n'
        )
    with pytest.raises(InputError) as error_info:
        load_scene_directory(measured_scenes.directory, 128)
    expected_patterns = [
        "14: image absent.png not found",
        "15: illuminant_u: expected a number, got 'n/a'",
        "16: .*outside the visible gamut",
        "17: .*empty",
        "18: .*thousands",
    ]
    for line, pattern in zip(str(error_info.value).splitlines(), expected_patterns, strict=True):
        assert re.search(f"scenes.csv, line {pattern}", line)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,fold\n0.npy,1", "no target columns"),
        ("image,r,g\n0.npy,1,1", "Add b"),
        ("image,r,g,b\n0.npy,1,1,1,1", "more cells than the header"),
        ("image,r,g,b\n0.npy,1,1,1\n0.npy,1,1,1", "also on line 2"),
        ("image,r,g,b\n0.npy,1,0,1", "above 0"),
        ("image,r,g,b\n0.npy,1,1,1", "expected 3 to 5000 scenes, got 1"),
        (
            "image,r,g,b\n0.npy,1,1,1\n1.npy,1,1,1\nscenes.csv,1,1,1",
            "line 4: .*cannot be read as an image",
        ),
        ("image,camera,r,g,b\n0.npy,Nikon,1,1,1", "unknown camera 'Nikon'"),
        (
            "image,setting_u,setting_v\n0.npy,0.2,0.47",
            "missing columns .*: fov_deg, patch_x, patch_y",
        ),
        (
            "image,setting_u,setting_v,fov_deg,patch_x,patch_y\n0.npy,0.2,0.47,20,120,0.5",
            "patch_x: expected 0 to 1, got 120",
        ),
        ("setting_u,setting_v\n0.2,0.47", "missing columns .*: illuminant_u"),
        ("a,b\n1,2", "no header"),
        ("image,r,g,b\n", "no rows"),
    ],
)
def test_invalid_table_is_rejected_with_the_cause(measured_scenes, table, message):
    (measured_scenes.directory / "scenes.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        load_scene_directory(measured_scenes.directory, 128)


def test_scene_is_the_same_in_srgb_lms_and_camera_rgb(tmp_path):
    light_uv = np.array([0.22, 0.48])
    to_xyz = np.array([[0.6, 0.3, 0.1], [0.3, 0.7, 0.0], [0.0, 0.1, 0.9]])
    image = render_surfaces(light_uv).clip(0.02)
    to_camera, to_lms = np.linalg.solve(to_xyz, SRGB_TO_XYZ), XYZ_TO_LMS @ SRGB_TO_XYZ
    write_image(tmp_path / "srgb.png", image)
    np.save(tmp_path / "lms.npy", image @ to_lms.T)
    camera_rgb = (image @ to_camera.T * 40000).astype(np.uint16)
    cv2.imwrite(str(tmp_path / "raw.png"), camera_rgb[..., ::-1])
    header = "camera,x_r,x_g,x_b,y_r,y_g,y_b,z_r,z_g,z_b\n"
    (tmp_path / "cameras.csv").write_text(header + "Custom," + ",".join(map(str, to_xyz.ravel())))
    matrices = {"srgb.png,sRGB": np.eye(3), "lms.npy,LMS": to_lms, "raw.png,custom": to_camera}
    rows = [
        f"{image_and_camera},{','.join(map(str, matrix @ uv_to_srgb(light_uv)))}"
        for image_and_camera, matrix in matrices.items()
    ]
    (tmp_path / "scenes.csv").write_text("\n".join(["image,camera,r,g,b", *rows]))
    scenes = load_scene_directory(tmp_path, 128)
    assert scenes.lights == pytest.approx(np.tile(light_uv, (3, 1)))
    for view in scenes.views[::2]:
        assert view.lms == pytest.approx(scenes.views[1].lms, rel=0.03)


def test_observers_are_weighted_equally_and_each_image_is_in_one_fold(measured_scenes):
    header = "image,observer,setting_u,setting_v,fov_deg,patch_x,patch_y"
    rows = [
        f"{index}.npy,{observer},{setting_u},0.47,20,{patch_x},0.5"
        for index in range(6)
        for patch_x in (0.2, 0.8)
        for observer, setting_u in (("a", 0.19), ("A", 0.19), ("b", 0.21))
    ]
    (measured_scenes.directory / "scenes.csv").write_text("\n".join([header, *rows]))
    scenes = load_scene_directory(measured_scenes.directory, 128)
    assert scenes.achromatic_settings == pytest.approx(np.tile([0.2, 0.47], (12, 1)))
    for train_rows in scenes.create_splits(3).values():
        assert len(train_rows) == 8 and len(set(scenes.names[train_rows])) == 4


def test_gehler_shi_has_the_reference_grey_world_error_including_infeasible_lights(shared_data):
    scenes = load_scene_directory(shared_data / "gehler-shi", 128)
    scores = score_baselines(FitProblem(scenes, load_nickerson_model(), ResolutionSettings()), {})
    (errors_deg,) = (score.errors for score in scores if score.label == "grey world")
    assert (len(errors_deg), (~has_no_negative_power(scenes.lights)).sum()) == (568, 18)
    assert (errors_deg.mean(), np.median(errors_deg)) == pytest.approx((4.74, 3.65), abs=0.005)
