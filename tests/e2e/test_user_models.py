"""A custom stage's model, from its trial to the registry and back, without a server."""

import json
import textwrap
from pathlib import Path

import mlflow
import pytest
import yaml

from sweep.tracking.client import connect_to_mlflow
from tests.helpers import model_functions


def create_stage(function, model_name, *offsets, **keys):
    stage = {"function": f"{model_functions.__file__}:{function}", "minimize": "loss"}
    return stage | {"offset": {"choice": list(offsets)}, "register": model_name} | keys


def run_stages(user, **stages):
    path = user.directory / "spec.yaml"
    path.write_text(yaml.safe_dump({"name": "models", "custom": stages}, sort_keys=False))
    return user.start_sweep("run", path).wait_for_exit()


def get_version(user, model_name, alias="champion"):
    with user.activate_env():
        return connect_to_mlflow().get_model_version_by_alias(model_name, alias)


def predict(user, model_uri):
    with user.activate_env():
        connect_to_mlflow()
        return mlflow.pyfunc.load_model(str(model_uri)).predict([[0]]).item()


def find_trial_name(user, stage, offset):
    trials = (user.run_cli("show", f"{stage}-{number}", "--json") for number in range(9))
    return next(
        trial["trial"] for trial in map(json.loads, trials) if trial["settings"]["offset"] == offset
    )


def test_best_trials_are_registered_compared_promoted_rolled_back_and_exported(users):
    user = users()
    job = run_stages(
        user,
        first=create_stage("fit", "net", 2, 3),
        better=create_stage("fit", "net", 1),
        tied=create_stage("fit", "net", 0.99),
        tradeoff=create_stage("fit", "fast-net", 1, 2, maximize="speed"),
    )
    champion, challenger = get_version(user, "net"), get_version(user, "net", "challenger")
    assert (champion.tags["trial"], challenger.tags["trial"]) == ("better-0", "tied-0")
    assert "better; paired over 50 samples" in champion.tags["reason"]
    assert "not distinguishable" in challenger.tags["reason"]

    assert "Nothing was registered" in job.log
    assert "Choose from" in user.run_cli("promote", "tradeoff-best", status=2)
    assert "Version 1 of fast-net is the champion" in user.run_cli("promote", "tradeoff-1")

    worst_trial = find_trial_name(user, "first", 3)
    assert ", worse;" in user.run_cli("promote", worst_trial, status=1)
    assert "Version 4 of net is the champion" in user.run_cli("promote", worst_trial, "--force")
    assert "Version 2 of net" in user.run_cli("rollback", "net")
    assert "Did you mean net?" in user.run_cli("rollback", "nett", status=2)

    directory = user.directory / user.run_cli("export", "net").strip()
    assert directory.name == "net-v2"
    assert (directory / "files/checkpoint").read_text() == "1"
    assert (directory / "files/logs/epoch=3.txt").read_text() == "log"
    assert json.loads((directory / "settings.json").read_text()) == {"offset": 1}
    lineage = json.loads((directory / "lineage.json").read_text())
    assert (lineage["sweep"], lineage["run_id"]) == ("models", champion.run_id)
    assert "new or empty" in user.run_cli("export", "net", status=2)

    user.run_cli("delete", "models", "--yes")
    user.run_cli("export", "net/1", "--out", "first")
    assert (user.directory / "first/files/checkpoint").read_text() == "2"


@pytest.mark.long
def test_logged_and_saved_mlflow_models_are_the_registered_ones(users):
    user = users()
    script = """
        import json, sys
        import mlflow.sklearn
        from sklearn.dummy import DummyRegressor

        offset = float(sys.argv[1])
        model = DummyRegressor(strategy="constant", constant=offset).fit([[0]], [0])
        mlflow.set_experiment("the script's own")
        mlflow.sklearn.log_model(model, name="net", pip_requirements=[])
        print(json.dumps({"loss": offset}))
    """
    (project := user.directory / "project").mkdir()
    (project / "train.py").write_text(textwrap.dedent(script))
    command = {"command": "python train.py {offset}", "folder": str(project), "minimize": "loss"}
    tracking_uri = f"sqlite:///{user.directory}/home/mlflow.db"
    shared_command = f"env MLFLOW_TRACKING_URI={tracking_uri} {command['command']}"
    run_stages(
        user,
        logged=create_stage("fit_and_log_models", "logged", 1, aggregate="best"),
        saved=create_stage("fit_and_save_model", "saved", 2),
        private=command | {"offset": 3, "register": "private"},
        shared=command | {"offset": 4, "register": "shared", "command": shared_command},
    )
    for offset, name in enumerate(("logged", "saved", "private"), 1):
        assert predict(user, f"models:/{name}@champion") == offset
    assert get_version(user, "shared").source.startswith("models:/m-")
    directory = user.directory / user.run_cli("export", "logged").strip()
    assert predict(user, directory / "model") == 1
    scores = json.loads((directory / "scores.json").read_text())
    assert scores["runs"] == {"seed_0": {"loss": {"value": 1, "samples": [1, 1]}}}
    assert len(list((user.directory / "home/store").rglob("distributions/*"))) == 1


@pytest.mark.long
def test_rejected_version_is_evaluated_again_with_more_seeds_and_folds_are_paired(users):
    user = users()
    stages = {
        "first": create_stage("fit", "net", 2, seeds=3),
        "second": create_stage("fit", "net", 2.001, seeds=2),
        "folds": create_stage("fit", "repeated", 2, repeat={"seed": 4}),
        "better_folds": create_stage("fit", "repeated", 1, repeat={"seed": 4}),
    }
    run_stages(user, **stages)
    assert "paired over 2 seeds" in get_version(user, "net", "challenger").tags["reason"]
    assert "better; paired over 4 seeds" in get_version(user, "repeated").tags["reason"]
    stages["second"]["seeds"] = 3
    run_stages(user, **stages)
    challenger = get_version(user, "net", "challenger")
    assert int(challenger.version) == 2 and "paired over 3 seeds" in challenger.tags["reason"]


def test_search_result_downloads_any_trial_and_lists_the_pareto_front(users):
    user = users()
    script = """
        import dataclasses
        import sweep
        from tests.helpers.model_functions import fit

        result = sweep.search(fit, {"offset": {"choice": [1, 2]}}, "loss", maximize="speed")
        print(repr(result), list(dataclasses.asdict(result.best)), result.trials.pareto_front.all())
        for trial in result.pareto_front:
            trial.download(f"front-{trial.params['offset']}")
        result.download(result.best.number, "numbered")
    """
    output = user.start("python", "-c", textwrap.dedent(script)).wait_for_exit().log
    assert "Pareto front: 2 trials" in output and "Best:" not in output
    assert "['number', 'params', 'metrics', 'run_id'] True" in output
    for name, content in {"front-1": "1", "front-2": "2", "numbered": "1"}.items():
        assert Path(user.directory, name, "checkpoint").read_text() == content
        assert Path(user.directory, name, "logs/epoch=3.txt").read_text() == "log"
