"""Search spaces: nested settings that may be distributions, and cases with conditional settings.

`Params` assign a value to each active parameter. `SearchSpace.to_settings` converts them to the
nested settings that an objective receives.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ipd.config.nested_dict import NestedDict, flatten_dict, merge_dicts, unflatten_dict
from ipd.errors import InputError
from sweep.spec.conditions import Condition
from sweep.spec.distributions import (
    Choice,
    Distribution,
    is_distribution,
    is_group,
    parse_distribution,
)

MAX_CASE_COMBINATIONS = 1000
"""The number of label combinations that are validated, or searched for a baseline's params."""
MAX_PARAM_NAME_LENGTH = 200
MAX_CONDITION_CHECKS = 20_000
"""The number of points that are tested to count those that satisfy the conditions."""
MISSING: Any = object()
Params = dict[str, Any]
ValueSelector = Callable[[Distribution], Any]


@dataclass(frozen=True)
class Case:
    """A categorical parameter whose labels each activate a subspace."""

    name: str
    choice: Choice
    options: dict[str, SearchSpace]


def get_setting(settings: Any, path: str) -> Any:
    """Return the value at the dotted `path` in nested `settings`, or `MISSING`."""
    for key in path.split("."):
        if not isinstance(settings, Mapping) or key not in settings:
            return MISSING
        settings = settings[key]
    return settings


def _iter_combinations(sample: Callable[[ValueSelector], Params]) -> Iterator[Params]:
    """Yield every possible result of `sample`, in lexicographic order of the selected indices."""
    indices: list[int] = []
    sizes: list[float] = []

    def select_value(distribution: Distribution) -> Any:
        depth = len(sizes)
        sizes.append(distribution.size)
        if depth == len(indices):
            indices.append(0)
        return distribution.get_value(indices[depth])

    while True:
        sizes.clear()
        yield sample(select_value)
        while indices and indices[-1] + 1 == sizes[len(indices) - 1]:
            indices.pop()
        if not indices:
            return
        indices[-1] += 1


def _validate_cases(cases: Any) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(cases, Mapping):
        raise InputError("cases: expected a mapping such as {NAME: {LABEL: {SETTING: VALUE}}}")
    for name, options in cases.items():
        has_labels = isinstance(options, Mapping) and options
        if not has_labels or not all(isinstance(item or {}, Mapping) for item in options.values()):
            raise InputError(f"cases.{name}: expected a mapping from each label to its settings")
    return cases


