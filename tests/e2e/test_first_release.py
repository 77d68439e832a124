"""Compatibility with the first release: its sweeps, its models and its documented names."""

import base64
import contextlib
import importlib
import re

import numpy as np
import pytest
import yaml
from typer.main import get_command

import sweep
from ipd.cli import app as ipd_app
from ipd.config.nested_dict import flatten_dict
from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from sweep.cli import app as sweep_app
from sweep.cli.schema import render_settings_reference
from sweep.spec.loader import list_preset_names
from tests.helpers.harness import ROOT, User, copy_rooms, request_prediction, serve_model
from tests.helpers.releases import extract_commit

FIRST_RELEASE = "02f9f2f"
PHOTO_PATH = ROOMS_DIRECTORY / "002.jpg"
OBJECTIVE_SOURCE = """
import os, pathlib, signal, sweep

def fit(trial):
    x, directory = trial.settings["x"], pathlib.Path(os.environ["SWEEP_HOME"]).parent
    if x == 1:
        (directory / "required").read_bytes()
    if x == 2:
        return float("nan")
    if x == 4 and not trial.checkpoint:
        yield sweep.Report({"loss": 9}, checkpoint=b"halfway")
        os.kill(int((directory / "driver_pid").read_text()), signal.SIGKILL)
        signal.pause()
    return {"loss": x + ("hunter2" not in trial.settings["source"]), "resumed": trial.reports}
"""
IMAGE_SPEC = {
    "extends": "smoke",
    "benchmark": "rooms/",
    "train": {"trials": 1, "images": 32, "reports": 1, "paradigm.dictionary_size": 8},
    "refine": {"trials": 1, "sampler": "tpe"},
    "illuminant": {"trials": 2, "resamples": 0},
}
CUSTOM_STAGE = {
    "function": "f.py:fit",
    "minimize": "loss",
    "sampler": "grid",
    "concurrency": 1,
    "trials": 4,
    "x": {"int": [1, 9]},
    "source": "postgresql://me:hunter2secret@db/a",
}


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    return extract_commit(FIRST_RELEASE, tmp_path_factory.mktemp("first-release"))


@pytest.fixture(scope="module")
def user(old_code, tmp_path_factory):
    """Yield a user with two sweeps of the first release: one finished, one killed mid-trial."""
    with contextlib.closing(User(tmp_path_factory.mktemp("upgrade"))) as user:
        directory = user.directory
        copy_rooms(directory / "rooms", 5)
        (directory / "f.py").write_text(OBJECTIVE_SOURCE)
        (directory / "images.yaml").write_text(yaml.safe_dump(IMAGE_SPEC))
        (directory / "custom.yaml").write_text(yaml.safe_dump({"custom": {"data": CUSTOM_STAGE}}))
        user.env_vars["PYTHONPATH"] = str(old_code)
        user.old_json = user.start_sweep("run", "images.yaml", "--json").wait_for_exit().json
        user.start_sweep("export", "--out", "old.safetensors").wait_for_exit()
        arguments = ("decompose", PHOTO_PATH, "--model", "old.safetensors", "--format=npy")
        user.start("ipd", *arguments, "--out", "old").wait_for_exit()
        job = user.start_sweep("run", "custom.yaml")
        (directory / "driver_pid").write_text(str(job.process.pid))
        log = job.wait_for_exit(-9).log
        user.killed_sweep_name = re.search(r"Starting the sweep (\S+)", log)[1]
        del user.env_vars["PYTHONPATH"]
        user.start("ipd", *arguments, "--out", "new").wait_for_exit()
        yield user


@pytest.mark.long
def test_old_model_gives_the_same_albedo_from_a_file_and_from_the_registry(user):
    expected, actual = (
        np.load(user.directory / name / "002_albedo.npy") for name in ("old", "new")
    )
    assert np.allclose(actual, expected, atol=1e-3)
    inputs = {"file": base64.b64encode(PHOTO_PATH.read_bytes()).decode(), "suffix": ".jpg"}
    with serve_model(user, "models:/ipd-decomposer/1") as port:
        assert np.allclose(request_prediction(port, inputs), expected, atol=1e-3)


