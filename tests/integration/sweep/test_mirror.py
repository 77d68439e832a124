"""The MLflow mirror tolerates any reported data, and any edit that a user makes in MLflow."""

import contextlib
import io
import sqlite3
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.entities import ViewType
from mlflow.utils.validation import _validate_metric_name
from PIL import Image

from sweep import Report
from sweep.naming import to_safe_name
from tests.helpers.driver import create_search

UNSAFE_NAMES = [
    "recall/",
    "recall",
    "w(a)",
    "w[a]",
    "w_a_",
    "../up",
    "/",
    "",
    ".",
    "a//b",
    "é" * 300,
]
UNSAFE_NAMES += ["é" * 301, "a", "a/b", "error.txt", "\0\n", "\udc80"]
GRID = {"x": {"int": [1, 9]}, "sampler": "grid"}


def report_twice(trial):
    yield 2
    return trial.settings["x"]


@given(st.lists(st.text("a./(_ é\0", max_size=6) | st.text(), unique=True))
def test_safe_names_are_valid_in_mlflow_and_distinct(names):
    safe_names = [to_safe_name(name) for name in names]
    assert len(set(safe_names)) == len(names) and safe_names == [
        to_safe_name(name) for name in safe_names
    ]
    for name in safe_names:
        _validate_metric_name(name)


def test_every_metric_setting_and_file_is_logged_under_a_distinct_name(mirrored, home, tmp_path):
    values = {name: float(index) for index, name in enumerate(UNSAFE_NAMES, 10)}
    files = {name: str(value).encode() for name, value in values.items()}
    cmyk = io.BytesIO()
    Image.new("CMYK", (4, 4)).save(cmyk, "JPEG")
    images = {"plot": b"<svg/>", "print": cmyk.getvalue()}

    def objective(trial):
        return Report({"loss": 1, **values}, artifacts=files, images=images)

    settings = {"w(a)": 1, "w[a]": 2, "long": "x" * 9000}
    assert mirrored.run(objective, **settings).count_states()["complete"] == 1
    (run,) = mirrored.get_runs().values()
    assert sorted(run.data.metrics.values()) == [1, *values.values()]
    assert sorted(value[0] for value in run.data.params.values()) == ["1", "2", "x"]
    directory = Path(mirrored.client.download_artifacts(run.info.run_id, "", str(tmp_path)))
    artifact_contents = [path.read_bytes() for path in directory.rglob("*") if path.is_file()]
    assert sorted(artifact_contents) == sorted([*files.values(), *images.values()])
    assert run.info.status == "FINISHED" and "the image plot is not charted" in mirrored.messages[0]
    assert not list(home.rglob("up"))


def test_run_is_replaced_only_if_a_restarted_trial_reports_different_values(mirrored):
    curves = {0: iter([[0.8, 0.6, 0.3], [0.95, 0.9]]), 1: iter([[0.8, 0.6, 0.3]] * 2)}

    def objective(trial):
        yield from next(curves[trial.number])

    mirrored.start(create_search(objective, **GRID, trials=2, pruner="none"))
    for number in (0, 1):
        mirrored.begin_trial(slots=2)
        for _ in range(3):
            mirrored.step(number)
    mirrored.mirror.flush()
    before = mirrored.get_runs()
    mirrored.run(objective, **GRID, trials=2, pruner="none")
    after = mirrored.get_runs()
    assert [mirrored.get_run_curve(after[number]) for number in (0, 1)] == [
        [0.95, 0.9],
        [0.8, 0.6, 0.3],
    ]
    assert after[1].info.run_id == before[1].info.run_id


def delete_experiment(driver, run_id):
    driver.client.delete_experiment(driver.mirror.experiment.id)


EDITS = {
    "delete a run": lambda driver, run_id: driver.client.delete_run(run_id),
    "rename a run": lambda driver, run_id: driver.client.update_run(run_id, name="mine"),
    "delete a tag": lambda driver, run_id: driver.client.delete_tag(run_id, "outcome"),
    "delete the experiment": delete_experiment,
    "rename the experiment": lambda driver, run_id: driver.client.rename_experiment(
        driver.mirror.experiment.id, f"renamed {driver.name}"
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("when", ["while it runs", "between runs"])
def test_search_continues_after_user_edits_in_mlflow(mirrored, edit, when):
    mirrored.start(create_search(report_twice, **GRID, trials=2, pruner="none"))
    mirrored.begin_trial()
    mirrored.step(0)
    mirrored.mirror.flush()
    if when == "between runs":
        mirrored.finish()
    EDITS[edit](mirrored, mirrored.get_runs()[0].info.run_id)
    mirrored.finish()
    result = mirrored.run(report_twice, **GRID, trials=3, pruner="none")
    assert sorted(mirrored.get_runs()) == ([1, 2] if edit == "delete a run" else [0, 1, 2])

    # The best trial's run holds its model, so it is recreated if it was deleted.
    best_run_id = mirrored.mirror.get_or_create_trial_run(result, result.rank_trials()[0])
    runs = mirrored.get_runs()
    assert runs[0].info.run_id == best_run_id and mirrored.get_run_curve(runs[0]) == [2, 1]
    assert {(run.info.status, run.data.tags["outcome"]) for run in runs.values()} == {
        ("FINISHED", "complete")
    }


def test_deleted_report_run_is_recreated(mirrored):
    mirrored.run(report_twice, x=1)
    mirrored.client.delete_run(mirrored.mirror.get_or_create_report_run())
    mirrored.mirror.log_html_report(b"page", {"too long": "x" * 99_999, "view": "v"})
    experiment_id, client = mirrored.mirror.experiment.id, mirrored.client
    (run,) = client.search_runs([experiment_id], "tags.stage = 'report'", ViewType.ACTIVE_ONLY)
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["report.html"]
    assert client.get_experiment(experiment_id).tags["view"] == "v"


def test_direct_insertion_writes_the_same_rows_as_the_mlflow_client(mirrored, home, monkeypatch):
    def objective(trial):
        yield Report({"loss": 2, "odd": float("nan")}, step=7)
        yield Report({"loss": 1, "odd": 3}, step=5)

    def read_rows(run_id):
        """Return the run's rows in each table, with its id removed."""
        rows_by_table = {}
        with contextlib.closing(sqlite3.connect(home / "mlflow.db")) as database:
            for table in ("runs", "tags", "params", "metrics", "latest_metrics"):
                rows = database.execute(f"SELECT * FROM {table} WHERE run_uuid = ?", [run_id])
                rows_by_table[table] = sorted(str(row).replace(run_id, "") for row in rows)
        return rows_by_table

    monkeypatch.setattr("sweep.tracking.mirror.DEBOUNCE_S", 999)
    with mock.patch.object(mirrored.client, "create_run", side_effect=AssertionError):
        result = mirrored.run(objective, long="x" * 9000)
    inserted_run_id = mirrored.get_runs()[0].info.run_id
    inserted_rows = read_rows(inserted_run_id)
    mirrored.client.delete_run(inserted_run_id)
    monkeypatch.setattr("sweep.tracking.run_writer.insert_run", lambda *arguments: None)
    client_run_id = mirrored.mirror.get_or_create_trial_run(result, result.records[0])
    assert (
        client_run_id != inserted_run_id
        and read_rows(client_run_id) == inserted_rows
        and all(inserted_rows.values())
    )
