"""Write the trained DINOv2 decomposer: python examples/dinov2/build_model.py OUTPUT.safetensors

It joins `decoder.safetensors` with the frozen encoder, which is downloaded from Hugging Face
(88 MB). It requires `pip install transformers`.
"""

import argparse
import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path

import safetensors.torch

from ipd import Model
from ipd.decomposer import Decomposer
from ipd.files import write_atomically
from ipd.training.settings import Recipe

DIRECTORY = Path(__file__).resolve().parent
INFERENCE_OVERRIDES = {"working_px": 288, "scales": 1}


def build_model():
    recipe = Recipe.from_dict(json.loads((DIRECTORY / "recipe.json").read_bytes()))
    with contextlib.chdir(DIRECTORY):  # `network.custom` is a relative path
        decomposer = Decomposer(recipe.network)
    decomposer.body.load_pretrained()
    trained_weights = safetensors.torch.load_file(DIRECTORY / "decoder.safetensors")
    decomposer.load_state_dict(decomposer.state_dict() | trained_weights)
    inference = replace(Model.load(device="cpu").inference, **INFERENCE_OVERRIDES)
    return Model(decomposer, inference, metadata={"recipe": recipe.to_dict()})


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path", type=Path)
    output_path = parser.parse_args().output_path
    write_atomically(output_path, build_model().to_bytes())
    print(output_path)
