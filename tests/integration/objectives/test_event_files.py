"""Commands that report through TensorBoard event files, or take Hydra's overrides."""

import json

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from ipd.errors import InputError
from sweep.errors import TrialError
from sweep.objectives.command.event_files import EventFileReader, ScalarGrouper
from sweep.objectives.command.template import CommandTemplate
from tests.helpers.driver import get_curve

# TensorBoard's own writer makes tensor summaries, as TensorFlow 2 does.
RESUMABLE_SCRIPT = """
import pathlib, sys, time
from tensorboard.summary import Writer

state, writer = pathlib.Path(sys.argv[1], "epoch"), Writer(f"runs/{time.time_ns()}")
start = int(state.read_text()) if state.exists() else 0
for epoch in range(start + 1, 4):
    print('{"loss": -1}')
    state.write_text(str(epoch))
    writer.add_scalar("loss", 1 / 2**epoch, epoch)
    writer.add_scalar("start", start, epoch)
    writer.flush()
    time.sleep(1)
"""
HYDRA_FILES = {
    "conf/config.yaml": "defaults: [_self_, optimizer: sgd]\nlabel: a\nnorm: batch\nsizes: [1]\n",
    "conf/optimizer/sgd.yaml": "name: sgd\nlr: 1\n",
    "conf/optimizer/adam.yaml": "name: adam\nlr: 1\n",
    "train.py": """
import argparse, json, hydra
from omegaconf import OmegaConf

argparse.ArgumentParser._check_help = lambda *_: None  # Python 3.14 rejects Hydra 1.3's help text

@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    json.dump(OmegaConf.to_container(config), open("config.json", "w"))
    print(json.dumps({"loss": config.optimizer.lr}))

main()
""",
}


def read_reports(reader, primary_metric, *other_metrics):
    grouper = ScalarGrouper(primary_metric, [primary_metric, *other_metrics])
    reader.discover_files()
    reports = [report for scalar in reader.read_scalars() for report in grouper.add_scalar(scalar)]
    return [report.metrics for report in [*reports, *grouper.flush(is_final=True)]]


def test_command_is_scored_and_resumed_by_its_own_event_files(project):
    earlier_writer = Writer(str(project.directory / "runs/earlier"))
    earlier_writer.add_scalar("loss", -5, 99)
    earlier_writer.close()
    project.write_files({"train.py": RESUMABLE_SCRIPT})
    driver = project.start_search(
        command="python train.py {checkpoints}", metrics_from="tensorboard", resumable=True
    )
    driver.begin_trial()
    driver.step(0)
    driver.lose_worker(0)
    (record,) = driver.finish().records
    scored_reports = [report for report in record.reports if report.metrics]
    assert [
        (report.step, report.metrics["loss"], report.metrics["start"]) for report in scored_reports
    ] == [(1, 0.5, 0), (2, 0.25, 1), (3, 0.125, 1)]


def test_invalid_event_file_fails_the_trial(project):
    content = (3).to_bytes(8, "little") + b"\xff" * 11
    (project.directory / "invalid").write_bytes(content)
    (record,) = project.run_search(
        command="cp invalid events.out.tfevents.1", metrics_from="tensorboard"
    )
    assert record.error == "events.out.tfevents.1 is not a valid TensorBoard event file"


def test_pattern_conflicts_with_event_files(project):
    with pytest.raises(InputError, match="pattern: the output is not parsed"):
        project.create_pipeline(command="true", metrics_from="tensorboard", pattern="loss (.*)")


def test_each_value_of_the_objective_is_one_report(tmp_path):
    reader = EventFileReader(tmp_path)
    with SummaryWriter(tmp_path / "run") as writer:
        for step in range(1, 7):
            writer.add_scalar("train/loss", 10 * step, step)
            if step % 3 == 0:
                writer.add_text("sample", "text", step)
                writer.add_histogram("weights", step, step)
                writer.add_scalar("val/loss", step, step)
                writer.add_scalar("val/accuracy", -step, step, new_style=True)
        writer.add_hparams({"lr": 0.1}, {"val/loss": 99})
    assert read_reports(reader, "val/loss") == [
        {"train/loss": 30, "val/loss": 3, "val/accuracy": -3, "step": 3},
        {"train/loss": 60, "val/loss": 6, "val/accuracy": -6, "step": 6},
        {"hparams/val/loss": 99, "step": 0},
    ]


def test_tag_in_two_directories_must_be_qualified(tmp_path):
    readers = [EventFileReader(tmp_path) for _ in range(2)]
    with (
        SummaryWriter(tmp_path / "train") as training,
        SummaryWriter(tmp_path / "validation") as validation,
    ):
        training.add_scalar("loss", 1, 0)
        validation.add_scalar("loss", 2, 0)
    expected = [{"loss": 1, "validation/loss": 2, "step": 0}]
    assert read_reports(readers[0], "validation/loss") == expected
    with pytest.raises(TrialError, match="train/loss or validation/loss"):
        read_reports(readers[1], "loss")


def test_event_file_may_grow_by_single_bytes(tmp_path):
    with SummaryWriter(tmp_path / "complete") as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step)
    (original,) = (tmp_path / "complete").iterdir()
    reader, values = EventFileReader(tmp_path), []
    with (tmp_path / original.name).open("wb", buffering=0) as file:
        reader.discover_files()
        for byte in original.read_bytes():
            file.write(bytes([byte]))
            values += [scalar.value for scalar in reader.read_scalars()]
    assert values == [0, 1, 2]


TEXT = st.text() | st.text("\\'\" ,=[]:1a") | st.sampled_from(["007", "true", "null", "1e3"])
SCALARS = st.none() | st.booleans() | st.integers() | TEXT
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
MAPPINGS = st.dictionaries(st.sampled_from(["a", "b_c"]), SCALARS)


@settings(max_examples=100)
@given(SCALARS | FLOATS | st.lists(SCALARS | FLOATS | MAPPINGS, max_size=3))
def test_hydra_parses_an_override_as_the_same_value(value):
    _, argument = CommandTemplate("train {overrides}").render({"model": {"x": value}}, {})
    override = OverridesParser.create().parse_override(argument)
    assert (override.key_or_group, json.dumps(override.value())) == ("model.x", json.dumps(value))


def test_hydra_application_receives_every_setting(project):
    project.write_files(HYDRA_FILES)
    values = {"label": "007, it's", "norm": None, "sizes": [2, 3]}
    (record,) = project.run_search(
        command="python train.py {overrides}",
        optimizer={"choice": ["adam"]},
        **{"++optimizer.lr": 1e-5, "+extra": True},
        **values,
    )
    assert get_curve(record) == [1e-5], record.error
    expected = values | {"optimizer": {"name": "adam", "lr": 1e-5}, "extra": True}
    assert json.loads(project.export_files(record)["config.json"]) == expected


def test_setting_named_overrides_keeps_its_placeholder(project):
    (record,) = project.run_search(command="echo {overrides}", overrides='{"loss": 3}')
    assert get_curve(record) == [3]
    with pytest.raises(InputError, match="no placeholder for the setting lr"):
        project.create_pipeline(command="echo {overrides}", overrides="a", lr=1)
    with pytest.raises(InputError, match="must be a separate argument"):
        project.create_pipeline(command=["sh", "-c", "train {overrides}"], lr=1)
