"""The record of a model's training images, which must be excluded from held-out splits."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ipd.evaluation.split_history import IndexEntry
from ipd.images.fingerprints import find_copies

if TYPE_CHECKING:
    from ipd.inference.model import Model

HELD_OUT_SPLITS = ("gate", "test")
_METADATA_KEY = "training_fingerprints"


def get_training_fingerprints(model: "Model | None") -> list[str]:
    """Return the fingerprints of the images that `model` and its initial models were trained on."""
    return list(model.metadata.get(_METADATA_KEY, ())) if model else []


def record_training(model: "Model", fingerprints: Iterable[str]) -> "Model":
    """Return `model` with `fingerprints` recorded as its training images."""
    unique_fingerprints = sorted(set(fingerprints) - {""})
    return replace(model, metadata={**model.metadata, _METADATA_KEY: unique_fingerprints})


def find_trained_ids(index: Sequence[IndexEntry], fingerprints: Sequence[str]) -> set[str]:
    """Return the ids in `index` that have a copy among the training images' `fingerprints`."""
    copies = find_copies([entry.fingerprint for entry in index], fingerprints)
    return {entry.id for entry, rows in zip(index, copies, strict=True) if rows}
