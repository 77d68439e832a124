"""Tests of sweeps on stacks and of the comparison with the initial model, through the CLI."""

import contextlib
import io
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from ipd.decomposer import Decomposer
from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.inference.model import SHIPPED_MODEL_PATH, Model
from ipd.inference.settings import Inference
from ipd.network_settings import Network
from ipd.stacks.dataset import filter_by_split, find_scenes
from sweep.pipeline import Pipeline
from sweep.spec.loader import load_spec
from sweep.study.reader import StoredSweep
from sweep.tracking.client import connect_to_mlflow
from tests.helpers.harness import User, copy_rooms
from tests.helpers.stacks import write_stacks

TRAIN_CONFIG = {
    "trials": 2,
    "reports": 2,
    "finalists": 2,
    "scored_images": 3,
    "scoring": {},
    "images": 16,
    "batch": 8,
    "real_share": 0,
    "optimiser.rate": {"log": [1e-7, 1e-6]},
    "loss.adversarial": 0,
    "averaging.ema": [],
    "paradigm": {"dictionary_size": 16, "mixture": {"paper": 0, "sun": 1, "relit": 1}},
}
CHEAP_SCORING = {"scales": 1, "tiles": 2}


def create_tiny_model():
    """Return a model with non-default network and inference settings, so they can be traced."""
    torch.manual_seed(0)
    inference = Inference(working_px=128, tile_px=256, scales=1)
    return Model(Decomposer(Network("tiny", "quotient")), inference)


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    with contextlib.closing(User(tmp_path_factory.mktemp("stacks"))) as user:
        write_stacks(user.directory / "stacks", near=9, far=4)
        copy_rooms(user.directory / "rooms", 10)
        (user.directory / "photos").mkdir()
        for path in sorted(ROOMS_DIRECTORY.glob("*.jpg"))[-2:]:
            shutil.copy(path, user.directory / "photos")
        (user.directory / "tiny.safetensors").write_bytes(create_tiny_model().to_bytes())
        yield user


@pytest.fixture(scope="module")
def job(user):
    """Run the sweep `a`, whose learning rates are too low to change the initial model."""
    baselines = {"first": {"optimiser.rate": 1e-7}, "second": {"optimiser.rate": 1e-6}}
    train = {"baselines": baselines, "compare_baselines": True, "start_from": "tiny.safetensors"}
    spec = {"benchmark": "rooms/", "train": TRAIN_CONFIG | train, "refine": {"trials": 1}}
    (user.directory / "spec.yaml").write_text(yaml.safe_dump(spec))
    options = ("--stacks=stacks", "--photos=photos", "--name=a", "--json")
    return user.start_sweep("run", "spec.yaml", *options).wait_for_exit()


def download_artifact(user, run_id, path):
    with user.activate_env():
        local_path = connect_to_mlflow().download_artifacts(run_id, path, str(user.directory))
    return Path(local_path).read_bytes()


def test_the_objective_is_the_mean_over_groups_of_the_select_scenes(user, job):
    user.audit_sweep("a")
    best = job.json["stages"]["refine"]["best"]
    scenes = find_scenes(user.directory / "stacks")
    for split, prefix in (("select", ""), ("test", "test/")):
        content = download_artifact(user, best["run_id"], f"{prefix}scores/per_scene.csv")
        table = pd.read_csv(io.BytesIO(content))
        assert list(table["image"]) == [scene.id for scene in filter_by_split(scenes, split)]
        expected = table.groupby("group")["stack_error"].mean().mean()
        assert best["metrics"][f"{prefix}stack_error"] == pytest.approx(expected)
    assert job.json["stages"]["train"]["best"]["metrics"]["loss/stack"] > 0
    assert best["metrics"]["whdr_ratio"] > 0


@pytest.mark.usefixtures("job")
def test_baselines_are_compared_with_the_first_baseline(user):
    with user.activate_env():
        sweep = StoredSweep.open("a")
        table_section, *plot_sections = sweep.load_stage_summaries()["train"].sections
    scores = [record.metrics["stack_error"] for record in sweep.stages["train"].records]
    rows = table_section.table
    assert [row["model"] for row in rows] == ["first", "second"]
    assert rows[1]["minus first (95% CI)"].startswith(f"{scores[1] - scores[0]:+.4f}")
    assert [section.image[1:4] for section in plot_sections] == [b"PNG", b"PNG"]


def test_the_initial_model_supplies_the_network_and_inference_settings(user, job):
    run_id = job.json["stages"]["refine"]["best"]["run_id"]
    model = Model.from_bytes(download_artifact(user, run_id, "model.safetensors"), "cpu")
    expected = create_tiny_model()
    assert model.decomposer.settings == expected.decomposer.settings
    assert model.inference == expected.inference


