"""Read-only access to an Optuna study that another program wrote, for `learn_from`."""

import math
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ipd.errors import InputError
from sweep import environment
from sweep.errors import format_error, iter_causes
from sweep.naming import format_suggestion
from sweep.redaction import redact_text
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord, strip_case_labels
from sweep.spec.distributions import Distribution
from sweep.spec.model import OptunaSource
from sweep.spec.space import Params, SearchSpace
from sweep.spec.stage_config import MAX_TRIALS
from sweep.study import optuna_internals
from sweep.study.trial_codec import StoredTrial

_READ_ONLY_SQL = {
    "postgresql": "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
    "mysql": "SET SESSION TRANSACTION READ ONLY",
    "mariadb": "SET SESSION TRANSACTION READ ONLY",
}
_SQLITE_MAGIC = b"SQLite format 3"
_DIRECTION_NAMES = {1: "minimize", -1: "maximize"}


def _require_file(path: Path) -> Path:
    if not path.is_file():  # Optuna would create it.
        raise InputError(f"{path} does not exist")
    return path


def open_read_only(location: str) -> BaseStorage:
    """Open a database URL so that the database rejects every write, or else a journal file."""
    if "://" not in location:
        with _require_file(Path(location)).open("rb") as file:
            if file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:
                raise InputError(f"it is a SQLite file, whose URL is sqlite:///{location}")
        return JournalStorage(JournalFileBackend(location))
    if path := environment.parse_sqlite_path(location):
        uri = f"{_require_file(path).absolute().as_uri()}?mode=ro"
        engine_kwargs: dict[str, Any] = {"creator": lambda: sqlite3.connect(uri, uri=True)}
        return RDBStorage("sqlite://", engine_kwargs=engine_kwargs, skip_table_creation=True)
    url = environment.select_postgresql_driver(location)
    statement = _READ_ONLY_SQL.get(sqlalchemy.make_url(url).get_backend_name())
    if statement is None:
        raise InputError("expected a SQLite, PostgreSQL or MySQL URL, or a journal file's path")

    def set_read_only(connection: Any, _connection_record: Any) -> None:
        connection.cursor().execute(statement)
        connection.commit()

    escaped_url = url.replace("{", "{{").replace("}", "}}")  # Optuna calls str.format.
    engine_kwargs = {"pool_events": [(set_read_only, "connect")]}
    return RDBStorage(escaped_url, engine_kwargs=engine_kwargs, skip_table_creation=True)


def _convert_params(space: SearchSpace, optuna_params: dict[str, Any]) -> Params | None:
    """Return the params of `space` with these values, or None if any is missing or out of range.

    A conditional setting matches the Optuna parameter of the same name, without the case's label.
    """

    def select_value(distribution: Distribution) -> Any:
        name = distribution.name
        value = optuna_params[name if name in optuna_params else strip_case_labels(name)]
        return distribution.find_values(value)[0]

    try:
        return space.sample_params(select_value)
    except LookupError:
        return None


@dataclass(frozen=True)
class ExternalStudy:
    """The complete trials of an Optuna study whose objective values are finite."""

    name: str
    directions: list[int]
    metric_names: list[str]
    """The names of the objectives. It is empty if the study has not named them."""
    trials: list[FrozenTrial]

    def __str__(self) -> str:
        return f"the Optuna study {self.name}"

    @classmethod
    def load(cls, source: OptunaSource) -> Self:
        """Read the study, without writing to its storage.

        Raises:
            InputError: The storage cannot be read, has no such study, or the study is too large.
        """
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            return cls._read(open_read_only(source.storage), source.study)
        except Exception as error:  # Each database driver has its own exception classes.
            cause = list(iter_causes(error))[-1]
            raise InputError(
                f"learn_from: cannot read {redact_text(source.storage)}: {format_error(cause)}"
            ) from error

    @classmethod
    def _read(cls, storage: BaseStorage, name: str) -> Self:
        studies = {study.study_name: study for study in storage.get_all_studies()}
        if name not in studies:
            hint = format_suggestion(name, studies) or f" It has {', '.join(studies) or 'none'}."
            raise InputError(f"it has no study named {name}.{hint}")
        study, study_id = studies[name], storage.get_study_id_from_name(name)
        trials = storage.get_all_trials(study_id, deepcopy=False, states=[TrialState.COMPLETE])
        if len(trials) > MAX_TRIALS:
            raise InputError(f"{name} has {len(trials):,} trials, and the limit is {MAX_TRIALS:,}")
        return cls(
            name,
            [1 if direction == StudyDirection.MINIMIZE else -1 for direction in study.directions],
            study.system_attrs.get(optuna_internals.METRIC_NAMES_KEY, []),
            [trial for trial in trials if all(map(math.isfinite, trial.values))],
        )

    def _match_objectives(self, objective_spec: ObjectiveSpec) -> dict[str, int] | None:
        """Return the index of each objective in a trial's values, or None if they differ.

        Objectives are matched by name if the study has all the names, and otherwise by position.
        """
        names = list(objective_spec.directions)
        if set(names) <= set(self.metric_names):
            indices = {name: self.metric_names.index(name) for name in names}
        elif len(names) == len(self.directions):
            indices = {name: index for index, name in enumerate(names)}
        else:
            return None
        directions = {name: self.directions[index] for name, index in indices.items()}
        return indices if directions == objective_spec.directions else None

    def select_trials(self, space: SearchSpace, objective_spec: ObjectiveSpec) -> list[StoredTrial]:
        """Return the trials that a search can learn from, best first.

        A constrained metric is read from the trial's user attribute of the same name.
        """
        indices = self._match_objectives(objective_spec)
        if indices is None:
            return []
        selected = []
        for trial in self.trials:
            metrics = {
                name: value
                for name in objective_spec.constraints
                if isinstance(value := trial.user_attrs.get(name), int | float)
            }
            metrics |= {name: trial.values[index] for name, index in indices.items()}
            params = _convert_params(space, trial.params)
            if params and metrics.keys() >= objective_spec.constraints.keys():
                report = ReportRecord(1, 1, time=0, seconds=0, metrics=metrics, final=True)
                settings = space.to_settings(params)
                record = TrialRecord(
                    trial.number, settings, params, state="complete", reports=[report]
                )
                selected.append(StoredTrial(record, params, {}))
        return sorted(selected, key=lambda trial: objective_spec.get_sort_key(trial.record.metrics))

    def explain_mismatch(self, space: SearchSpace, objective_spec: ObjectiveSpec) -> str:
        """Return the reason why `select_trials` returns no trial."""
        if self._match_objectives(objective_spec) is None:
            study_directions = ", ".join(map(_DIRECTION_NAMES.__getitem__, self.directions))
            stage_directions = objective_spec.directions.values()
            return (
                f"the study's directions are [{study_directions}], and the stage's are "
                f"[{', '.join(map(_DIRECTION_NAMES.__getitem__, stage_directions))}]"
            )
        if not self.trials:
            return "the study has no complete trial"
        study_names = {name for trial in self.trials for name in trial.params}
        if missing_names := sorted(set(space.get_unconditional_names()) - study_names):
            return (
                f"the stage searches {', '.join(missing_names)}, and the study has only "
                f"{', '.join(sorted(study_names))}"
            )
        if any(_convert_params(space, trial.params) for trial in self.trials):
            return f"no trial has the user attributes {', '.join(objective_spec.constraints)}"
        return "no trial lies within the stage's ranges and choices"
