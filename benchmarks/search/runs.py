"""Single searches of a task, with a result cache so that a long benchmark can be resumed."""

import json
import zlib

from benchmarks.search import rivals
from benchmarks.search.auto import run_auto
from benchmarks.search.simulation import Simulation

CANDIDATE = "auto"
SLOW_RIVAL = "ASHA-CQR"
SEARCHES = {
    CANDIDATE: run_auto,
    "Optuna GP": rivals.run_optuna_gp,
    "TPE with halving": rivals.run_tpe_halving,
    "Random with halving": rivals.run_random_halving,
    "Random, finish 3": rivals.run_random_top_three,
    "ASHA": rivals.run_asha,
    SLOW_RIVAL: rivals.run_asha_cqr,
}
BUDGET_AWARE_SEARCHES = {CANDIDATE, "Random with halving", "Random, finish 3"}
"""These are run once for each budget. The rest are read at each budget of their longest run."""


def use_one_core():
    import torch
    from threadpoolctl import threadpool_limits

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Weights that decay to nearly 0 would slow a training tenfold.
    threadpool_limits(1)


def compute_regrets(search, task, seed_index, conditions, budgets, cache_directory=None):
    """Return the regret of `search` at each of `budgets`, in trainings. Seeds differ by task."""
    if search != CANDIDATE:  # The rivals are always given checkpoints.
        conditions = conditions._replace(checkpoints=True)
    name = "_".join(map(str, (task.name, seed_index, *conditions, *budgets)))
    cache_path = cache_directory and cache_directory / search / f"{name}.json"
    if cache_path and cache_path.exists():
        return json.loads(cache_path.read_text())
    seed, regrets, simulation = zlib.crc32(f"{task.name} {seed_index}".encode()) // 2, {}, None
    for trainings in sorted(budgets, reverse=True):
        if simulation is None or search in BUDGET_AWARE_SEARCHES:
            simulation = Simulation(task, conditions, trainings)
            SEARCHES[search](simulation, seed)
        regrets[trainings] = simulation.get_regret(trainings)
    result = [regrets[trainings] for trainings in budgets]
    if cache_path:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = cache_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(result))
        temporary_path.replace(cache_path)
    return result
