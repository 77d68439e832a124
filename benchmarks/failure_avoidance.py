"""Count the trials that each sampler spends in the fifth of a search space that raises an error.

Usage: python -m benchmarks.failure_avoidance [SEED_COUNT] [SAMPLER...]

The objective is a quadratic on the unit square, which fails where x > 0.8. No worker runs.
"""

import os
import statistics
import sys
import tempfile

from sweep.results.records import ReportRecord
from sweep.spec.stage_config import StageConfig
from sweep.study.storage import StudyStorage
from sweep.tuning.search_definition import SearchDefinition
from sweep.tuning.trial_queue import TrialQueue

SAMPLERS = ("auto", "tpe", "gp", "cmaes", "nsga2", "nsga3", "random", "qmc")
TRIAL_COUNT, COUNTED_TRIALS = 60, 30
MAX_VALID_X = 0.8
OPTIMA = {"optimum outside the failing region": 0.6, "optimum inside it": 0.9}
"""The x coordinate of the quadratic's minimum in each case."""


def count_late_failures(storage: StudyStorage, sampler: str, optimum_x: float, seed: int) -> int:
    """Run one search, and return the number of failures in its last `COUNTED_TRIALS` trials."""
    space = {name: {"uniform": [0, 1]} for name in "xy"}
    config = StageConfig(**space, minimize="loss", trials=TRIAL_COUNT, sampler=sampler)
    search = SearchDefinition("f", "f", config, config.create_objective_spec(), lambda trial: None)
    study = storage.open_study(f"{sampler}-{optimum_x}-{seed}", "f", search.objective_spec)
    queue = TrialQueue(search, study, seed, (), lambda: 0)
    while queue.has_next_trial() and (record := queue.get_next_trial()):
        x, y = record.settings["x"], record.settings["y"]
        record.state = "failed" if x > MAX_VALID_X else "complete"
        if record.state == "complete":
            loss = (x - optimum_x) ** 2 + (y - 0.3) ** 2
            record.reports.append(ReportRecord(1, 1, 0, 0, {"loss": loss}, final=True))
        queue.finish_trial(record)
    return sum(record.state == "failed" for record in queue.records[-COUNTED_TRIALS:])


def main(seed_count: str = "10", *samplers: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SWEEP_STUDY_DB"] = f"sqlite:///{directory}/study.db"
        os.environ["SWEEP_HOME"] = directory
        storage, seeds = StudyStorage(), range(int(seed_count))
        for sampler in samplers or SAMPLERS:
            for case, optimum_x in OPTIMA.items():
                counts = [count_late_failures(storage, sampler, optimum_x, seed) for seed in seeds]
                mean = statistics.mean(counts)
                print(f"{sampler}, {case}: mean {mean:.1f}, max {max(counts)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
