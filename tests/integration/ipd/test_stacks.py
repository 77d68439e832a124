"""Validating, scoring and training on directories of stacks."""

import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from ipd.evaluation.baselines import decompose_high_pass
from ipd.evaluation.scoring import create_method_predictor
from ipd.images import write_image
from ipd.paradigms.shards import Shard, ShardSources, make_shard
from ipd.stacks.dataset import find_scenes
from ipd.stacks.scoring import compute_group_means, score_stacks
from ipd.stacks.stack_error import compute_stack_loss
from ipd.stacks.validation import MAX_SELECTED_FRAMES, open_stacks
from tests.helpers.stacks import (
    create_albedo,
    create_frames,
    create_shadow,
    write_scene,
    write_stacks,
)


@pytest.mark.long
def test_real_stacks_are_valid_and_give_the_reference_high_pass_scores(shared_data):
    dataset = open_stacks(shared_data / "stacks")
    assert len(dataset.scenes) == 53
    table = score_stacks(create_method_predictor(decompose_high_pass), dataset.scenes)
    actual = compute_group_means(table)["stack_error"].to_dict()
    assert actual == pytest.approx({"shadows": 0.63, "webcams": 1.26, "objects": 1.00}, abs=0.01)


def warp_frame(frame, rotation_deg=0.0, zoom=1.0, shift_px=0.0):
    height, width = frame.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), rotation_deg, zoom)
    matrix[0, 2] += shift_px
    return cv2.warpAffine(frame, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


@pytest.mark.parametrize(
    ("corrupt_frames", "message"),
    [
        (lambda frames: frames[:1], "a single frame, 000.png"),
        (
            lambda frames: [*frames[:2], frames[2][:-8]],
            "000.png is 256×192, and 002.png is 256×184",
        ),
        (
            lambda frames: [frames[0], warp_frame(frames[1], shift_px=7), frames[2]],
            "the camera moved. 001.png",
        ),
        (
            lambda frames: [*frames[:2], warp_frame(frames[2], rotation_deg=4)],
            "the camera moved. 002.png",
        ),
        (
            lambda frames: [*frames[:2], warp_frame(frames[2], zoom=1.12)],
            "the camera moved. 002.png",
        ),
        (lambda frames: [frame[:10] for frame in frames], "at least 16 px"),
    ],
)
def test_invalid_scene_is_reported_before_scoring(ipd, tmp_path, corrupt_frames, message):
    write_stacks(tmp_path / "stacks", valid=1)
    write_scene(tmp_path / "stacks/yard/gate", corrupt_frames(create_frames(7, size=(192, 256))))
    stderr = ipd("evaluate", "stacks", status=2)
    assert "yard/gate: " in stderr and message in stderr


def test_scene_with_constant_lighting_is_reported_and_excluded(ipd, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.004, (3, 96, 128, 3))
    frames = [
        (create_albedo(5) * exposure + frame_noise).clip(0)
        for exposure, frame_noise in zip((1, 0.7, 0.9), noise, strict=True)
    ]
    write_scene(tmp_path / "stacks/a/static", frames, ".jpg")
    assert "a/static: its light never changes" in ipd("evaluate", "stacks", status=2)
    write_stacks(tmp_path / "stacks", b=1)
    dataset = open_stacks(tmp_path / "stacks")
    assert [scene.id for scene in dataset.scenes] == ["b/00"]
    assert dataset.describe_exclusions() == [
        "The scene a/static is excluded: its light never changes."
    ]


def test_frame_selection_keeps_distinct_lighting_and_drops_dark_frames(tmp_path):
    frames = [create_albedo(1) * create_shadow(0) * (0.8 + index / 500) for index in range(60)]
    frames[:6] = [0.002 * frame for frame in frames[:6]]
    for index in (13, 29, 58):
        frames[index] = create_albedo(1) * create_shadow(index)
    (scene,) = open_stacks(write_scene(tmp_path / "time-lapse", frames)).scenes
    selected = {int(frame.stem) for frame in scene.frames}
    assert {13, 29, 58} < selected and min(selected) >= 6 and len(selected) <= MAX_SELECTED_FRAMES


def test_evaluate_reads_predictions_applies_masks_and_weights_groups_equally(ipd, tmp_path):
    for scene_id, seed, is_exact in (("a/1", 1, True), ("a/2", 2, True), ("deep/b/1", 3, False)):
        frames = create_frames(seed)
        write_scene(tmp_path / "stacks" / scene_id, frames)
        (prediction_directory := tmp_path / "predictions" / scene_id).mkdir(parents=True)
        for index, frame in enumerate(frames):
            albedo = create_albedo(seed) if is_exact else frame.copy()
            if scene_id == "a/1":
                albedo[:, :32] *= np.random.default_rng(index).uniform(0.1, 1, (96, 32, 1))
            write_image(prediction_directory / f"{index:03}_albedo.npy", albedo)
    Image.fromarray(np.tile(np.arange(128) >= 32, (96, 1))).save(tmp_path / "stacks/a/1/Mask.PNG")
    command = ("evaluate", "stacks", "--predictions", "predictions")
    summary = json.loads(ipd(*command, "--json"))
    scene_counts = {name: group["scenes"] for name, group in summary["groups"].items()}
    assert scene_counts == {"a": 2, "deep/b": 1}
    assert summary["light_left"] == pytest.approx(0.5, abs=0.01) and summary["texture_lost"] < 0.05
    assert summary["stack_error"] == pytest.approx(summary["light_left"] + summary["texture_lost"])
    assert summary["high_pass"]["stack_error"] > summary["stack_error"]
    assert "mean of the groups" in ipd("evaluate", "stacks", "--baseline", "photo")
    (tmp_path / "predictions/a/2/001_albedo.npy").unlink()
    assert "a/2/001_albedo" in ipd(*command, status=2)


def test_frame_pair_shows_the_same_region_under_two_lights(tmp_path):
    sources = ShardSources(stacks=find_scenes(write_stacks(tmp_path, a=2)))
    pairs = torch.from_numpy(make_shard(Shard("stacks", None, 0, 0, 16), sources)["pairs"])
    photos = (pairs[:, :6].unflatten(1, (2, 3)) / 255) ** 2.2
    hues = photos / photos.mean(2, keepdim=True)
    assert (hues[:, 0] - hues[:, 1]).abs().mean() < 0.02 and pairs[:, 6].all()
    assert compute_stack_loss(photos, photos, pairs[:, None, 6:] > 0) == pytest.approx(1, abs=0.01)


def test_training_on_stacks_lowers_the_stack_error_of_unseen_scenes(ipd, tmp_path):
    write_stacks(tmp_path / "stacks", a=8)
    write_scene(tmp_path / "unseen/x", create_frames(500))
    recipe = {
        "images": 640,
        "batch": 8,
        "real_share": 0,
        "stack_share": 0.8,
        "network": {"size": "tiny", "albedo": "quotient"},
        "optimiser": {"rate": 3e-3},
        "loss": {"albedo": 0, "shading": 0, "colour": 0, "adversarial": 0, "stack": 1},
        "paradigm": {"dictionary_size": 64},
    }
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    ipd("train", "recipe.json", "--stacks", "stacks", "--out", "model")
    stdout = ipd("evaluate", "unseen", "--model=model", "--json", "--set=scales=1", "--set=tiles=2")
    # An untrained network predicts a power of the photo, which has a stack error of 1.
    assert json.loads(stdout)["stack_error"] < 0.9
