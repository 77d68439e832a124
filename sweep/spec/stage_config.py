"""A stage's section of the spec: the keys that configure its search, and its search space."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)
from pydantic_core import PydanticCustomError

from ipd.config.nested_dict import NestedDict, flatten_dict
from ipd.errors import InputError, UnknownSettingError
from sweep.naming import format_suggestion
from sweep.redaction import SecretMasker
from sweep.results.objective_spec import ObjectiveSpec
from sweep.spec.distributions import is_distribution, is_group
from sweep.spec.space import SearchSpace

MAX_TRIALS = 100_000
MAX_SURROGATE_TRIALS = 300
"""For a larger budget, `auto` means TPE with successive halving, which samples faster."""
SearchMethod = Literal["surrogate", "tpe"]
"""The algorithm that `auto` resolves to in one search."""
SamplerName = Literal["auto", "tpe", "random", "grid", "qmc", "gp", "cmaes", "nsga2", "nsga3"]
PER_TRIAL_KEYS = {"trial_minutes", "cpus", "gpus", "concurrency", "failures_in_a_row", "restarts"}
BUDGET_KEYS = {"trials", "total_reports", "minutes", "target", "plateau", *PER_TRIAL_KEYS}
"""The keys that may change between runs of one sweep."""
SettingsValidator = Callable[[NestedDict], Any]
"""Raises ValueError for invalid settings. It may return them as a dataclass, with defaults."""


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


StringList = Annotated[
    list[str], BeforeValidator(_wrap_string, json_schema_input_type=list[str] | str)
]


def _accepts_type(annotation: Any, expected_type: type) -> bool:
    if get_origin(annotation) in (Union, Annotated):
        return any(_accepts_type(argument, expected_type) for argument in get_args(annotation))
    return annotation is expected_type


class SpecModel(BaseModel):
    """The base class of spec sections. It converts "12" to 12 and 2024 to "2024", not true to 1."""

    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):
            annotation = cls.model_fields[str(info.field_name)].annotation
            if _accepts_type(annotation, int):
                raise PydanticCustomError("int_type", "expected an integer")
            if _accepts_type(annotation, float):
                raise PydanticCustomError("float_type", "expected a number")
        return value


class Plateau(SpecModel):
    """The rule that ends a search that has stopped improving."""

    model_config = ConfigDict(extra="forbid")

    trials: int = Field(ge=1)
    """The number of consecutive trials without an improvement."""
    min_delta: float = Field(default=0, ge=0, allow_inf_nan=False)
    """An objective must improve by more than this."""


def _require_operators(conditions: list[str]) -> list[str]:
    if not all(re.search(r"[<>=]|\b(in|is|not|and|or)\b", text) for text in conditions):
        raise PydanticCustomError("comparison", "comparisons, such as width % heads == 0")
    return conditions


def _wrap_trial_count(value: Any) -> Any:
    return {"trials": value} if isinstance(value, int | str) else value


class StageConfig(SpecModel):
    """The keys that every stage has. Any undeclared key is a setting of the search space."""

    model_config = ConfigDict(extra="allow")

    trials: int = Field(default=10, ge=0, le=MAX_TRIALS)
    """The number of trials to start. Baselines count, and always run; reruns of failed trials do
    not count."""
    total_reports: int | None = Field(default=None, ge=1)
    """The maximum number of reports, such as epochs, summed over all trials. If it is set, `trials`
    is unlimited by default."""
    minutes: float | None = Field(default=None, gt=0)
    """No trial starts after the search has run this long, summed over all its runs. If trials are
    paused, part of this time is reserved to finish the best one."""
    target: float | None = Field(default=None, allow_inf_nan=False)
    """The search ends once a complete trial that satisfies the constraints has reached this value
    of the first objective."""
    plateau: Annotated[
        Plateau | None,
        BeforeValidator(_wrap_trial_count, json_schema_input_type=int | Plateau | None),
    ] = None
    """No trial starts after this many in a row have brought no improvement. To ignore small
    improvements, write {trials: 20, min_delta: 0.001}."""
    trial_minutes: float | None = Field(default=None, gt=0)
    """A trial fails once it has run this long since it last started or resumed."""
    sampler: SamplerName = "auto"
    """The algorithm that chooses each trial's settings. `auto` is a surrogate model that learns
    from every report; the others are Optuna's samplers."""
    pruner: Literal["auto", "halving", "median", "hyperband", "none"] = "auto"
    """The algorithm that stops unpromising trials early. `auto` pauses and resumes trials, or means
    `halving` if `sampler` is not `auto`. Baselines are never stopped."""
    grace: int = Field(default=2, ge=1)
    """The first report at which a trial can be paused or pruned."""
    reduction: int = Field(default=2, ge=2)
    """Successive halving keeps 1/`reduction` of the trials at reports `grace`,
    `grace` × `reduction`, and so on."""
    minimize: StringList = []
    """Metrics to minimise, after the stage's built-in metric. Two or more objectives give a Pareto
    front."""
    maximize: StringList = []
    """Metrics to maximise."""
    constraints: dict[str, dict[Literal["min", "max"], float]] = {}
    """Bounds on final metrics, such as {seconds: {max: 1}}. A trial that violates one cannot be the
    best trial."""
    conditions: Annotated[StringList, AfterValidator(_require_operators)] = []
    """Expressions that a trial's settings must satisfy, such as `width % heads == 0`. Other
    combinations never run, and use no budget."""
    baselines: dict[str, dict[str, Any] | None] = {}
    """Named settings that run first. A searched setting that a baseline omits has its default
    value."""
    cpus: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """CPU cores per trial. `auto` divides a node's cores among the trials that run on it."""
    gpus: Annotated[float, Field(ge=0, le=64)] | Literal["auto"] = "auto"
    """GPUs per trial: a fraction, 1, or in a custom stage more. If the cluster has GPUs, `auto`
    gives one to `train`, `refine`, commands, and functions that import a GPU library such as
    torch."""
    concurrency: int | None = Field(default=None, ge=1)
    """The maximum number of concurrent trials. By default, as many as the cluster can run."""
    failures_in_a_row: int = Field(default=4, ge=1)
    """The sweep stops after this many consecutive failed trials."""
    restarts: int = Field(default=3, ge=0)
    """How many times a trial whose process died is restarted before it counts as failed."""

    @property
    def user_settings(self) -> NestedDict:
        """The definition of the search space: every key that is not a stage key."""
        return self.model_extra or {}

    @functools.cached_property
    def space(self) -> SearchSpace:
        return SearchSpace(self.user_settings, conditions=self.conditions)

    @property
    def has_total_budget(self) -> bool:
        """Whether the amount of training, summed over all trials, is limited."""
        return self.total_reports is not None

    @property
    def has_trial_limit(self) -> bool:
        """Whether `trials` applies. With a total budget, it does only if it is set explicitly."""
        return "trials" in self.model_fields_set or not self.has_total_budget

    @property
    def startup_trial_count(self) -> int:
        """The number of space-filling trials that `auto` runs before it uses its model."""
        return min(8, max(3, self.trial_budget // 3))

    def select_method(
        self, objective_spec: ObjectiveSpec, stored_method: SearchMethod | None
    ) -> SearchMethod:
        """Select the algorithm for `auto`. A resumed stage keeps its `stored_method`."""
        if len(objective_spec.directions) > 1 or not self.space.get_distributions():
            return "tpe"
        is_large = self.has_trial_limit and self.trial_budget > MAX_SURROGATE_TRIALS
        return stored_method or ("tpe" if is_large else "surrogate")

    def resolve_auto(self, method: SearchMethod) -> Self:
        """Return a copy in which `auto` remains only where it means the surrogate model."""
        sampler = "tpe" if (self.sampler, method) == ("auto", "tpe") else self.sampler
        pruner = "halving" if self.pruner == "auto" and sampler != "auto" else self.pruner
        return self.model_copy(update={"sampler": sampler, "pruner": pruner})

    @property
    def max_trials(self) -> int:
        """The number of trials that the budgets allow, regardless of the size of the space."""
        trials = self.trials if self.has_trial_limit else MAX_TRIALS
        return max(min(trials, self.total_reports or trials), len(self.baselines))

    @functools.cached_property
    def trial_budget(self) -> int:
        """`max_trials`, or fewer if the baselines and the space have fewer distinct trials."""
        max_trials = self.max_trials
        return min(max_trials, len(self.baselines) + self.space.count_combinations(max_trials))

    @property
    def exhausts_space(self) -> bool:
        """Whether the budget covers every combination in the space."""
        sampled_count = self.trial_budget - len(self.baselines)
        return (
            self.has_trial_limit
            and self.space.count_combinations(sampled_count + 1) <= sampled_count
        )

    def create_objective_spec(self, stage_metric: str | None = None) -> ObjectiveSpec:
        """Combine `minimize`, `maximize` and `constraints`.

        Args:
            stage_metric: The stage's built-in metric, which is minimised and is the primary one.

        Raises:
            InputError: A metric has both directions, or the sampler supports only one objective.
        """
        minimized = [stage_metric, *self.minimize] if stage_metric else self.minimize
        for name in self.maximize:
            if name in minimized:
                raise InputError(f"maximize: {name} is also minimised; choose one direction")
        directions = dict.fromkeys(minimized, 1) | dict.fromkeys(self.maximize, -1)
        if self.sampler == "cmaes" and len(directions) > 1:
            raise InputError(
                f"sampler: cmaes supports one objective, got {len(directions)}. "
                "Use tpe, gp or nsga2."
            )
        constraints = {
            name: {str(key): bound for key, bound in bounds.items()}
            for name, bounds in self.constraints.items()
        }
        return ObjectiveSpec(directions, constraints)

    def get_baseline_settings(self, label: str) -> NestedDict:
        return self.space.get_baseline_settings(self.baselines[label] or {})

    def iter_probe_settings(self) -> Iterator[NestedDict]:
        """Yield settings that together cover every baseline, case, choice and range bound."""
        yield from map(self.get_baseline_settings, self.baselines)
        yield from map(self.space.to_settings, self.space.iter_probe_params())

    def _iter_allowed_probe_settings(self) -> Iterator[NestedDict]:
        """Yield the items of `iter_probe_settings` that satisfy the conditions."""
        yield from map(self.get_baseline_settings, self.baselines)
        for params in self.space.iter_probe_params():
            if not self.space.find_violated_conditions(params):
                yield self.space.to_settings(params)

    def mask_secrets(self) -> tuple[Self, SecretMasker]:
        """Return a copy with its secrets masked, and the masker that can restore them."""
        masker = SecretMasker({**self.user_settings, "baselines": self.baselines})
        return self.model_validate(masker.mask(self.model_dump(exclude_unset=True))), masker

    def check(
        self,
        stage: str,
        validate: SettingsValidator | None = None,
        metrics: Iterable[str] = (),
        stage_metric: str | None = None,
    ) -> None:
        """Check that the search can run.

        Args:
            stage: The stage's path in the spec, which prefixes error messages.
            validate: Is called with each result of `iter_probe_settings` that satisfies the
                conditions.
            metrics: All the metrics that the stage reports, if they are known.
            stage_metric: The stage's built-in metric.

        Raises:
            InputError: A stage key or a setting is invalid.
        """
        try:
            self._check_search()
            self._check_objectives(list(metrics), stage_metric)
            if validate:
                for settings in self._iter_allowed_probe_settings():
                    validate(settings)
        except ValueError as error:
            message = f"{stage}.{error}"
            if isinstance(error, UnknownSettingError) and error.key in ("aggregate", "repeat"):
                message = f"{stage}.{error.key}: only a custom stage has this key"
            elif isinstance(error, UnknownSettingError) and not error.suggestion:
                message += format_suggestion(error.key, type(self).model_fields)
            raise InputError(message) from error

    def _check_conditions(self) -> None:
        self.space.check_conditions()
        for label in self.baselines:
            values = self.space.get_condition_values(self.get_baseline_settings(label), None)
            for condition in self.space.conditions:
                if not condition.is_satisfied(values):
                    raise InputError(f"baselines.{label} violates the condition {condition.text!r}")

    def _check_search(self) -> None:
        if self.conditions:
            self._check_conditions()
        if not self.trial_budget:
            raise InputError("trials is 0 and there are no baselines, so no trial would run")
        if self.gpus != "auto" and self.gpus > 1 and self.gpus % 1:
            raise InputError(f"gpus: a value above 1 must be an integer, got {self.gpus:g}")
        if self.sampler == "grid" and not self.space.is_finite:
            raise InputError("sampler: grid supports only `choice`, `int` and ranges with a `step`")
        for label in self.baselines:
            if not label:
                raise InputError("baselines: a baseline's name must not be empty")
            values = flatten_dict(self.get_baseline_settings(label), is_group).values()
            if any(map(is_distribution, values)):
                raise InputError(f"baselines.{label}: expected fixed values, got a distribution")

    def _check_objectives(self, metrics: list[str], stage_metric: str | None) -> None:
        objective_spec = self.create_objective_spec(stage_metric)
        for key in ("minimize", "maximize", "constraints"):
            for name in getattr(self, key):
                if metrics and name not in metrics:
                    raise InputError(
                        f"{key}: {name} is not a metric of this stage, "
                        f"which reports {', '.join(metrics)}"
                    )
        for name, bounds in objective_spec.constraints.items():
            if not bounds or not bounds.get("min", -math.inf) <= bounds.get("max", math.inf):
                raise InputError(
                    f"constraints.{name}: expected min, max, or both with min <= max, got {bounds}"
                )

    def get_identity_settings(self) -> NestedDict:
        """Return the keys that identify this search: those that are not defaults or budgets."""
        return self.model_dump(exclude=BUDGET_KEYS, exclude_defaults=True)
