"""The `ipd` command's outputs and error messages."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.images import read_image, to_srgb8

PHOTO_PATH = ROOMS_DIRECTORY / "002.jpg"
FAST_OPTIONS = ["--set", "tiles=2", "--set", "scales=1", "--set", "working_px=192"]


@pytest.fixture
def benchmark_directory(tmp_path):
    """Return a benchmark of five rooms."""
    (directory := tmp_path / "benchmark").mkdir()
    for path in sorted(ROOMS_DIRECTORY.iterdir())[:10]:
        shutil.copy(path, directory)
    return directory


@pytest.mark.parametrize("output_format", ["png", "exr", "npy"])
def test_written_layers_reconstruct_the_photo(ipd, tmp_path, output_format):
    ipd("decompose", PHOTO_PATH, "--out", "out", "--format", output_format, *FAST_OPTIONS)
    albedo, shading = (
        read_image(tmp_path / f"out/002_{layer}.{output_format}") for layer in ("albedo", "shading")
    )
    photo = read_image(PHOTO_PATH)
    if output_format == "png":
        assert np.abs(to_srgb8(albedo * shading).astype(int) - to_srgb8(photo)).mean() < 1
    else:
        assert np.abs(albedo * shading - photo).max() < 1e-4


def test_decompose_skips_invalid_photos_and_overwrites_no_input(ipd, tmp_path):
    for name in ("a.jpg", "a.png", "z.png", "z_albedo.png", "sheet-1.png"):
        Image.new("RGB", (20, 10), "orange").save(tmp_path / name)
    (tmp_path / "bad.jpg").write_text("not a photo")
    inputs = {path: path.read_bytes() for path in tmp_path.iterdir()}
    stderr = ipd(
        "decompose", ".", "missing.jpg", "--out", ".", "--contact-sheet", *FAST_OPTIONS, status=2
    )
    assert "bad.jpg" in stderr and "missing.jpg" in stderr and "2 of 7" in stderr
    assert all(path.read_bytes() == content for path, content in inputs.items())
    outputs = {path.name for path in tmp_path.iterdir() if path not in inputs}
    assert len(outputs) == 11
    assert {"a_jpg_albedo.png", "a_png_albedo.png", "z_png_albedo.png", "sheet-2.png"} <= outputs


def test_predictions_score_like_their_model_and_must_be_complete_and_full_size(
    ipd, benchmark_directory, tmp_path
):
    ipd("decompose", benchmark_directory, "--out", "out", "--format", "exr", *FAST_OPTIONS)
    model_scores, file_scores = (
        json.loads(ipd("evaluate", benchmark_directory, "--json", *options))
        for options in (FAST_OPTIONS, ["--predictions", "out"])
    )
    whdr_keys = [key for key in model_scores if key.startswith(("whdr", "threshold"))]
    assert all(file_scores[key] == model_scores[key] for key in whdr_keys)
    assert model_scores["whdr_ratio_oracle"] <= model_scores["whdr_ratio_held_out"]
    command = ("evaluate", benchmark_directory, "--predictions", "out", "--split", "all")
    (tmp_path / "out" / "003_albedo.exr").unlink()
    assert "003_albedo" in ipd(*command, status=2)
    Image.new("RGB", (38, 28)).save(tmp_path / "out" / "003_albedo.png")
    assert "expected the photo's size, 384×288, got 38×28" in ipd(*command, status=2)


def test_options_are_applied_or_rejected_and_never_ignored(ipd, benchmark_directory, tmp_path):
    command = ("evaluate", benchmark_directory, "--baseline", "photo", "--split", "all")
    ipd(*command, "--per-image", "scores/images.json")
    assert len(json.loads((tmp_path / "scores/images.json").read_text())) == 5
    assert "not .csv" in ipd(*command, "--per-image", "images.csv", status=2)
    assert "no model is run" in ipd(*command, *FAST_OPTIONS, status=2)
    assert "not .onnx" in ipd("train", "--out", "model.onnx", status=2)


def test_model_trained_with_bars_writes_the_bars_layer(ipd, tmp_path):
    settings = {
        "images": 8,
        "batch": 4,
        "network": {"size": "tiny"},
        "paradigm": {"dictionary_size": 8},
    }
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    ipd("train", "settings.json", "--out", "m.safetensors", "--set", "paradigm.bars.count=4")
    ipd("decompose", PHOTO_PATH, "--out", "out", "--model", "m.safetensors", *FAST_OPTIONS)
    assert 0.5 < read_image(tmp_path / "out" / "002_bars.png").mean() < 1
    assert "already exists" in ipd("train", "--out", "m.safetensors", status=2)
    ipd("paradigms", "--out", "samples.png", "--count", 3, "--set", "paradigm.bars.count=4")
    assert Image.open(tmp_path / "samples.png").size == (3 * 132 - 4, 4 * 132 - 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["train", "--out", "m", "--set", "discriminator.patch_pixels=3"],
            "Did you mean patch_px?",
        ),
        (["train", "--out", "m", "--photos", "."], "contains no photos"),
        (
            ["train", "--out", "m", "--start-from", "shipped", "--set", "network.size=tiny"],
            "the initial model has the network",
        ),
        (["decompose", ".", "--out", "o"], "contains no images"),
        (
            ["decompose", ROOMS_DIRECTORY, "--out", "o", "--model", PHOTO_PATH],
            "not a decomposer model",
        ),
        (["evaluate", "."], "no benchmark found"),
    ],
)
def test_invalid_input_exits_with_status_2_and_the_cause(ipd, arguments, message):
    assert message in ipd(*arguments, status=2)


@pytest.mark.parametrize("package", ["ipd", "sweep"])
def test_importing_the_cli_loads_no_slow_library(package):
    code = (
        f"import sys, {package}.cli; "
        f"print(set(sys.modules) & {{'torch', 'numpy', 'ray', 'mlflow', 'optuna'}})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
