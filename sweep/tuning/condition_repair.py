"""Repair of a sampler's proposal that violates a condition, by moving it as little as possible."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np

from ipd.errors import InputError
from sweep.results.records import strip_case_labels
from sweep.spec.space import Params, SearchSpace
from sweep.tuning.gp.encoding import Encoding

NEIGHBOR_COUNT = 1000
MIN_DISPLACEMENT = 1e-3
"""The smallest scale of a move, as a fraction of a parameter's range."""


def iter_neighbors(space: SearchSpace, params: Params, rng: random.Random) -> Iterator[Params]:
    """Yield random points that differ only in the violated conditions' settings, nearest first."""
    conditions, encoding = [], Encoding(space)
    with contextlib.suppress(InputError):
        conditions = space.find_violated_conditions(params)
    keys = [f"{path}." for condition in conditions for path in condition.paths]
    is_involved = [
        any(key.startswith(f"{strip_case_labels(name)}.") for key in keys)
        for name in space.get_distributions()
    ]
    if not any(is_involved):
        return
    generator, origin = np.random.default_rng(rng.getrandbits(32)), encoding.encode(params)
    shape = (NEIGHBOR_COUNT, encoding.column_count)
    moves = generator.normal(size=shape) * MIN_DISPLACEMENT ** generator.random(shape)
    rows = np.unique(encoding.project(origin + moves * is_involved), axis=0)
    for index in np.abs(rows - origin).sum(axis=1).argsort():
        yield encoding.decode(rows[index])