@pytest.mark.long
def test_old_finished_sweep_has_the_same_results_and_extends_under_its_default_name(user):
    name, old_stages = user.old_json["name"], user.old_json["stages"]
    assert "verdict" not in user.old_json  # confirms that the first release produced it
    stages = user.start_sweep("status", name, "--json").wait_for_exit().json["stages"]
    assert stages.keys() == old_stages.keys()
    for stage_name, stage in stages.items():
        best, old_best = stage["best"], old_stages[stage_name]["best"]
        assert stage["trials"] == old_stages[stage_name]["trials"]
        assert (best["run_id"], best["metrics"]) == (old_best["run_id"], old_best["metrics"])
        # The first release listed only the sampled settings, by dotted path.
        assert old_best["params"].items() <= flatten_dict(best["params"]).items()

    old_run_ids = {run.info.run_id for run in user.list_runs(name)}
    overrides = ("--set=train.trials=2", "--set=illuminant.trials=3")
    extended = user.start_sweep("run", "images.yaml", "--json", *overrides).wait_for_exit().json
    assert extended["name"] == name
    assert [sum(stage["trials"].values()) for stage in extended["stages"].values()] == [2, 1, 3]
    header = user.audit_sweep(name).header
    assert header.version == 3
    assert {search.method for search in header.searches.values()} == {"tpe"}
    assert old_run_ids < {run.info.run_id for run in user.list_runs(name)}


@pytest.mark.long
def test_old_killed_sweep_resumes_from_its_checkpoint_and_reruns_its_failed_trial(user):
    name = user.killed_sweep_name
    with user.activate_env():
        assert "hunter2" not in sweep.trials(name).to_csv()
    (user.directory / "required").touch()
    override = "--set=custom.data.trials=5"
    user.start_sweep("run", "custom.yaml", "--name", name, override).wait_for_exit()
    records = user.audit_sweep(name).stages["data"].records
    assert [
        (record.settings["x"], record.metrics.get("loss"), record.rerun_of)
        for record in records[2:]
    ] == [(3, 3, None), (4, 4, None), (1, 1, 0), (5, 5, None)]
    assert records[3].metrics["resumed"] == 1


def list_options(app):
    """Return the option names of each subcommand of the Typer application `app`."""
    return {
        name: {option for param in command.params for option in param.opts + param.secondary_opts}
        for name, command in get_command(app).commands.items()
    }


def test_every_name_in_the_old_docs_still_exists(old_code):
    pages = [old_code / "README.md", *old_code.glob("docs/*.md")]
    text = "\n".join(page.read_text() for page in pages)
    options = {"sweep": list_options(sweep_app), "ipd": list_options(ipd_app)}
    command_lines = re.findall(r"(?:^|`)(sweep|ipd) ([a-z]+)([^`#\n]*)", text, re.MULTILINE)
    assert len(command_lines) > 40
    for program, command, arguments in command_lines:
        assert set(re.findall(r"--[a-z-]+", arguments)) - {"--help"} <= options[program][command]
    for path in set(re.findall(r"\b(?:sweep|ipd)(?:\.[A-Za-z_]+)++\b(?<!\.json)", text)):
        module, _, name = path.rpartition(".")
        with contextlib.suppress(ImportError):
            importlib.import_module(path)
        assert hasattr(importlib.import_module(module), name), path
    setting_pattern = re.compile(r"^\| `([\w.]+)` \|", re.MULTILINE)
    old_settings = set(setting_pattern.findall((old_code / "docs/settings.md").read_text()))
    assert len(old_settings) > 100
    assert old_settings <= set(setting_pattern.findall(render_settings_reference()))
    assert {path.stem for path in old_code.glob("sweep/presets/*")} <= set(list_preset_names())
    source_paths = [*ROOT.glob("sweep/**/*.py"), *ROOT.glob("infra/*.py")]
    source = "".join(path.read_text() for path in source_paths)
    assert all(env_var in source for env_var in re.findall(r"SWEEP_[A-Z_]+", text))