def test_a_sweep_without_improvement_reports_that_first_and_is_not_promoted(user, job):
    output = job.json
    comparison = output["verdict"]
    assert next(iter(output)) == "verdict" and comparison["text"].startswith("No trial beat")
    assert not comparison["improved"]
    assert list(comparison["against"]) == ["the start", "the shipped model"]
    assert comparison["against"]["the start"]["difference"][0] == pytest.approx(0, abs=1e-3)
    summary = job.log.partition("has finished.")[2]
    assert summary.split()[:3] == ["No", "trial", "beat"]
    html = (user.directory / "home/reports/a.html").read_text()
    assert re.search(r'class="summary \w+">\s*<p>No trial (significantly )?beat the', html)
    user.run_cli("export", "--out", "champion")
    assert (user.directory / "champion").read_bytes() == SHIPPED_MODEL_PATH.read_bytes()
    run_id = output["stages"]["refine"]["best"]["run_id"]
    assert "the shipped model" in user.run_cli("promote", run_id, status=1)


@pytest.mark.usefixtures("job")
def test_user_photos_are_in_each_finalist_run_and_in_the_html_report(user):
    for run in user.list_runs("a"):
        assert download_artifact(user, run.info.run_id, "photos.jpg").startswith(b"\xff\xd8")
    html = (user.directory / "home/reports/a.html").read_text()
    assert html.count('"label": "your photo"') == len(list((user.directory / "photos").iterdir()))


@pytest.mark.long
@pytest.mark.usefixtures("job")
def test_an_alias_is_pinned_and_a_trial_over_the_benchmark_margin_is_infeasible(user):
    train = {
        "start_from": "models:/ipd-decomposer@champion",
        "optimiser.rate": 0.01,  # high enough to degrade the model
        "trials": 1,
        "scoring": CHEAP_SCORING,
    }
    spec = {
        "benchmark": "rooms/",
        "stacks": "stacks",
        "train": TRAIN_CONFIG | train,
        "refine": {"trials": 1},
    }
    (user.directory / "alias.yaml").write_text(yaml.safe_dump(spec))
    output = user.start_sweep("run", "alias.yaml", "--json").wait_for_exit().json
    assert output["stages"] == {
        "train": {"trials": {"complete": 1, "pruned": 0, "failed": 0}, "best": None}
    }
    comparison = output["verdict"]
    assert not comparison["improved"] and "whdr_ratio must be at most" in comparison["text"]
    assert len(comparison["against"]["the start (the shipped model)"]["difference"]) == 3

    user.run_cli("promote", "a/refine-best", "--force")
    assert user.start_sweep("run", "alias.yaml", "--json").wait_for_exit().json == output
    user.run_cli("rollback")


@pytest.mark.long
def test_a_stored_sweep_retains_its_initial_model_and_name_when_the_shipped_model_changes(
    user, monkeypatch
):
    train = {"start_from": "shipped", "trials": 1, "scoring": CHEAP_SCORING}
    spec = {"benchmark": "rooms/", "promote": "never", "train": TRAIN_CONFIG | train}
    spec_path = user.directory / "shipped.yaml"
    spec_path.write_text(yaml.safe_dump(spec))
    name = user.start_sweep("run", spec_path, "--json").wait_for_exit().json["name"]
    monkeypatch.setattr(
        "sweep.stages.decomposition.initial_model.SHIPPED_MODEL_PATH",
        user.directory / "tiny.safetensors",
    )

    def get_name_and_network_size(*overrides):
        with user.activate_env():
            pipeline = Pipeline(load_spec(str(spec_path), overrides), str(spec_path))
            return pipeline.name, pipeline.stages[0].inputs.recipes[0].network.size

    assert get_name_and_network_size() == (name, "medium")
    assert get_name_and_network_size(f"name={name}") == (name, "medium")
    assert get_name_and_network_size("name=another")[1] == "tiny"
    assert get_name_and_network_size("train.batch=4")[1] == "tiny"


@pytest.mark.long
def test_fine_tuning_on_the_pools_beats_the_initial_model_and_is_promoted(users):
    user = users()
    overrides = [
        *("illuminant=null", "refine=null", "benchmark_margin=0.5"),
        *("train.trials=1", "train.images=320", "train.reports=1"),
        *("train.optimiser.rate=8e-5", "train.loss.stack=1"),
    ]
    options = (f"--set={override}" for override in overrides)
    job = user.start_sweep("run", "--json", *options).wait_for_exit()
    assert "bundled rendered pools" in job.log and "bundled rendered rooms" in job.log
    comparison = job.json["verdict"]
    (evidence,) = comparison["against"].values()
    assert comparison["improved"] and evidence["difference"][2] < 0
    with user.activate_env():
        champion = connect_to_mlflow().get_model_version_by_alias("ipd-decomposer", "champion")
    assert champion.run_id == job.json["stages"]["train"]["best"]["run_id"]
    assert champion.tags["displaced"] == "1"
    summary = job.log.partition("has finished.")[2]
    assert "Version 2 was promoted to champion." in summary and "retinex" not in summary
