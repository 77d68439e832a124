import contextlib
import math
import sqlite3

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from ipd.errors import InputError
from sweep.environment import to_sqlite_url
from sweep.results.objective_spec import ObjectiveSpec
from sweep.spec.loader import build_spec, load_spec
from sweep.spec.model import OptunaSource
from sweep.spec.space import SearchSpace
from sweep.tuning.external_study import ExternalStudy

LOSS = ObjectiveSpec({"loss": 1})
SPACE = SearchSpace({"x": {"int": [0, 5]}})


def create_study(storage, **options):
    """Run x = 3, 1, 2 and 9 with the value x, and then three trials without a finite value."""

    def compute_value(trial):
        x = trial.suggest_int("x", 0, 9)
        trial.set_user_attr("latency", 10 - x)
        if x == 4:
            raise optuna.TrialPruned
        return {0: -math.inf, 5: math.nan}.get(x, x)

    study = optuna.create_study(study_name="old", storage=storage, **options)
    for x in (3, 1, 2, 9, 0, 4, 5):
        study.enqueue_trial({"x": x})
    study.optimize(compute_value, n_trials=7)
    return study


def load_study(location, name="old"):
    return ExternalStudy.load(OptunaSource(storage=str(location), study=name))


def list_params(study, space=SPACE, objective_spec=LOSS):
    return [trial.params for trial in study.select_trials(space, objective_spec)]


@pytest.fixture
def journal(tmp_path):
    return JournalStorage(JournalFileBackend(str(tmp_path / "journal.log")))


def test_sqlite_study_gives_its_complete_trials_best_first_and_is_unchanged(tmp_path):
    path = tmp_path / "a b?.db"
    create_study(to_sqlite_url(path))
    content = path.read_bytes()
    study = load_study(to_sqlite_url(path))
    assert list_params(study) == [{"x": 1}, {"x": 2}, {"x": 3}]
    constrained = ObjectiveSpec({"loss": 1}, {"latency": {"max": 8}})
    assert list_params(study, objective_spec=constrained) == [{"x": 2}, {"x": 3}, {"x": 1}]
    with pytest.raises(InputError, match=r"no study named olf. Did you mean old\?"):
        load_study(to_sqlite_url(path), "olf")
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


def test_missing_or_foreign_database_is_rejected_and_not_modified(tmp_path):
    path = tmp_path / "other.db"
    for location in (to_sqlite_url(path), path):
        with pytest.raises(InputError, match="does not exist"):
            load_study(location)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE other (a)")
    content = path.read_bytes()
    with pytest.raises(InputError, match=r"cannot read .*no such table"):
        load_study(to_sqlite_url(path))
    with pytest.raises(InputError, match="is a SQLite file"):
        load_study(path)
    assert path.read_bytes() == content


def test_mismatch_is_explained(tmp_path, journal):
    create_study(journal, direction="maximize")
    study, accuracy = load_study(tmp_path / "journal.log"), ObjectiveSpec({"accuracy": -1})
    assert list_params(study, objective_spec=accuracy) == [{"x": 3}, {"x": 2}, {"x": 1}]
    for settings, objective_spec, reason in [
        ({"x": {"int": [0, 5]}}, LOSS, "[maximize], and the stage's are [minimize]"),
        ({"y": {"int": [0, 5]}}, accuracy, "searches y, and the study has only x"),
        ({"x": {"int": [6, 8]}}, accuracy, "within the stage's ranges"),
        ({"x": {"int": [0, 5]}}, ObjectiveSpec({"a": -1}, {"b": {"max": 1}}), "attributes b"),
    ]:
        assert list_params(study, SearchSpace(settings), objective_spec) == []
        assert reason in study.explain_mismatch(SearchSpace(settings), objective_spec)


def test_named_objectives_and_conditional_parameters_are_matched(tmp_path, journal):
    def compute_values(trial):
        optimiser = trial.suggest_categorical("optimiser", ["sgd", "adam"])
        return 7, trial.suggest_float("momentum", 0, 1) if optimiser == "sgd" else 2

    study = optuna.create_study(
        study_name="old", storage=journal, directions=["maximize", "minimize"]
    )
    study.set_metric_names(["speed", "loss"])
    study.enqueue_trial({"optimiser": "adam"})
    study.enqueue_trial({"optimiser": "sgd", "momentum": 0.5})
    study.optimize(compute_values, n_trials=2)
    cases = {"optimiser": {"sgd": {"momentum": {"uniform": [0, 1]}}, "adam": {}}}
    trials = load_study(tmp_path / "journal.log").select_trials(SearchSpace({"cases": cases}), LOSS)
    assert [(trial.params, trial.record.metrics) for trial in trials] == [
        ({"optimiser": "sgd", "sgd/momentum": 0.5}, {"loss": 0.5}),
        ({"optimiser": "adam"}, {"loss": 2}),
    ]


def test_storage_is_relative_to_the_spec_and_only_its_name_identifies_the_sweep(tmp_path):
    (tmp_path / "spec.yaml").write_text("learn_from: {storage: 'sqlite:///old.db', study: a}")
    assert (
        load_spec(str(tmp_path / "spec.yaml")).learn_from.storage == f"sqlite:///{tmp_path}/old.db"
    )
    source = {"storage": "postgresql://me:password@host/optuna?sslmode=require", "study": "a"}
    identity = build_spec({"learn_from": source}, "spec").get_identity_settings()
    assert identity == {"learn_from": {"storage": "optuna", "study": "a"}}
    with pytest.raises(InputError, match=r"learn_from\.study is required"):
        build_spec({"learn_from": {"storage": "a"}}, "spec")
    with pytest.raises(InputError, match="storage: URL, study: NAME"):
        build_spec({"learn_from": "sqlite:///old.db"}, "spec")