class SearchSpace:
    """The fixed settings, distributions and cases of a stage, or of one label of a case.

    Args:
        settings: Nested settings, as in a spec.
        scope: The prefix of parameter names, built from the labels that activate this space.
        used_names: The parameter names in the enclosing spaces. New names are added to it.
        conditions: The expressions that a trial's settings must satisfy.

    Raises:
        InputError: A distribution, a case, a condition or a parameter name is invalid.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        scope: str = "",
        used_names: set[str] | None = None,
        *,
        conditions: Sequence[str] = (),
    ) -> None:
        self.conditions = list(map(Condition, conditions))
        self._scope, self._used_names = scope, set() if used_names is None else used_names
        unconditional = {key: value for key, value in settings.items() if key != "cases"}
        self.fixed: NestedDict = {}
        self.sampled: dict[str, Distribution] = {}
        for path, value in flatten_dict(unflatten_dict(unconditional), is_group).items():
            if is_distribution(value):
                self.sampled[path] = parse_distribution(self._reserve_name(path), path, value)
            else:
                self.fixed[path] = value
        self.cases = list(self._parse_cases(_validate_cases(settings.get("cases") or {})))

    def _reserve_name(self, path: str) -> str:
        name = self._scope + path
        if len(name) > MAX_PARAM_NAME_LENGTH or not name.isprintable():
            raise InputError(
                f"{name[:40]!r}: the name of a searched setting must be at most "
                f"{MAX_PARAM_NAME_LENGTH} printable characters"
            )
        while name in self._used_names:  # a case may have the same name as a setting
            name += "_"
        self._used_names.add(name)
        return name

    def _parse_cases(self, cases: Mapping[str, Mapping[str, Any]]) -> Iterator[Case]:
        label_counts = Counter(label for options in cases.values() for label in options)
        for name, options in cases.items():
            choice, subspaces = Choice.from_items(self._reserve_name(name), list(options)), {}
            for label, settings in options.items():
                scope = f"{name}={label}" if label_counts[label] > 1 else label
                subspaces[label] = SearchSpace(
                    settings or {}, f"{self._scope}{scope}/", self._used_names
                )
            yield Case(name, choice, subspaces)

    def iter_subspaces(self) -> Iterator[SearchSpace]:
        """Yield the subspace of every label of every case, recursively."""
        for case in self.cases:
            for subspace in case.options.values():
                yield subspace
                yield from subspace.iter_subspaces()

    def get_distributions(self) -> dict[str, Distribution]:
        """Return the distribution of every parameter, by parameter name."""
        spaces = [self, *self.iter_subspaces()]
        cases = [case.choice for space in spaces for case in space.cases]
        sampled = [distribution for space in spaces for distribution in space.sampled.values()]
        return {distribution.name: distribution for distribution in [*cases, *sampled]}

    def get_unconditional_names(self) -> list[str]:
        """Return the names of the parameters that are active in every trial."""
        overridden = {
            path for subspace in self.iter_subspaces() for path in subspace.fixed | subspace.sampled
        }
        return [case.choice.name for case in self.cases] + [
            distribution.name
            for path, distribution in self.sampled.items()
            if path not in overridden
        ]

    @property
    def is_finite(self) -> bool:
        distributions = self.get_distributions().values()
        return all(distribution.size < math.inf for distribution in distributions)

    def _select_labels(self, select_value: ValueSelector) -> Params:
        labels = {}
        for case in self.cases:
            label = labels[case.choice.name] = select_value(case.choice)
            labels |= case.options[label]._select_labels(select_value)
        return labels

    def _get_leaves(self, labels: Params) -> NestedDict:
        """Return the active value or distribution at each path. Later cases take precedence."""
        leaves = self.fixed | self.sampled
        for case in self.cases:
            leaves |= case.options[labels[case.choice.name]]._get_leaves(labels)
        return leaves

    def _get_active_distributions(self, labels: Params) -> dict[str, Distribution]:
        leaves = self._get_leaves(labels).items()
        return {path: leaf for path, leaf in leaves if isinstance(leaf, Distribution)}

    def sample_params(self, select_value: ValueSelector) -> Params:
        """Call `select_value` for each case, and then for each distribution that is active."""
        labels = self._select_labels(select_value)
        return labels | {
            distribution.name: select_value(distribution)
            for distribution in self._get_active_distributions(labels).values()
        }

    def draw_params(self, generator: random.Random) -> Params:
        """Draw params at random, regardless of the conditions."""
        return self.sample_params(lambda distribution: distribution.sample(generator))

    def to_settings(self, params: Params) -> NestedDict:
        """Return all the settings of a trial with `params`, including the fixed ones."""
        settings = []
        for path, leaf in self._get_leaves(params).items():
            value = leaf.to_setting(params[leaf.name]) if isinstance(leaf, Distribution) else leaf
            settings.append(unflatten_dict({path: value}))
        return merge_dicts({}, *settings)

    def _get_labels_by_case(self, params: Params) -> Params:
        labels = {}
        for case in self.cases:
            label = labels[case.name] = params[case.choice.name]
            labels |= case.options[label]._get_labels_by_case(params)
        return labels

    def get_condition_values(self, settings: NestedDict, params: Params | None) -> NestedDict:
        """Return the values that the conditions refer to. A baseline has no `params`."""
        labels = self._get_labels_by_case(params) if params else {}
        paths = (path for condition in self.conditions for path in condition.paths)
        values = ((path, get_setting(settings, path)) for path in paths)
        return labels | {path: value for path, value in values if value is not MISSING}

    def find_violated_conditions(self, params: Params) -> list[Condition]:
        """Return the conditions that `params` violate. Raise InputError for a type error in one."""
        if not self.conditions:
            return []
        values = self.get_condition_values(self.to_settings(params), params)
        return [condition for condition in self.conditions if not condition.is_satisfied(values)]

    def check_conditions(self) -> None:
        """Raise InputError if a condition is invalid, or no point is found to satisfy all."""
        probes = list(self.iter_probe_params())
        known_paths = {
            path
            for params in probes
            for path in flatten_dict(self.to_settings(params)) | self._get_labels_by_case(params)
        }
        for condition in self.conditions:
            condition.check_paths(known_paths)
        for params in probes:
            self.find_violated_conditions(params)
        generator = random.Random(0)
        points = (self.draw_params(generator) for _ in range(MAX_CONDITION_CHECKS))
        if all(map(self.find_violated_conditions, self.iter_grid() if self._is_small else points)):
            scope = "point" if self._is_small else f"one of {MAX_CONDITION_CHECKS:,} random points"
            raise InputError(
                f"conditions: no {scope} of the search space satisfies "
                f"{' and '.join(repr(condition.text) for condition in self.conditions)}"
            )

    def extract_params(self, params: Params) -> Params | None:
        """Return the active subset of `params`, or None if they are outside this space."""

        def select_value(distribution: Distribution) -> Any:
            if not distribution.contains(params[distribution.name]):
                raise KeyError(distribution.name)
            return params[distribution.name]

        try:
            return self.sample_params(select_value)
        except KeyError:
            return None

    def get_baseline_settings(self, overrides: Mapping[str, Any]) -> NestedDict:
        """Merge `overrides` into the fixed settings. Other searched settings are left unset."""
        return merge_dicts(unflatten_dict(self.fixed), unflatten_dict(overrides))

    def iter_matching_params(self, settings: Mapping[str, Any]) -> Iterator[Params]:
        """Yield, for each label combination, any params whose sampled values match `settings`."""
        combinations = _iter_combinations(self._select_labels)
        for labels in itertools.islice(combinations, MAX_CASE_COMBINATIONS):
            distributions = self._get_active_distributions(labels)
            values = {
                distribution.name: value
                for path, distribution in distributions.items()
                for value in distribution.find_values(get_setting(settings, path))
            }
            if len(values) == len(distributions):
                yield labels | values

    def iter_grid(self) -> Iterator[Params]:
        """Yield every combination of parameter values. The space must be finite."""
        return _iter_combinations(self.sample_params)

    @property
    def _is_small(self) -> bool:
        return self.count_grid_points(MAX_CONDITION_CHECKS) < MAX_CONDITION_CHECKS

    def count_combinations(self, max_count: int) -> int:
        """Count the combinations of parameter values, up to `max_count`.

        In a space below `MAX_CONDITION_CHECKS` points, those that violate a condition are omitted.
        """
        if not (self.conditions and self._is_small):
            return self.count_grid_points(max_count)
        valid_points = itertools.filterfalse(self.find_violated_conditions, self.iter_grid())
        return len(list(itertools.islice(valid_points, max_count)))

    def count_grid_points(self, max_count: int) -> int:
        """Count the items of `iter_grid`, up to `max_count`."""
        if not self.is_finite:
            return max_count
        count: float = 0
        for labels in _iter_combinations(self._select_labels):
            distributions = self._get_active_distributions(labels).values()
            count += math.prod(min(distribution.size, max_count) for distribution in distributions)
            if count >= max_count:
                return max_count
        return int(count)

    def _iter_label_paths(self) -> Iterator[Params]:
        """Yield each label of each case, together with the labels of its enclosing cases."""
        for case in self.cases:
            for label, subspace in case.options.items():
                for nested_labels in [{}, *subspace._iter_label_paths()]:
                    yield {case.choice.name: label, **nested_labels}

    def _fill_missing_labels(self, labels: Params) -> Params:
        return self._select_labels(lambda choice: labels.get(choice.name, choice.get_value(0)))

    def iter_probe_params(self) -> Iterator[Params]:
        """Yield params that together cover every label, every choice and every range's bounds."""
        all_combinations = _iter_combinations(self._select_labels)
        combinations = list(itertools.islice(all_combinations, MAX_CASE_COMBINATIONS))
        if next(all_combinations, None) is not None:
            combinations = list(map(self._fill_missing_labels, self._iter_label_paths()))
        for labels in combinations:
            probe_values = {
                distribution.name: distribution.get_probe_values()
                for distribution in self._get_active_distributions(labels).values()
            }
            base_params = labels | {name: values[0] for name, values in probe_values.items()}
            yield base_params
            for name, values in probe_values.items():
                yield from (base_params | {name: value} for value in values[1:])
