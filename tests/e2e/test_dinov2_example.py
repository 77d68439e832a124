"""Tests of examples/dinov2, with the real encoder."""

import os
import re
from pathlib import Path

import pytest
import torch

from ipd import Model
from tests.helpers.harness import ROOT, skip_unless

EXAMPLE_DIRECTORY = ROOT / "examples/dinov2"

pytestmark = pytest.mark.long


@pytest.fixture
def user(users):
    weights = Path(os.environ.get("HF_HUB_CACHE", ""), "models--facebook--dinov2-small")
    skip_unless(weights.is_dir(), "DINOv2 with its weights (`make test-long`)")
    return users()


def test_built_model_beats_the_shipped_model_on_the_test_rooms_without_a_download(user):
    user.start("python", EXAMPLE_DIRECTORY / "build_model.py", "m.safetensors").wait_for_exit()
    user.env_vars["HF_HUB_CACHE"] = str(user.directory / "empty")

    def evaluate(*options):
        job = user.start("ipd", "evaluate", "rooms", "--split=test", "--json", *options)
        return job.wait_for_exit().json["whdr_ratio_oracle"]

    assert evaluate("--model=m.safetensors", "--trust-code") < evaluate() < 0.07


def test_unfrozen_encoder_trains_at_its_own_rate(user):
    overrides = [
        *(f"network.custom={EXAMPLE_DIRECTORY}/network.py:Dinov2UNet", "network.tile_px=64"),
        *("network.arguments.frozen=false", "optimiser.rate_factors.encoder=0.01"),
        *("images=8", "batch=2", "paradigm.views.count=1", "paradigm.views.patterns.count=4"),
        *("paradigm.views.tracing.furniture=0", "paradigm.views.tracing.skies=0"),
        "paradigm.views.patterns.photographed=0",
    ]
    options = [f"--set={override}" for override in overrides]
    job = user.start(
        "ipd", "train", EXAMPLE_DIRECTORY / "recipe.json", "--out=m.safetensors", *options
    )
    assert re.search(r"8 of 8 images: loss 0\.", job.wait_for_exit().log)
    network = Model.load(user.directory / "m.safetensors", "cpu", trust_code=True).decomposer.body
    initial_network = type(network)(4, 4)
    initial_network.load_pretrained()

    def compute_max_change(name):
        pairs = zip(
            *(getattr(n, name).parameters() for n in (network, initial_network)), strict=True
        )
        with torch.no_grad():
            return max(float((trained - initial).abs().max()) for trained, initial in pairs)

    assert 0 < compute_max_change("encoder") < 0.05 * compute_max_change("unet")
