"""Regions of a search space in which every trial has failed, more often than chance explains."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sweep.results.records import TrialRecord
from sweep.spec.distributions import Choice
from sweep.spec.space import Params, SearchSpace
from sweep.tuning.gp.encoding import Encoding

MIN_FAILURE_COUNT = 3
MAX_TREE_DEPTH = 3
SIGNIFICANCE_LEVEL = 0.05
MAX_OBSERVED_TRIALS = 1000
_INACTIVE_FEATURE = -1.0


@dataclass(frozen=True)
class FailureRegion:
    """A box of feature values, which includes its bounds."""

    low: np.ndarray
    high: np.ndarray
    failure_count: int

    @property
    def success_probability(self) -> float:
        """The probability that the next trial in the box succeeds, by the rule of succession."""
        return 1 / (self.failure_count + 2)

    def contains(self, features: np.ndarray) -> bool:
        return bool(np.all((self.low <= features) & (features <= self.high)))


def _iter_regions(features: np.ndarray, has_failed: np.ndarray) -> Iterator[FailureRegion]:
    """Yield the leaves of a decision tree that hold only failures, and significantly many."""
    from sklearn.tree import DecisionTreeClassifier  # scikit-learn is slow to import.

    classifier = DecisionTreeClassifier(
        criterion="entropy", max_depth=MAX_TREE_DEPTH, random_state=0
    ).fit(features, has_failed)
    leaves, tree = classifier.apply(features), classifier.tree_
    (trial_count, feature_count), total_failures = features.shape, int(has_failed.sum())
    for leaf in np.setdiff1d(leaves, leaves[~has_failed]):
        failures = features[leaves == leaf]
        path = classifier.decision_path(failures[:1]).indices
        # The probability that these trials all fail if failures are independent of the settings,
        # with a Bonferroni correction for the choice of a feature and a side at each split, and of
        # a threshold at each split but the last.
        chance = math.comb(total_failures, len(failures)) / math.comb(trial_count, len(failures))
        depth, threshold_count = len(path) - 1, trial_count / len(failures)
        p_value = chance * (2 * feature_count) ** depth * threshold_count ** (depth - 1)
        if len(failures) < MIN_FAILURE_COUNT or p_value > SIGNIFICANCE_LEVEL:
            continue
        # The box ends at its outermost failure, since the optimum often lies just short of it.
        low, high = np.full(feature_count, -np.inf), np.full(feature_count, np.inf)
        for node, child in itertools.pairwise(path):
            column = tree.feature[node]
            if child == tree.children_left[node]:
                high[column] = failures[:, column].max()
            else:
                low[column] = failures[:, column].min()
        yield FailureRegion(low, high, len(failures))


class FailureModel:
    """Finds the failure regions of a search from its most recent trials."""

    def __init__(self, space: SearchSpace) -> None:
        self._distributions, self._encoding = space.get_distributions(), Encoding(space)
        self._trials: dict[int, tuple[TrialRecord, Params]] = {}
        self._features: dict[int, np.ndarray] = {}
        self._failed_numbers: set[int] = set()

    def encode(self, params: Params) -> np.ndarray:
        """Return one feature for each ordered parameter, and one for each unordered choice."""
        features: list[float] = []
        columns = zip(self._encoding.encode(params), self._encoding.is_ordered, strict=True)
        for (name, distribution), column in zip(self._distributions.items(), columns, strict=True):
            position, is_ordered = column
            if is_ordered:
                features.append(position if name in params else _INACTIVE_FEATURE)
            elif isinstance(distribution, Choice):
                features += [
                    name in params and params[name] == item for item in distribution.values
                ]
        return np.array(features, dtype=float)

    def add_trial(self, record: TrialRecord, params: Params) -> None:
        """Observe `record` from now on. A rerun replaces the trial that it repeats."""
        self._remove_trial(record.rerun_of)
        self._trials[record.number] = record, params
        if len(self._trials) > MAX_OBSERVED_TRIALS:
            self._remove_trial(next(iter(self._trials)))

    def finish_trial(self, record: TrialRecord) -> None:
        if record.state == "failed" and record.number in self._trials:
            self._failed_numbers.add(record.number)

    def _remove_trial(self, number: int | None) -> None:
        if number is not None:
            self._trials.pop(number, None)
            self._features.pop(number, None)
            self._failed_numbers.discard(number)

    def find_regions(self) -> list[FailureRegion]:
        if len(self._failed_numbers) < MIN_FAILURE_COUNT:
            return []
        numbers = []
        for number, (record, params) in self._trials.items():
            if record.state not in ("running", "stopped"):
                numbers.append(number)
                if number not in self._features:
                    self._features[number] = self.encode(params)
        features = np.array([self._features[number] for number in numbers])
        has_failed = np.array([number in self._failed_numbers for number in numbers])
        return list(_iter_regions(features, has_failed))
