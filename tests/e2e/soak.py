"""A soak test that kills workers and drivers at seeded random times, on the real servers.

Usage: python -m tests.e2e.soak [KILL_COUNT [SEED]]
"""

import contextlib
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from infra.services import SERVICES
from sweep import environment
from sweep.storage.backends import open_store
from sweep.study.reader import StoredSweep
from tests.helpers.harness import User, run_stack

TRIAL_COUNT, STEP_COUNT = 40, 12


def list_workers(stack):
    workers = []
    for process in stack.get_process("ray").children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::TrialActor"):
                workers.append(process)
    return workers


def count_steps(user, name):
    """Return the number of steps that each trial has executed, over all its attempts."""
    return Counter(trial_number for trial_number, _ in user.read_marks(name))


def get_final_step_counts(user, name):
    """Return the step counts of the trials that are no longer running."""
    with user.activate_env():
        records = StoredSweep.open(name).stages["f"].records
    step_counts = count_steps(user, name)
    return {
        record.number: step_counts[record.number] for record in records if record.state != "running"
    }


def run_soak_test(directory, kill_count, rng):
    with (
        run_stack(directory / "stack", SERVICES) as stack,
        contextlib.closing(User(directory / "user", stack)) as user,
    ):
        spec, name = user.write_spec(
            "count_steps",
            trials=TRIAL_COUNT,
            steps=STEP_COUNT,
            pause=0.25,
            restarts=kill_count,
            pruner="median",
            grace=9,
        )
        job, kills, final_step_counts = user.start_sweep("run", spec), Counter(), {}
        # Resumed trials complete only once an uninterrupted trial exists to verify them against.
        job.wait_for(lambda: max(count_steps(user, name), default=0) >= 2)
        while kills.total() < kill_count:
            mark_count = len(user.read_marks(name))
            job.wait_for(lambda count=mark_count: len(user.read_marks(name)) > count)
            time.sleep(rng.uniform(0, 1))
            if rng.random() < 0.25:
                job.kill()
                shutil.rmtree(user.directory / "home", ignore_errors=True)
                time.sleep(1)
                final_step_counts = get_final_step_counts(user, name) | final_step_counts
                job = user.start_sweep("run", spec)
                kills["driver"] += 1
            elif workers := list_workers(stack):
                with contextlib.suppress(psutil.Error):
                    rng.choice(workers).kill()
                    kills["worker"] += 1
        with user.activate_env():
            open_store("s3://sweep").write(f"marks/{name}/hurry", b"")
        job.wait_for_exit()

        search = user.audit_sweep(name).stages["f"]
        state_counts, step_counts = search.count_states(), count_steps(user, name)
        assert len(search.records) == TRIAL_COUNT and not state_counts["failed"], job.log
        assert len(final_step_counts) > 2 and kills["worker"], (
            f"KILL_COUNT is too small: {dict(kills)}, finished trials {list(final_step_counts)}"
        )
        for number, step_count in final_step_counts.items():
            assert step_counts[number] == step_count, f"finished trial {number} ran again"
        for record in search.records:
            expected = [record.settings["x"] + 1 / step for step in range(1, STEP_COUNT + 1)]
            losses = [report.metrics["loss"] for report in record.reports]
            assert losses == (expected if record.state == "complete" else expected[: len(losses)])
        print(f"Kills: {dict(kills)}. Trials: {state_counts}, each with one run and every metric.")


if __name__ == "__main__":
    environment.configure_libraries()
    os.environ["IPD_TEST_ALL"] = "1"
    kill_count, seed = int([*sys.argv, 50][1]), int([*sys.argv[2:], 0][0])
    with tempfile.TemporaryDirectory() as directory:
        run_soak_test(Path(directory), kill_count, random.Random(seed))
