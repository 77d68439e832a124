"""Allocation of a cluster's CPUs, GPUs and memory to trials."""

import math
from dataclasses import dataclass

from ipd.errors import InputError
from sweep.spec.stage_config import StageConfig

NodeResources = dict[str, float]
"""The resources of a node, under Ray's keys `CPU`, `GPU` and `memory`."""
MAX_AUTO_CPUS = 16
"""The limit of `cpus: auto` for a trial without a GPU."""
MAX_AUTO_CPUS_PER_GPU = 4
MAX_SCORING_WORKERS = 32


@dataclass(frozen=True)
class Resources:
    """The CPU cores and GPUs of one trial, task or node."""

    cpus: int
    gpus: float

    @classmethod
    def from_node(cls, node: NodeResources) -> Resources:
        return cls(int(node.get("CPU", 0)), node.get("GPU", 0))

    def __str__(self) -> str:
        return f"{self.cpus} CPU and {self.gpus:g} GPU" if self.gpus else f"{self.cpus} CPU"

    def count_slots(self, *nodes: NodeResources) -> int:
        """Return the number of trials with these resources that `nodes` can run concurrently."""
        return sum(map(self._count_node_slots, nodes))

    def _count_node_slots(self, node: NodeResources) -> int:
        cpu_slots = int(node.get("CPU", 0) // self.cpus)
        if self.gpus > 1:
            return min(cpu_slots, int(node.get("GPU", 0) // self.gpus))
        if self.gpus:
            slots_per_gpu = math.floor(1 / self.gpus + 1e-9)
            return min(cpu_slots, int(node.get("GPU", 0)) * slots_per_gpu)
        return cpu_slots


def _get_max_concurrency(config: StageConfig) -> int:
    return min(config.trial_budget, config.concurrency or config.trial_budget)


def count_workers(resources: Resources, config: StageConfig, nodes: list[NodeResources]) -> int:
    """Return the number of scoring workers: as many as the concurrent trials of `config`."""
    slot_count = resources.count_slots(*nodes)
    return max(1, min(slot_count, _get_max_concurrency(config), MAX_SCORING_WORKERS))


def _compute_auto_cpus(config: StageConfig, gpus: float, nodes: list[NodeResources]) -> int:
    if gpus:
        cores_per_gpu = min(node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU"))
        return min(MAX_AUTO_CPUS_PER_GPU * math.ceil(gpus), max(1, int(cores_per_gpu * gpus)))
    min_node_cores = min((node["CPU"] for node in nodes if node.get("CPU")), default=1)
    trials_per_node = math.ceil(_get_max_concurrency(config) / len(nodes))
    return min(MAX_AUTO_CPUS, max(1, int(min_node_cores // trials_per_node)))


def resolve_resources(
    stage: str, config: StageConfig, nodes: list[NodeResources], *, can_use_gpu: bool
) -> Resources:
    """Return the resources of one trial, resolving `cpus: auto` and `gpus: auto`.

    Args:
        stage: The name of the stage, for error messages.
        config: The stage's configuration.
        nodes: The nodes that the cluster has or can add.
        can_use_gpu: Whether `gpus: auto` should reserve a GPU if the cluster has one.

    Raises:
        InputError: No node can provide the resources.
    """
    has_gpu = any(node.get("GPU") for node in nodes)
    gpus = float(can_use_gpu and has_gpu) if config.gpus == "auto" else config.gpus
    if gpus and not has_gpu:
        raise InputError(
            f"{stage}.gpus is {gpus:g}, but the cluster has no GPU and cannot add one. "
            "Use 0 or auto."
        )
    cpus = _compute_auto_cpus(config, gpus, nodes) if config.cpus == "auto" else config.cpus
    resources = Resources(cpus, gpus)
    if not resources.count_slots(*nodes):
        raise InputError(
            f"{stage} needs {resources} for each trial, and no node has that many. "
            f"Lower {stage}.cpus{f' or {stage}.gpus' if gpus > 1 else ''}."
        )
    return resources


def estimate_trial_memory(
    resources: Resources, config: StageConfig, nodes: list[NodeResources]
) -> float:
    """Return the bytes of main memory available to one trial on the most constrained node.

    Return 0 for a trial with a GPU, which checks the GPU's memory itself.
    """
    if resources.gpus:
        return 0
    bytes_per_trial = [
        node["memory"] / min(slot_count, _get_max_concurrency(config))
        for node in nodes
        if (slot_count := resources.count_slots(node))
    ]
    return min(bytes_per_trial, default=0)
