"""All uses of Optuna's private API and database schema.

pyproject.toml bounds Optuna's version because of this module, whose tests compare each function
with Optuna's behaviour. The write functions exist for speed: Optuna uses one transaction per value,
and counts the study's trials for each new trial.
"""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sqlalchemy
from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.storages import RDBStorage
from optuna.storages._rdb import models
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import Connection, bindparam, orm

METRIC_NAMES_KEY = "study:metric_names"
"""The study system attribute from which Optuna's dashboard reads the objectives' names."""
CMAES_FIRST_GENERATION = {"cma:generation": 0}
"""The system attributes that add a trial to the first generation of CMA-ES."""


def get_constraint_key(name: str) -> str:
    """Return the trial system attribute that `Trial.set_constraint` writes."""
    return f"constraints:{name}"


def get_generation_attrs(attrs: Mapping[str, Any]) -> dict[str, int]:
    """Select the CMA-ES or NSGA generation from a trial's system attributes."""
    return {key: value for key, value in attrs.items() if key.endswith(":generation")}


def get_sequence_attrs(attrs: Mapping[str, Any]) -> dict[str, int]:
    """Select the QMC sequence index from a study's system attributes."""
    return {key: value for key, value in attrs.items() if key.startswith("qmc:")}


def read_trial_page(
    storage: RDBStorage,
    study_id: int,
    after_id: int,
    count: int,
    min_number: int = 0,
    extra_numbers: Sequence[int] = (),
) -> dict[int, FrozenTrial]:
    """Return up to `count` trials with ids above `after_id`, by id and in order.

    Trials numbered below `min_number` are omitted, unless they are in `extra_numbers`.
    `get_all_trials` would hold several copies of the entire study in memory.
    """
    model = models.TrialModel
    relationships = (
        model.params,
        model.values,
        model.user_attributes,
        model.system_attributes,
        model.intermediate_values,
    )
    with orm.Session(storage.engine) as session:
        rows = session.query(model).filter(model.study_id == study_id, model.trial_id > after_id)
        rows = rows.filter((model.number >= min_number) | model.number.in_(extra_numbers))
        rows = (
            rows.options(*map(orm.selectinload, relationships))
            .order_by(model.trial_id)
            .limit(count)
        )
        return {row.trial_id: storage._build_frozen_trial_from_trial_model(row) for row in rows}


def replace_distribution(
    storage: RDBStorage,
    study_id: int,
    name: str,
    distribution: BaseDistribution,
    convert_value: Callable[[Any], Any],
) -> None:
    """Replace the distribution of the parameter `name` in every trial with a superset.

    Optuna rejects a study with two lists of choices for one name. It stores a choice as an index
    into the list, so each stored value is converted too.
    """
    params, trials = models.TrialParamModel, models.TrialModel
    distribution_json = distribution_to_json(distribution)
    with orm.Session(storage.engine) as session, session.begin():
        rows = session.query(params).join(trials).filter(trials.study_id == study_id)
        for row in rows.filter(
            params.param_name == name, params.distribution_json != distribution_json
        ):
            value = json_to_distribution(row.distribution_json).to_external_repr(row.param_value)
            row.param_value = distribution.to_internal_repr(convert_value(value))
            row.distribution_json = distribution_json


def _get_utc_time() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(tzinfo=None)


def _insert_rows(
    connection: Connection, model: Any, trial_id: int, rows: list[dict[str, Any]]
) -> None:
    if rows:
        connection.execute(
            model.__table__.insert(), [{"trial_id": trial_id, **row} for row in rows]
        )


