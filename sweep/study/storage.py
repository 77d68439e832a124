"""The study database. Every write is idempotent, and is retried after a transient error."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optuna
import sqlalchemy
from optuna.exceptions import DuplicatedStudyError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial

from sweep import environment
from sweep.redaction import mask_secrets
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord
from sweep.spec.distributions import Distribution
from sweep.storage.locks import NamedLock, create_lock
from sweep.storage.retry import call_with_retry, connect_to_service
from sweep.storage.sqlite import erase_free_pages, prepare_sqlite, set_synchronous_mode
from sweep.study import migrations, optuna_internals, trial_codec
from sweep.study.header import SweepHeader
from sweep.study.trial_codec import MaskFunction, StoredTrial

TRIALS_PER_PAGE = 250
STOP_KEY = "sweep:stop"
"""The system attribute that holds the start time of the run that should stop."""
TRIAL_STOP_PREFIX = "sweep:stop-trial:"
"""Followed by `SEARCH/NUMBER`, the system attribute that holds the reason to stop that trial."""
_PLACEHOLDER_OBJECTIVE = ObjectiveSpec({"none": 1})
"""Optuna requires an objective even for a study that has no trials."""


def call_database[T](action: Callable[[], T]) -> T:
    """Call `action`, retrying it after transient errors of the study database."""
    return call_with_retry("the study database", action)


def _configure_sqlite(connection: Any, _connection_record: Any) -> None:
    set_synchronous_mode(connection)
    # An overwritten header may have contained a secret.
    connection.execute("PRAGMA secure_delete=ON")


class StudyStorage:
    """A connection to the study database.

    Each sweep has a study `NAME` for its header, and a study `NAME/SEARCH` for each search.
    """

    def __init__(self) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.url = environment.get_study_url()
        self.optuna = connect_to_service(f"The study database {self.url}", self._connect)

    @staticmethod
    def exists() -> bool:
        """Return False if connecting would create a new SQLite file."""
        path = environment.parse_sqlite_path(environment.get_study_url())
        return path is None or path.exists()

    def _connect(self) -> RDBStorage:
        is_sqlite = environment.parse_sqlite_path(self.url) is not None
        schema_lock = create_lock("tables", self.url)
        engine_kwargs: dict[str, Any] = {"connect_args": {"timeout": 10}}
        if not is_sqlite:
            from sweep.storage import postgres  # psycopg is slow to import.

            connect_args = postgres.get_default_options(self.url)
            engine_kwargs = {"pool_pre_ping": True, "connect_args": connect_args}
        escaped_url = self.url.replace("{", "{{").replace("}", "}}")  # Optuna calls str.format.
        prepare_sqlite(self.url, lambda temporary_url: RDBStorage(temporary_url).engine.dispose())
        with schema_lock.hold():
            storage = RDBStorage(escaped_url, engine_kwargs=engine_kwargs)
        if is_sqlite:
            storage.engine.dispose()
            sqlalchemy.event.listen(storage.engine, "connect", _configure_sqlite)
        else:
            postgres.reconnect_when_read_only(storage.engine)
        return storage

    def check_writes(self) -> None:
        """Create and delete a study. It has no header, so it is never listed as a sweep."""
        study_id = self._get_or_create_study(f"check {uuid.uuid4().hex}", _PLACEHOLDER_OBJECTIVE)
        call_database(lambda: self.optuna.delete_study(study_id))

    def create_sweep_lock(self, sweep_name: str) -> NamedLock:
        """Return the lock that the sweep's driver holds while it runs."""
        return create_lock(f"sweep {sweep_name}", self.url)

    def is_running(self, sweep_name: str) -> bool:
        """Return whether a driver holds the sweep's lock."""
        return not call_database(self.create_sweep_lock(sweep_name).is_free)

    def list_sweep_names(self) -> list[str]:
        """Return the names of all sweeps, sorted by the start time of their latest run."""
        start_times = {
            study.study_name: study.user_attrs["header"]["started"]
            for study in call_database(self.optuna.get_all_studies)
            if "header" in study.user_attrs
        }
        return sorted(start_times, key=start_times.__getitem__)

    def load_header(self, sweep_name: str) -> SweepHeader | None:
        """Return the sweep's header in the current format, or None if there is no such sweep."""
        try:
            study_id = self.get_study_id(sweep_name)
        except KeyError:
            return None
        fields = call_database(lambda: self.optuna.get_study_user_attrs(study_id)).get("header")
        return migrations.parse_header(fields, sweep_name) if fields else None

    def save_header(self, sweep_name: str, header: SweepHeader) -> None:
        """Create or replace the sweep's header."""
        study_id = self._get_or_create_study(sweep_name, _PLACEHOLDER_OBJECTIVE)
        fields = header.model_dump()
        call_database(lambda: self.optuna.set_study_user_attr(study_id, "header", fields))

    def request_stop(self, sweep_name: str, header: SweepHeader) -> None:
        """Ask the run that `header` describes to stop. Later runs ignore the request."""
        study_id, start_time = self.get_study_id(sweep_name), header.start_time
        call_database(lambda: self.optuna.set_study_system_attr(study_id, STOP_KEY, start_time))

    def is_stop_requested(self, sweep_name: str, header: SweepHeader) -> bool:
        """Return whether `request_stop` was called for the run that `header` describes."""
        study_id = self.get_study_id(sweep_name)
        attrs = call_database(lambda: self.optuna.get_study_system_attrs(study_id))
        return attrs.get(STOP_KEY) == header.start_time

    def request_trial_stop(
        self, sweep_name: str, search_name: str, number: int, reason: str
    ) -> None:
        """Ask the sweep's current or next driver to stop trial `number` of a search."""
        study_id, key = self.get_study_id(sweep_name), f"{TRIAL_STOP_PREFIX}{search_name}/{number}"
        call_database(lambda: self.optuna.set_study_system_attr(study_id, key, reason))

    def load_trial_stop_requests(self, sweep_name: str) -> dict[str, dict[int, str]]:
        """Return the reason of each `request_trial_stop`, by search name and trial number."""
        study_id = self.get_study_id(sweep_name)
        attrs = call_database(lambda: self.optuna.get_study_system_attrs(study_id))
        requests: dict[str, dict[int, str]] = {}
        for key, reason in attrs.items():
            if key.startswith(TRIAL_STOP_PREFIX):
                search_name, _, number = key.removeprefix(TRIAL_STOP_PREFIX).rpartition("/")
                requests.setdefault(search_name, {})[int(number)] = reason
        return requests

    def delete_sweep(self, sweep_name: str) -> None:
        """Delete the sweep's studies, the header last so that a partial deletion can be retried."""
        study_names = [
            study.study_name
            for study in call_database(self.optuna.get_all_studies)
            if study.study_name.startswith(f"{sweep_name}/")
        ]
        for name in [*study_names, sweep_name]:
            with contextlib.suppress(KeyError):
                call_database(functools.partial(self.optuna.delete_study, self.get_study_id(name)))

    def get_study_id(self, name: str) -> int:
        """Return the id of the study `name`. Raise KeyError if there is no such study."""
        return call_database(lambda: self.optuna.get_study_id_from_name(name))

    def get_study_name(self, study_id: int) -> str:
        """Return the name of the study `study_id`. Raise KeyError if there is no such study."""
        return call_database(lambda: self.optuna.get_study_name_from_id(study_id))

    def open_study(
        self, sweep_name: str, search_name: str, objective_spec: ObjectiveSpec
    ) -> SearchStudy:
        """Return the study of a search, creating it if it does not exist."""
        study_id = self._get_or_create_study(f"{sweep_name}/{search_name}", objective_spec)
        return SearchStudy(self.optuna, study_id, objective_spec)

    def _get_or_create_study(self, name: str, objective_spec: ObjectiveSpec) -> int:
        def create_study() -> None:
            directions = trial_codec.to_optuna_directions(objective_spec)
            with contextlib.suppress(DuplicatedStudyError):
                study_id = self.optuna.create_new_study(directions, name)
                self.optuna.set_study_system_attr(
                    study_id, optuna_internals.METRIC_NAMES_KEY, list(objective_spec.directions)
                )

        with contextlib.suppress(KeyError):
            return self.get_study_id(name)
        call_database(create_study)
        return self.get_study_id(name)


