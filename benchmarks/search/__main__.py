"""Compare `auto` with other searches on held-out tasks, and print the tables in Markdown."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.search import real_training, runs, summary, tasks
from benchmarks.search.simulation import Conditions


class Row(NamedTuple):
    task_type: type
    seed_count: int
    """The number of seeds per task."""
    conditions: Conditions = Conditions()
    budgets: tuple[int, ...] = (3, 5, 10, 20)
    """In complete trainings. Compute fractions are given for the last two."""
    cqr_seed_count: int = 0
    """The number of seeds per task for ASHA-CQR, which takes a minute for one search."""
    includes_tuning_tasks: bool = False

    def create_tasks(self):
        row_tasks = self.task_type.create_tasks()
        if self.includes_tuning_tasks:
            row_tasks += self.task_type.create_tasks(held_out=False)
        return row_tasks


ROWS = {
    "recorded": Row(tasks.RecordedTask, 20, cqr_seed_count=3),
    "recorded_all": Row(tasks.RecordedTask, 20, includes_tuning_tasks=True),
    "lcbench": Row(tasks.LcBench, 4, cqr_seed_count=1),
    "lcbench_4": Row(tasks.LcBench, 4, conditions=Conditions(slots=4)),
    "lcbench_32": Row(tasks.LcBench, 2, conditions=Conditions(slots=32), budgets=(10, 20, 40, 80)),
    "lcbench_unpaused": Row(tasks.LcBench, 4, conditions=Conditions(checkpoints=False)),
    "slow_starters": Row(tasks.SlowStarters, 20),
    "steady_ranks": Row(tasks.SteadyRanks, 4),
    "digits": Row(tasks.Digits, 4, budgets=(10, 20)),
}
REAL_TRAINING_ROW, REAL_TRAINING_SEED_COUNT = "real_training", 20


def measure_row(row, row_tasks, pool, options):
    """Return each search's regrets, indexed by task, seed and budget."""
    seed_counts = dict.fromkeys(runs.SEARCHES, options.seeds or row.seed_count)
    seed_counts[runs.SLOW_RIVAL] = options.cqr_seeds or row.cqr_seed_count
    arguments = (row.conditions, row.budgets, options.cache)
    futures = {
        search: [
            pool.submit(runs.compute_regrets, search, task, seed_index, *arguments)
            for task in row_tasks
            for seed_index in range(seed_count)
        ]
        for search, seed_count in seed_counts.items()
        if seed_count
    }
    shape = (len(row_tasks), -1, len(row.budgets))
    return {
        search: np.reshape([future.result() for future in search_futures], shape)
        for search, search_futures in futures.items()
    }


def print_tables(title, budgets, regrets, families):
    means = {
        search: summary.compute_mean_regrets(search_regrets, families)
        for search, search_regrets in regrets.items()
    }
    print(f"\n{title}: mean regret after {', '.join(map(str, budgets))} trainings\n")
    for search, search_means in means.items():
        estimates = " | ".join(summary.format_estimate(column, 3) for column in search_means.T)
        print(f"| {search} | {estimates} |")
    candidate = means.pop(runs.CANDIDATE)
    for budget in budgets[-2:]:
        fractions = [
            summary.compute_budget_fraction(budgets, resample, rivals, budget)
            for resample, *rivals in zip(candidate, *means.values(), strict=True)
        ]
        print(f"Compute to match the best rival at {budget}: {summary.format_estimate(fractions)}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", choices=(row_names := [*ROWS, REAL_TRAINING_ROW]), help="by default, all"
    )
    parser.add_argument(
        "--cache", type=Path, help="a directory of finished searches; empty it if code changes"
    )
    parser.add_argument("--seeds", type=int, help="seeds per task, instead of each row's default")
    parser.add_argument("--cqr-seeds", type=int, help="the same for ASHA-CQR, which is very slow")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, spawn, runs.use_one_core) as pool:
        for name in options.rows or row_names:
            if name == REAL_TRAINING_ROW:
                real_training.print_table(options.seeds or REAL_TRAINING_SEED_COUNT)
                continue
            row = ROWS[name]
            try:
                row_tasks = row.create_tasks()
            except FileNotFoundError as error:
                print(f"\n{name}: not measured, since {error.filename} does not exist")
                continue
            regrets = measure_row(row, row_tasks, pool, options)
            families = np.array([task.family for task in row_tasks])
            print_tables(name, row.budgets, regrets, families.tolist())
            for family in np.unique(families) if len(set(families)) > 1 else ():
                is_member = families == family
                subset = {search: values[is_member] for search, values in regrets.items()}
                print_tables(family, row.budgets, subset, families[is_member].tolist())


if __name__ == "__main__":
    main()
