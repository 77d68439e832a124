"""Scoring a decomposition method on stacks, one frame at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from ipd.evaluation.benchmark import BenchmarkItem
from ipd.evaluation.scoring import DecompositionCallback, ItemPredictor, decompose_item
from ipd.stacks.dataset import Scene
from ipd.stacks.stack_error import LogImages, compute_stack_sums

METRICS = ("light_left", "texture_lost", "stack_error")


def list_frame_items(scene: Scene) -> list[BenchmarkItem]:
    """Return an item per frame, whose id is its path under the root without the suffix."""
    return [
        BenchmarkItem((Path(scene.id) / frame.stem).as_posix(), frame) for frame in scene.frames
    ]


def _to_tensor(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)


def _stack_channel(frames: Sequence[LogImages], channel: int) -> LogImages:
    fields = zip(*frames, strict=True)
    return LogImages(*(torch.stack([x[channel : channel + 1] for x in field]) for field in fields))


def _score_scene(
    predictor: ItemPredictor, scene: Scene, callback: DecompositionCallback | None
) -> dict[str, float]:
    frames, diagnostic_rows, mask = [], [], None
    for item in list_frame_items(scene):
        photo, decomposition, diagnostics = decompose_item(predictor, item, callback)
        diagnostic_rows.append(diagnostics)
        if mask is None:
            mask = torch.from_numpy(scene.read_mask(*photo.shape[:2]))
        frame = LogImages.from_linear(_to_tensor(photo), _to_tensor(decomposition.albedo), mask)
        frames.append(frame.downsample())
    # Processing one channel at a time needs a third of the memory.
    channel_sums = [torch.stack(compute_stack_sums(_stack_channel(frames, c))) for c in range(3)]
    light_in_albedo, light, texture_missed, texture = torch.stack(channel_sums).sum(0)
    light_left, texture_lost = float(light_in_albedo / light), float(texture_missed / texture)
    metrics = dict(zip(METRICS, (light_left, texture_lost, light_left + texture_lost), strict=True))
    return metrics | pd.DataFrame(diagnostic_rows).mean().to_dict()


def score_stacks(
    predictor: ItemPredictor,
    scenes: Sequence[Scene],
    callback: DecompositionCallback | None = None,
) -> pd.DataFrame:
    """Decompose every frame, and return each scene's group, METRICS and mean diagnostics.

    Args:
        predictor: The method to score.
        scenes: The scenes, whose ids index the result.
        callback: Called with each frame's decomposition.
    """
    rows = [{"group": scene.group, **_score_scene(predictor, scene, callback)} for scene in scenes]
    return pd.DataFrame(rows, pd.Index([scene.id for scene in scenes], name="image"))


def compute_group_means(table: pd.DataFrame) -> pd.DataFrame:
    """Average the result of `score_stacks` within each group.

    A dataset's score is the mean of these rows, so that groups of any size have equal weight.
    """
    return table.dropna(subset="stack_error").groupby("group").mean()


def compute_scene_weights(table: pd.DataFrame) -> np.ndarray:
    """Return weights that make the weighted mean over scenes equal the mean of the group means."""
    return 1 / table.groupby("group")["group"].transform("size").to_numpy(float)