def _to_attr_rows(attrs: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value_json": json.dumps(value)} for key, value in attrs.items()]


_TRIALS: Any = models.TrialModel.__table__
_SELECT_LAST_NUMBER = (
    sqlalchemy.select(_TRIALS.c.number)
    .where(_TRIALS.c.study_id == bindparam("study"))
    .order_by(_TRIALS.c.trial_id.desc())
    .limit(1)
)
_UPDATE_UNFINISHED = _TRIALS.update().where(
    _TRIALS.c.trial_id == bindparam("trial"),
    (_TRIALS.c.state == TrialState.RUNNING) | (_TRIALS.c.state == TrialState.WAITING),
)


@functools.cache
def _build_delete_statement(model: Any, column: str) -> sqlalchemy.Delete:
    table = model.__table__
    conditions = table.c.trial_id == bindparam("trial"), table.c[column] == bindparam("row_key")
    return table.delete().where(*conditions)


def insert_trial(storage: RDBStorage, study_id: int, trial: FrozenTrial) -> int:
    """Insert a running trial, as `create_new_trial` does, and return its id."""
    params = [
        {
            "param_name": name,
            "param_value": distribution.to_internal_repr(trial.params[name]),
            "distribution_json": distribution_to_json(distribution),
        }
        for name, distribution in trial.distributions.items()
    ]
    with storage.engine.begin() as connection:
        last_number = connection.scalar(_SELECT_LAST_NUMBER, {"study": study_id})
        row = {"study_id": study_id, "state": trial.state, "datetime_start": _get_utc_time()}
        row["number"] = 0 if last_number is None else last_number + 1
        result: Any = connection.execute(_TRIALS.insert(), row)
        (trial_id,) = result.inserted_primary_key
        _insert_rows(connection, models.TrialParamModel, trial_id, params)
        _insert_rows(
            connection, models.TrialUserAttributeModel, trial_id, _to_attr_rows(trial.user_attrs)
        )
        _insert_rows(
            connection,
            models.TrialSystemAttributeModel,
            trial_id,
            _to_attr_rows(trial.system_attrs),
        )
    return trial_id


def overwrite_trial(storage: RDBStorage, trial_id: int, trial: FrozenTrial) -> None:
    """Replace the attributes and distributions of a trial, even a finished one."""
    params: Any = models.TrialParamModel.__table__
    with storage.engine.begin() as connection:
        for model, attrs in (
            (models.TrialUserAttributeModel, trial.user_attrs),
            (models.TrialSystemAttributeModel, trial.system_attrs),
        ):
            connection.execute(sqlalchemy.delete(model).where(model.trial_id == trial_id))
            _insert_rows(connection, model, trial_id, _to_attr_rows(attrs))
        for name, distribution in trial.distributions.items():
            statement = params.update().where(
                params.c.trial_id == trial_id, params.c.param_name == name
            )
            connection.execute(
                statement.values(distribution_json=distribution_to_json(distribution))
            )


def set_report(
    storage: RDBStorage, trial_id: int, key: str, report: Any, step: int, score: float | None
) -> None:
    """Replace a system attribute and an intermediate value atomically. None deletes either."""
    attrs, values = models.TrialSystemAttributeModel, models.TrialIntermediateValueModel
    with storage.engine.begin() as connection:
        connection.execute(
            _build_delete_statement(attrs, "key"), {"trial": trial_id, "row_key": key}
        )
        connection.execute(
            _build_delete_statement(values, "step"), {"trial": trial_id, "row_key": step}
        )
        if report is not None:
            _insert_rows(connection, attrs, trial_id, _to_attr_rows({key: report}))
        if score is not None:
            value, value_type = values.intermediate_value_to_stored_repr(score)
            row = {"step": step, "intermediate_value": value, "intermediate_value_type": value_type}
            _insert_rows(connection, values, trial_id, [row])


def set_state(
    storage: RDBStorage,
    trial_id: int,
    state: TrialState,
    user_attrs: Mapping[str, Any],
    values: Sequence[float],
    violations: Mapping[str, float],
) -> None:
    """Set the state of an unfinished trial, and remove its previous `outcome` attribute."""
    attrs, value_model = models.TrialUserAttributeModel, models.TrialValueModel
    state_columns = {
        "state": state,
        "datetime_complete": _get_utc_time() if state.is_finished() else None,
    }
    constraints = {get_constraint_key(name): violation for name, violation in violations.items()}
    value_rows = [
        {"objective": objective, "value": value, "value_type": value_type}
        for objective, (value, value_type) in enumerate(
            map(value_model.value_to_stored_repr, values)
        )
    ]
    with storage.engine.begin() as connection:
        if connection.execute(_UPDATE_UNFINISHED, {"trial": trial_id, **state_columns}).rowcount:
            for key in {"outcome", *user_attrs}:
                connection.execute(
                    _build_delete_statement(attrs, "key"), {"trial": trial_id, "row_key": key}
                )
            for key in constraints:  # An earlier release may have crashed after writing some.
                deletion = _build_delete_statement(models.TrialSystemAttributeModel, "key")
                connection.execute(deletion, {"trial": trial_id, "row_key": key})
            _insert_rows(connection, attrs, trial_id, _to_attr_rows(user_attrs))
            _insert_rows(
                connection, models.TrialSystemAttributeModel, trial_id, _to_attr_rows(constraints)
            )
            _insert_rows(connection, value_model, trial_id, value_rows)
