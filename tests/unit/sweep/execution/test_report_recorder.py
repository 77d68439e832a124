"""The names under which an objective's files are stored and exported."""

import pytest

from sweep import Report
from sweep.storage.exports import TrialExport
from tests.helpers.driver import create_search


def export_first_trial(driver, directory):
    """Export trial 0, and return the content of each file under `directory` by relative path."""
    prefix = driver.result.get_trial_prefix(driver.result.records[0])
    TrialExport(driver.store, prefix).write_to(directory)
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def test_files_with_mlflow_unsafe_names_are_exported_under_their_reported_names(driver, tmp_path):
    artifacts = {"plots/lr=0.1 (best).txt": b"a", "n" * 200: b"b", "plain.txt": b"c"}
    keep = {"weights[0].bin": b"d"}

    def objective(trial):
        yield Report({"loss": 2}, artifacts=artifacts)
        return Report({"loss": 1}, keep=keep)

    (record,) = driver.run(objective).records
    assert not any("=" in path for path in record.reports[0].files)
    assert export_first_trial(driver, tmp_path) == artifacts | keep


def test_reported_names_survive_a_resumed_attempt(driver, tmp_path):
    def objective(trial):
        for epoch in range(trial.reports, 2):
            yield Report({"loss": 1}, artifacts={f"epoch={epoch}": b""}, checkpoint=b".")

    driver.start(create_search(objective))
    driver.begin_trial()
    driver.step(0)
    driver.lose_worker(0)
    driver.finish()
    assert export_first_trial(driver, tmp_path).keys() == {"epoch=0", "epoch=1"}


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "a\0b", "n" * 300, ""])
def test_name_that_is_not_a_valid_relative_path_is_exported_under_its_safe_name(
    driver, tmp_path, name
):
    driver.run(lambda trial: Report({"loss": 1}, artifacts={name: b"data"}))
    assert list(export_first_trial(driver, tmp_path / "output").values()) == [b"data"]
    assert [path.name for path in tmp_path.iterdir()] == ["output"]


@pytest.mark.parametrize("names", [("a=1", "a=1/b"), ("a=1/b", "a=1"), ("a", "a/b=1")])
def test_file_and_directory_with_the_same_name_are_both_exported(driver, tmp_path, names):
    artifacts = {name: name.encode() for name in names}
    driver.run(lambda trial: Report({"loss": 1}, artifacts=artifacts))
    assert set(export_first_trial(driver, tmp_path).values()) == set(artifacts.values())
