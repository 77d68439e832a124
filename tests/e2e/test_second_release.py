"""A home that commit 5c8483d stored opens, resumes under its default names, and serves."""

import contextlib

import pytest
import yaml

from tests.helpers.harness import User, copy_rooms
from tests.helpers.releases import extract_commit

SECOND_RELEASE = "5c8483d"
SEARCH_SCRIPT = """
import json, sys
import sweep
from sweep import Report

OFFSET = 1

def fit(trial):
    for epoch in range(int(trial.checkpoint or 0) + 1, 13):
        loss = (trial.settings["x"] - OFFSET) ** 2 + 1 / epoch
        yield Report({"loss": loss}, checkpoint=str(epoch).encode())

if __name__ == "__main__":
    result = sweep.search(fit, {"x": {"uniform": [-3, 3]}}, trials=int(sys.argv[1]))
    print(json.dumps({"name": result.name}))
"""
TRAINING_SCRIPT = """
import json, pathlib, sys, time

x, checkpoint = float(sys.argv[1]), pathlib.Path(sys.argv[2], "epoch")
for epoch in range(int(checkpoint.read_text()) + 1 if checkpoint.exists() else 1, 7):
    checkpoint.write_text(str(epoch))
    print(json.dumps({"epoch": epoch, "loss": x + 1 / epoch}), flush=True)
    time.sleep(0.5 * (epoch == 4))
pathlib.Path("model.txt").write_text(str(x))
"""
COMMAND_STAGE = {
    "command": "python train.py {x} {checkpoints}",
    "minimize": "loss",
    "trials": 3,
    "x": {"uniform": [0, 1]},
}
SMOKE = [
    *("smoke", "--json", "--benchmark=rooms/", "--set=train.images=96", "--set=refine.trials=1"),
    *("--set=train.paradigm.dictionary_size=8", "--set=illuminant.resamples=0"),
]
LOAD_MODELS = """
import mlflow, numpy
photo = numpy.random.default_rng(0).integers(1, 256, (40, 60, 3), numpy.uint8)
mlflow.set_tracking_uri("sqlite:///home/mlflow.db")
albedo = mlflow.pyfunc.load_model("models:/ipd-decomposer/2").predict(photo)["albedo"]
light = mlflow.pyfunc.load_model("models:/ipd-illuminant-prior/1").predict(photo)
print(round(float(albedo.mean()), 4), light)
"""


def load_records(user, name):
    return {stage: result.records for stage, result in user.audit_sweep(name).stages.items()}


def run_sweep_command(user, *arguments):
    return user.start_sweep(*arguments).wait_for_exit().json


def predict_with_registered_models(user):
    return user.start("python", "-c", LOAD_MODELS).wait_for_exit().stdout_path.read_text()


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """Yield a user whose home the old release has filled. Each test modifies a different sweep."""
    old_source = extract_commit(SECOND_RELEASE, tmp_path_factory.mktemp("second-release"))
    with contextlib.closing(User(tmp_path_factory.mktemp("upgrade"))) as user:
        copy_rooms(user.directory / "rooms", 5)
        (project := user.directory / "project").mkdir()
        (project / "search.py").write_text(SEARCH_SCRIPT)
        (project / "train.py").write_text(TRAINING_SCRIPT)
        (project / "spec.yaml").write_text(yaml.safe_dump({"custom": {"fit": COMMAND_STAGE}}))
        user.env_vars["PYTHONPATH"] = str(old_source)
        user.smoke = run_sweep_command(user, "run", *SMOKE, "--set=train.trials=1")
        user.command_sweep = run_sweep_command(user, "run", "project/spec.yaml", "--json")
        user.search = user.start("python", "project/search.py", 4).wait_for_exit().json
        user.predictions = predict_with_registered_models(user)
        del user.env_vars["PYTHONPATH"]
        assert "device_usage" not in user.smoke, "the current source ran instead of the release"
        yield user


def test_registered_models_give_the_same_predictions(user):
    assert predict_with_registered_models(user) == user.predictions


def test_the_smoke_sweep_opens_and_extends(user):
    name, expected_stages = user.smoke["name"], {}
    old_records = load_records(user, name)
    for stage, summary in user.smoke["stages"].items():
        # That release had no `number`, and its `params` were only the sampled settings.
        run_id = summary["best"]["run_id"]
        (run,) = (run for run in user.list_runs(name) if run.info.run_id == run_id)
        best = old_records[stage][int(run.data.tags["sweep.key"].rpartition("/")[2])]
        assert best.params == summary["best"]["params"]
        new_fields = {"number": best.number, "params": best.settings}
        expected_stages[stage] = summary | {"best": summary["best"] | new_fields}
    assert run_sweep_command(user, "status", name, "--json")["stages"] == expected_stages
    assert run_sweep_command(user, "run", *SMOKE, "--set=train.trials=2")["name"] == name
    new_records = load_records(user, name)
    assert new_records["train"][:1] == old_records["train"] and len(new_records["train"]) == 2
    assert new_records["illuminant"] == old_records["illuminant"]


def test_the_python_search_extends_from_its_paused_trials(user):
    name = user.search["name"]
    assert "paused" in {record.state for record in load_records(user, name)["fit"]}
    assert user.start("python", "project/search.py", 7).wait_for_exit().json == {"name": name}
    result = user.audit_sweep(name).stages["fit"]
    assert len(result.records) == 7 and not result.filter_by_state("failed")
    for record in result.filter_by_state("complete"):
        assert len(record.reports) == 12
        assert record.metrics["loss"] == (record.settings["x"] - 1) ** 2 + 1 / 12


def test_the_command_sweep_extends_and_keeps_its_files(user):
    name, old_best = user.command_sweep["name"], user.command_sweep["stages"]["fit"]["best"]
    for trial_count, is_resumable in ((4, "true"), (5, "false")):
        overrides = [
            f"--set=custom.fit.trials={trial_count}",
            f"--set=custom.fit.resumable={is_resumable}",
        ]
        document = run_sweep_command(user, "run", "project/spec.yaml", "--json", *overrides)
        assert document["name"] == name
        result = user.audit_sweep(name).stages["fit"]
        assert len(result.records) == trial_count and not result.filter_by_state("failed")
        for record in result.filter_by_state("complete"):
            assert record.metrics == {"epoch": 6, "loss": record.settings["x"] + 1 / 6}
        (best,) = (record for record in result.records if record.params == old_best["params"])
        output_directory = user.directory / f"saved-{trial_count}"
        user.run_cli("show", f"{name}/fit-{best.number}", "--save", output_directory)
        assert float((output_directory / "model.txt").read_text()) == best.settings["x"]
