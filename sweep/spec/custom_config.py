"""The config of a custom stage, which runs a function, a command or a `sweep.search` call."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    StrictInt,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ipd.config.nested_dict import NestedDict, flatten_dict, merge_dicts, unflatten_dict
from ipd.errors import InputError
from sweep.redaction import SecretMasker
from sweep.results.objective_spec import Aggregate, ObjectiveSpec
from sweep.spec.distributions import is_distribution, is_group
from sweep.spec.space import MISSING, get_setting
from sweep.spec.stage_config import BUDGET_KEYS, SearchMethod, SpecModel, StageConfig, StringList

COMMAND_ONLY_KEYS = ("command", "pattern", "folder", "shared", "resumable", "metrics_from")
"""In a stage with a `function`, these names are ordinary settings."""
ADDED_KEYS = ("aggregate", "conditions", "metrics_from", "plateau", "register", "repeat", "target")
"""The stage keys that release 0.2 passed to the user's code. Each remains a setting if its value is
not valid for the stage key, or after `convert_to_setting`."""
MAX_RUNS_PER_TRIAL = 100
_NON_IDENTITY_KEYS = {"finalists", "seeds", "folder", "shared", "resumable", "register"}
_RunCount = Annotated[StrictInt, Field(ge=1, le=MAX_RUNS_PER_TRIAL)]
_RunValues = Annotated[list[StrictInt | str], Field(min_length=1, max_length=MAX_RUNS_PER_TRIAL)]

# The field hides `ABCMeta.register`, which is never called on a config.
warnings.filterwarnings("ignore", 'Field name "register"', UserWarning)


def _is_settings_section(value: Any) -> bool:
    """Return whether `value` is a mapping of settings, and not the value of a single setting."""
    if is_distribution(value):
        return not isinstance(next(iter(value.values())), list)
    return isinstance(value, dict)


def _flatten_paths(value: Any) -> Any:
    return flatten_dict(value, is_group) if is_group(value) else value


@functools.cache
def create_key_model(key: str) -> type[SpecModel]:
    """Return a model that has only the field `key` of `CustomStageConfig`."""
    field = CustomStageConfig.model_fields[key]
    fields: dict[str, Any] = {key: (field.annotation, field)}
    return create_model(key, __base__=SpecModel, **fields)


def _is_valid(key: str, value: Any) -> bool:
    try:
        create_key_model(key).model_validate({key: value})
    except ValidationError:
        return False
    return not is_distribution(value)


class CustomStageConfig(StageConfig):
    """A stage with either a `function` or a `command`."""

    model_config = ConfigDict(
        json_schema_extra={"anyOf": [{"required": ["function"]}, {"required": ["command"]}]}
    )

    function: str | None = None
    """The function to call, as `file.py:function` or `module:function`. A stage has either this or
    a `command`."""
    command: str | list[str] | None = None
    """The command line, with a `{name}` placeholder for each setting. It runs without a shell. In a
    stage with a `function`, this, `pattern`, `metrics_from`, `folder`, `shared` and `resumable` are
    ordinary settings."""
    settings: dict[str, Any] = {}
    """Settings that have the same name as a stage key, such as `seeds` or `reduction`."""
    aggregate: Aggregate = "last"
    """The step that scores a trial, and whose checkpoint is kept: its `last` one, or the one with
    the `best` value of the first objective."""
    repeat: Annotated[dict[str, _RunCount | _RunValues], BeforeValidator(_flatten_paths)] = {}
    """Settings with which every trial is repeated, each with a count or a list of values, such as
    {fold: 5} or {seed: [1, 2, 3]}. The mean scores the trial, and a poor trial is stopped early."""
    register: str | None = None
    """The name of the MLflow registered model that the best trial is added to, with its settings
    and files."""
    finalists: int = Field(default=2, ge=1, le=100)
    """The number of best trials that are repeated with more seeds."""
    seeds: int = Field(default=1, ge=1, le=20)
    """The number of seeds per finalist. The finalist with the best mean score is the best trial."""
    pattern: StringList = []
    """Regular expressions that find metrics in the command's output. Each has a named group per
    metric, or one unnamed group for the objective."""
    metrics_from: Literal["output", "tensorboard"] = "output"
    """Where the command reports its metrics: in its output, or in the TensorBoard event files that
    it writes in its directory."""
    folder: str = "."
    """The directory that is copied for each trial of the command. By default, the spec's
    directory."""
    shared: StringList = []
    """Paths that are not copied, such as `data` or `../cache`. All trials read and write the
    originals."""
    resumable: bool = False
    """Declares that the command loads its checkpoint and continues from the next step. Only then
    are its trials paused, and resumed after a crash."""
    _python_function: Any = PrivateAttr(default=None)
    _written_values: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _separate_user_settings(
        cls, section: Any, handler: ModelWrapValidatorHandler[Self]
    ) -> Self:
        """Treat the keys that do not apply to this stage as settings, in their order."""
        if not isinstance(section, dict):
            return handler(section)
        stage_keys = set(cls.model_fields)
        if section.get("function") is not None:
            stage_keys -= set(COMMAND_ONLY_KEYS)
            if not _is_settings_section(section.get("settings")):
                stage_keys.remove("settings")
        elif section.get("command") is None:
            raise PydanticCustomError("no_objective", "requires a `function` or a `command`")
        added_values = {key: section[key] for key in ADDED_KEYS if key in section}
        stage_keys -= {key for key, value in added_values.items() if not _is_valid(key, value)}
        config = handler({key: value for key, value in section.items() if key in stage_keys})
        assert config.model_extra is not None
        config.model_extra.update(item for item in section.items() if item[0] not in stage_keys)
        config._written_values = added_values
        return config

    def list_ambiguous_keys(self) -> list[str]:
        """Return the `ADDED_KEYS` that configure this stage, but might be meant as settings."""
        keys = self.model_fields_set.intersection(ADDED_KEYS) - self.user_settings.keys()
        return [] if self.python_function else sorted(keys)

    def get_written_value(self, key: str) -> Any:
        """Return the value of one of `ADDED_KEYS` as the spec has it, before any conversion."""
        return self._written_values[key]

    def convert_to_setting(self, key: str) -> None:
        """Treat one of `ADDED_KEYS` as a setting, in place."""
        assert self.model_extra is not None
        vars(self)[key] = type(self).model_fields[key].get_default()
        self.model_fields_set.discard(key)
        self.model_extra[key] = self._written_values[key]
        for cached_name in ("space", "trial_budget"):
            vars(self).pop(cached_name, None)

    def mask_secrets(self) -> tuple[Self, SecretMasker]:
        config, masker = super().mask_secrets()
        for key in (self.model_extra or {}).keys() & config._written_values.keys():
            config.convert_to_setting(key)
        return config, masker

    def list_runs(self) -> list[NestedDict]:
        """Return the settings that `repeat` adds to each run of a trial, by dotted path."""
        value_lists = (
            range(values) if isinstance(values, int) else values for values in self.repeat.values()
        )
        combinations = itertools.product(*value_lists) if self.repeat else ()
        return [dict(zip(self.repeat, values, strict=True)) for values in combinations]

    def iter_probe_settings(self) -> Iterator[NestedDict]:
        """Yield settings that cover the search space, and every run of `repeat`."""
        first_run, *later_runs = map(unflatten_dict, self.list_runs() or [{}])
        probes = list(super().iter_probe_settings())
        yield from (merge_dicts(settings, first_run) for settings in probes)
        yield from (merge_dicts(probes[0], run) for run in later_runs)

    def resolve_auto(self, method: SearchMethod) -> Self:
        config = super().resolve_auto(method)
        if self.repeat and config.pruner == "auto":
            # Means over the same runs are comparable, so no model of the curves is needed.
            config = config.model_copy(update={"pruner": "halving"})
        # With so few runs, the default `grace` would leave at most one to skip.
        has_few_runs = self.repeat and len(self.list_runs()) <= self.grace + 1
        if has_few_runs and "grace" not in self.model_fields_set:
            return config.model_copy(update={"grace": 1})
        return config

    def create_objective_spec(self, stage_metric: str | None = None) -> ObjectiveSpec:
        # With `repeat`, `aggregate` applies to each run, and the trial's last report is the mean.
        aggregate: Aggregate = "last" if self.repeat else self.aggregate
        return replace(super().create_objective_spec(stage_metric), aggregate=aggregate)

    def _check_search(self) -> None:
        super()._check_search()
        if self.repeat:
            self._check_repeat()

    def _check_repeat(self) -> None:
        counts = [value if isinstance(value, int) else len(value) for value in self.repeat.values()]
        if (run_count := math.prod(counts)) > MAX_RUNS_PER_TRIAL:
            raise InputError(
                f"repeat: expected at most {MAX_RUNS_PER_TRIAL} runs per trial, got {run_count}"
            )
        if (self.total_reports or run_count) < run_count:
            raise InputError(
                f"total_reports: with repeat it counts runs, so it must be at least {run_count}, "
                f"got {self.total_reports}"
            )
        if run_count < 2:
            raise InputError(f"repeat: expected at least 2 runs per trial, got {run_count}")
        if "seed" in self.repeat and self.seeds > 1:
            raise InputError("seeds: repeat.seed already runs every trial with several seeds")
        for path, values in self.repeat.items():
            if isinstance(values, list) and len(set(map(str, values))) < len(values):
                raise InputError(f"repeat.{path} contains a duplicate value")
            probes = super().iter_probe_settings()
            if any(get_setting(settings, path) is not MISSING for settings in probes):
                raise InputError(f"repeat.{path} is also a setting of the stage; remove one")

    @property
    def is_command(self) -> bool:
        return self.function is None

    @property
    def stage_keys(self) -> list[str]:
        """The keys that configure this stage, as opposed to the user's settings."""
        keys = type(self).model_fields
        return [key for key in keys if self.is_command or key not in COMMAND_ONLY_KEYS]

    @property
    def python_function(self) -> Any:
        """The `PreparedFunction` of a `sweep.search` call, or None for a stage of a spec file."""
        return self._python_function

    def attach_python_function(self, function: Any) -> None:
        self._python_function = function

    @property
    def user_settings(self) -> NestedDict:
        return super().user_settings | self.settings

    def replace_cases(self, cases: NestedDict) -> None:
        """Replace the search space's `cases`, in place."""
        section = self.settings if "cases" in self.settings else super().user_settings
        section["cases"] = cases
        vars(self).pop("space", None)  # a cached property

    def get_identity_settings(self) -> NestedDict:
        """Return the keys that identify this search. Default sweep names depend on this layout."""
        field_names = type(self).model_fields.keys() - BUDGET_KEYS - _NON_IDENTITY_KEYS
        inline_settings = self.model_extra or {}
        identity = self.model_dump(
            include=field_names | inline_settings.keys(), exclude_defaults=True
        )
        # A stage key must not give the same identity as a setting with its name and value.
        for key in (identity.keys() & ADDED_KEYS) - inline_settings.keys():
            identity[f"search.{key}"] = identity.pop(key)
        if self.function is None or self.python_function:
            return identity
        # The directory is omitted, since `ray job submit --working-dir` changes it on every run.
        identity["function"] = Path(self.function).name
        # Moving a setting under `settings` does not rename a function's sweep.
        for key, value in (identity.pop("settings") if self.settings else {}).items():
            is_reserved = key == "function" or key in StageConfig.model_fields.keys() - ADDED_KEYS
            identity[f"settings.{key}" if is_reserved else key] = value
        return identity
