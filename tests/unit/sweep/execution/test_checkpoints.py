"""The size and the retention of checkpoints."""

import time
from dataclasses import replace

from sweep import Report
from sweep.execution.checkpoints import REPORTS_PER_BLOCK, CheckpointStore
from sweep.results.records import ReportRecord
from tests.helpers.driver import create_search


def test_checkpoint_size_is_bounded_and_all_reports_are_restored(driver, monkeypatch):
    store, prefix = driver.store, driver.header.prefix
    write_sizes, original_write = [], store.write

    def write(key, data):
        write_sizes.append(len(data))
        original_write(key, data)

    monkeypatch.setattr(store, "write", write)
    reports = []
    for _ in range(3):
        checkpoints = CheckpointStore(store, prefix)
        assert checkpoints.load_latest() == (reports, b"." if reports else None)
        for _ in range(5 * REPORTS_PER_BLOCK + 7):
            index = len(reports) + 1
            reports.append(ReportRecord(index, index, time.time(), 0.1, {"loss": 1 / index}))
            checkpoints.save(reports, b".")
    assert max(write_sizes) < 1.2 * max(write_sizes[:REPORTS_PER_BLOCK])
    assert len(store.list_sizes(prefix)) == 2 + len(reports) // REPORTS_PER_BLOCK


def test_checkpoints_are_deleted_when_the_trial_finishes(driver):
    def objective(trial):
        for _ in range(4):
            yield Report({"loss": 1}, checkpoint=b"state")
            assert 1 <= len(trial.store.list_sizes(driver.header.prefix)) <= 2

    assert [record.state for record in driver.run(objective).records] == ["complete"]
    assert not driver.store.list_sizes(driver.header.prefix)


def test_only_the_best_trials_retain_a_final_checkpoint(driver):
    def objective(trial):
        return Report({"loss": trial.settings["x"]}, checkpoint=b"weights")

    for trial_count in (4, 9):
        search = create_search(objective, trials=trial_count, x={"uniform": [0, 1]})
        driver.start(replace(search, final_checkpoint_count=2))
        ranked = driver.finish().rank_trials()
        has_final = [driver.runner.get_checkpoint_store(record).has_final() for record in ranked]
        assert has_final == [True] * 2 + [False] * (trial_count - 2)
