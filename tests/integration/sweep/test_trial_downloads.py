"""The files of a trial, as a download and as a registered version."""

from dataclasses import replace

import pytest

from ipd.errors import InputError
from sweep.errors import SweepFailed
from sweep.stages.user_models.downloads import download_trial
from sweep.stages.user_models.files import write_trial_files
from sweep.stages.user_models.submission import create_submission
from sweep.storage.layout import LAST_CHECKPOINT
from sweep.study.reader import StoredSweep
from sweep.study.trial_lookup import TrialHandle
from sweep.trial import Report
from tests.helpers.driver import create_search


def run_trials(driver, objective):
    """Return two complete trials. Only the first one, which is the best, retains its checkpoint."""
    driver.header.spec = {"custom": {"f": {"function": "fit"}}}
    driver.start(replace(create_search(objective, x={"int": [0, 1]}), final_checkpoint_count=1))
    result = driver.finish()
    sweep = StoredSweep(driver.name, driver.storage, driver.header, {"f": result})
    return [TrialHandle(sweep, result, record) for record in result.rank_trials()]


def fit(trial):
    return Report({"loss": trial.number}, checkpoint=b"weights", artifacts={"log.txt": b"log"})


def test_trial_without_its_checkpoint_is_downloaded_with_a_warning_and_not_registered(
    mirrored, tmp_path, caplog
):
    _, trial = run_trials(mirrored, fit)
    download_trial(trial, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["log.txt"]
    assert "has no checkpoint" in caplog.text
    with pytest.raises(InputError, match="no model to register"):
        create_submission(trial, mirrored.mirror.find_run_id(trial.prefix), "net", "if_better")


def test_failed_download_leaves_the_directory_empty(driver, tmp_path):
    best, _ = run_trials(driver, fit)
    driver.store.write(f"{best.prefix}/{LAST_CHECKPOINT}", b"corrupt")
    with pytest.raises(SweepFailed, match="corrupt"):
        download_trial(best, tmp_path)
    assert not any(tmp_path.iterdir())


def test_registered_files_have_valid_names_and_no_symbolic_links(driver, tmp_path):
    (checkpoint := tmp_path / "checkpoint/run#1").mkdir(parents=True)
    (checkpoint / "epoch=3.ckpt").write_text("weights")
    (checkpoint / "last.ckpt").symlink_to("epoch=3.ckpt")
    (checkpoint / "a%20b").write_text("log")
    best, _ = run_trials(
        driver, lambda trial: Report({"loss": trial.number}, None, checkpoint.parent)
    )
    write_trial_files(best, tmp_path / "files")
    (directory,) = (tmp_path / "files/checkpoint").iterdir()
    assert directory.name.startswith("run_1-") and not (directory / "a%20b").exists()
    assert sorted(path.read_text() for path in directory.iterdir()) == ["log", "weights", "weights"]
    assert not any(path.is_symlink() for path in directory.iterdir())