class SearchStudy:
    """The stored trials of one search. Exhaust `iter_trials` before updating an existing trial."""

    def __init__(self, storage: RDBStorage, study_id: int, objective_spec: ObjectiveSpec) -> None:
        self.optuna, self.id, self.objective_spec = storage, study_id, objective_spec
        self._unfinished_trial_ids: dict[int, int] = {}
        """Optuna's trial id for each running or paused trial, by trial number."""

    def _get_attr(self, key: str, default: Any) -> Any:
        return call_database(lambda: self.optuna.get_study_user_attrs(self.id)).get(key, default)

    def _set_attr(self, key: str, value: Any) -> None:
        call_database(lambda: self.optuna.set_study_user_attr(self.id, key, value))

    def load_elapsed_seconds(self) -> float:
        """Return the search's running time, summed over all runs of the sweep."""
        return self._get_attr("seconds", 0.0)

    def save_elapsed_seconds(self, seconds: float) -> None:
        self._set_attr("seconds", seconds)

    def load_end_state(self) -> list[Any] | None:
        """Return the budgets and the completed work at the time that the search last ended."""
        return self._get_attr("ending", None)

    def save_end_state(self, end_state: list[Any]) -> None:
        self._set_attr("ending", end_state)

    def load_stop_reason(self) -> str:
        """Return why `target` or `plateau` ended the search's latest run, or "" if neither did."""
        return self._get_attr("stop_reason", "")

    def save_stop_reason(self, reason: str) -> None:
        if reason != self.load_stop_reason():
            self._set_attr("stop_reason", reason)

    def _decode_trial(self, frozen_trial: FrozenTrial, mask: MaskFunction) -> StoredTrial:
        trial = trial_codec.from_frozen_trial(migrations.migrate_trial(frozen_trial), mask)
        trial.record.objective_spec = self.objective_spec
        return trial

    def _overwrite_secrets(
        self, trial_id: int, trial: FrozenTrial, mask: MaskFunction
    ) -> FrozenTrial:
        """Store and return a masked copy of `trial`, or return `trial` if it has no secret."""
        masked_trial = migrations.mask_trial(trial, mask)
        if repr(masked_trial) == repr(trial):  # Unlike ==, this treats NaN as equal to NaN.
            return trial
        call_database(lambda: optuna_internals.overwrite_trial(self.optuna, trial_id, masked_trial))
        return masked_trial

    def iter_trials(
        self, mask: MaskFunction | None = None, *, loaded: Sequence[TrialRecord] = ()
    ) -> Iterator[StoredTrial]:
        """Yield the trials in order, reading `TRIALS_PER_PAGE` at a time.

        Args:
            mask: The search's mask function, which only the driver has. If it is given, secrets
                that were stored unmasked are also overwritten in the database.
            loaded: The records from an earlier read. Those that had ended are skipped.
        """
        read_page = functools.partial(
            optuna_internals.read_trial_page,
            self.optuna,
            self.id,
            min_number=len(loaded),
            extra_numbers=[record.number for record in loaded if not record.has_ended],
        )
        trial_id, has_overwritten = -1, False
        while page := call_database(functools.partial(read_page, trial_id, TRIALS_PER_PAGE)):
            for trial_id, original in page.items():
                current = self._overwrite_secrets(trial_id, original, mask) if mask else original
                has_overwritten |= current is not original
                trial = self._decode_trial(current, mask or mask_secrets)
                if not trial.record.has_ended:
                    self._unfinished_trial_ids[current.number] = trial_id
                yield trial
        if has_overwritten:
            erase_free_pages(self.optuna.engine)

    def _get_trial_id(self, number: int) -> int:
        return self.optuna.get_trial_id_from_study_id_trial_number(self.id, number)

    def load_trial(self, number: int) -> StoredTrial:
        """Read trial `number`, with its secrets masked."""
        frozen_trial = call_database(lambda: self.optuna.get_trial(self._get_trial_id(number)))
        return self._decode_trial(frozen_trial, mask_secrets)

    def widen_distribution(self, distribution: Distribution, mask: MaskFunction) -> None:
        """Replace the distribution of a parameter in every trial with a superset."""
        name, stored = distribution.name, trial_codec.to_optuna_distribution(distribution)

        def convert_value(old_value: Any) -> Any:
            # The parameter value of the choice 1 changes when the choice true is added.
            value = mask({name: old_value})[name]
            if distribution.contains(value):
                return value
            return next(iter(distribution.find_values(value)), value)

        replace = optuna_internals.replace_distribution
        call_database(lambda: replace(self.optuna, self.id, name, stored, convert_value))

    def add_trial(self, trial: StoredTrial) -> None:
        """Insert a running trial in one transaction."""
        number, frozen_trial = trial.record.number, trial_codec.to_frozen_trial(trial)
        is_retry = False

        def insert_trial() -> int:
            nonlocal is_retry
            if is_retry:  # The commit may have succeeded although its response was lost.
                with contextlib.suppress(KeyError):
                    return self._get_trial_id(number)
            is_retry = True
            return optuna_internals.insert_trial(self.optuna, self.id, frozen_trial)

        self._unfinished_trial_ids[number] = call_database(insert_trial)

    def _update_trial(self, update: Callable[..., None], number: int, *args: Any) -> None:
        trial_id = self._unfinished_trial_ids[number]
        call_database(functools.partial(update, self.optuna, trial_id, *args))

    def add_report(self, number: int, report: ReportRecord) -> None:
        """Store a report of trial `number`, replacing any that has the same index."""
        is_only_report = report.final and report.index == 1
        score = (
            None if is_only_report else trial_codec.get_primary_score(report, self.objective_spec)
        )
        key, fields = trial_codec.get_report_key(report.index), report.to_json()
        self._update_trial(optuna_internals.set_report, number, key, fields, report.index, score)

    def delete_report(self, number: int, index: int) -> None:
        """Delete report `index` of trial `number`."""
        key = trial_codec.get_report_key(index)
        self._update_trial(optuna_internals.set_report, number, key, None, index, None)

    def set_paused(self, number: int, is_paused: bool) -> None:
        """Mark trial `number` as paused or running.

        Optuna has no paused state, so its dashboard shows `waiting` with the outcome `paused`.
        """
        state = trial_codec.OPTUNA_STATES["paused" if is_paused else "running"]
        attrs = {"outcome": "paused"} if is_paused else {}
        self._update_trial(optuna_internals.set_state, number, state, attrs, (), {})

    def finish_trial(self, record: TrialRecord) -> None:
        """Store the terminal state of `record`, with its objective values if it is complete."""
        is_complete = record.state == "complete"
        values = self.objective_spec.get_values(record.metrics) if is_complete else ()
        violations = self.objective_spec.compute_violations(record.metrics) if is_complete else {}
        state = trial_codec.OPTUNA_STATES[record.state]
        attrs = trial_codec.get_outcome_attrs(record)
        self._update_trial(
            optuna_internals.set_state, record.number, state, attrs, values, violations
        )
        del self._unfinished_trial_ids[record.number]
