"""Command-line output for stacks: warnings about excluded scenes, and the table of scores."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from ipd.stacks.validation import StackDataset

logger = logging.getLogger(__name__)


def open_stacks_with_warnings(directory: Path) -> "StackDataset":
    """Open and validate the stacks in `directory`, and log a warning for each excluded scene."""
    from ipd.stacks.validation import open_stacks

    dataset = open_stacks(directory)
    for message in dataset.describe_exclusions():
        logger.warning("%s", message)
    return dataset


def summarise_scores(table: "pd.DataFrame") -> dict[str, Any]:
    """Return the overall and the per-group means of a table from `score_stacks`."""
    from ipd.stacks.scoring import METRICS, compute_group_means

    means, sizes = compute_group_means(table)[list(METRICS)], table.groupby("group").size()
    groups = {name: {"scenes": int(sizes[name]), **row.to_dict()} for name, row in means.iterrows()}
    return {**means.mean().to_dict(), "groups": groups}


def print_summary(scene_count: int, split: str, summary: dict[str, Any]) -> None:
    """Print each group's scores next to those of the `high_pass` baseline in `summary`."""
    from ipd.stacks.scoring import METRICS

    high_pass = summary["high_pass"]
    rows = [(name, scores, high_pass["groups"][name]) for name, scores in summary["groups"].items()]
    if len(rows) > 1:
        rows.append(("mean of the groups", summary, high_pass))
    width = max(len("group"), *(len(name) for name, _, _ in rows))
    print(
        f"{scene_count} scenes of the {split} split. Lower is better; "
        "the unchanged photo has a stack error of 1."
    )
    print(f"{'group':{width}}  scenes" + "".join(f"{name:>14}" for name in (*METRICS, "high-pass")))
    for name, scores, baseline_scores in rows:
        values = [*(scores[metric] for metric in METRICS), baseline_scores["stack_error"]]
        cells = "".join(f"{value:14.3f}" for value in values)
        print(f"{name:{width}}  {scores.get('scenes', scene_count):6}{cells}")
    print(
        "The last column is the stack error of a high-pass filter, "
        "which scores well on flat scenes without estimating albedo."
    )
