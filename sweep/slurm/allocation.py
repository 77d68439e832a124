"""A Ray cluster across the nodes of a Slurm allocation.

The batch script's node is the head, and `srun` starts the others. Each node exits when its
standard input closes, so none outlives the job's supervisor.

`ray symmetric-run` is not used: it refuses a host that already runs Ray, and it ends with
`ray stop`, which would kill the user's other jobs there.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sweep import environment
from sweep.errors import SweepFailed
from sweep.execution.ray_backend.local_cluster import (
    NodeOptions,
    NodeProcess,
    enable_token_authentication,
)
from sweep.hashing import compute_digest
from sweep.slurm.client import NodeAllocation, get_fields, get_node_allocations
from sweep.slurm.submission import SWEEP_COMMAND
from sweep.storage.locks import FileLock
from sweep.storage.sqlite import create_lock_error, list_sqlite_paths

READY_LINE = "The Ray node has joined.\n"
NODE_EXIT_TIMEOUT_S = 5
_TASK_VARIABLE_PREFIXES = ("SLURM_", "SRUN_", "PMI_", "PMIX_")
_RETAINED_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID", "SLURM_TMPDIR")


def _remove_task_variables() -> None:
    """Remove the variables that describe this job's tasks from the environment.

    `srun` would apply them to its step. A library such as Lightning would make every trial one rank
    of a job that spans the allocation.
    """
    for name in list(os.environ):
        if name.startswith(_TASK_VARIABLE_PREFIXES) and name not in _RETAINED_VARIABLES:
            del os.environ[name]


def _find_local_address(peer_host: str) -> str:
    """Return the IP address from which this host reaches `peer_host`, without sending a packet.

    This host's own name may resolve to a loopback address, or to another network.
    """
    family, *_, peer_address = socket.getaddrinfo(peer_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer_address)
        return probe.getsockname()[0]


def _start_node(head_address: str | None, peer_host: str | None, memory_mib: int) -> NodeProcess:
    """Start a Ray node that uses only what Slurm has allocated on this host.

    Args:
        head_address: The head to join, or None on the head itself.
        peer_host: Another host of the allocation, or None if there is only this one.
        memory_mib: The job's memory on this host, or 0 if it is unlimited.
    """
    options = NodeOptions(
        gcs_address=head_address,
        node_ip_address=_find_local_address(peer_host) if peer_host else None,
        num_cpus=int(os.environ["SLURM_CPUS_ON_NODE"]),
        num_gpus=int(os.environ.get("SLURM_GPUS_ON_NODE", 0)),
        memory=memory_mib * 2**20 or None,
    )
    _remove_task_variables()
    return NodeProcess(options)


def _create_probe_lock(sweep_name: str, database_path: Path) -> FileLock:
    """Return a lock beside a SQLite file, which the head holds while the other nodes start."""
    key = compute_digest(["slurm", sweep_name, database_path.name])[:15]
    return FileLock(database_path.parent / "locks" / key)


@contextlib.contextmanager
def _start_workers(
    sweep_name: str, node_names: list[str], allocation: NodeAllocation, head_address: str
) -> Iterator[None]:
    """Start a Ray node on each of `node_names`, all of which have `allocation`."""
    count = len(node_names)
    # A step that does not name its GPUs may get only one task's share of them, or none.
    gres = f"gpu:{allocation.gpu_count}" if allocation.gpu_count else "none"
    command = [
        *("srun", f"--nodelist={','.join(node_names)}", f"--nodes={count}", f"--ntasks={count}"),
        *("--whole", f"--gres={gres}", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=1"),
        *(*SWEEP_COMMAND, "slurm", "node", sweep_name, head_address, str(allocation.memory_mib)),
    ]
    step = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert step.stdin and step.stdout
    try:
        for _ in node_names:
            if READY_LINE not in iter(step.stdout.readline, ""):  # A prolog may print other lines.
                raise SweepFailed(
                    f"Ray did not start on {', '.join(node_names)}; see the errors above"
                )
        yield
    finally:
        step.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Slurm ends the step with the job.
            step.wait(NODE_EXIT_TIMEOUT_S)


@contextlib.contextmanager
def start_cluster(sweep_name: str, job_id: str) -> Iterator[None]:
    """Start Ray on every node, and put its address and a new token in the environment.

    Raises:
        SweepFailed: A node did not start.
    """
    allocations = get_node_allocations(job_id)
    head_allocation = allocations.pop(os.environ["SLURMD_NODENAME"])
    worker_groups = defaultdict(list)
    for node_name, allocation in allocations.items():
        worker_groups[allocation].append(node_name)
    peer_host = get_fields("node", min(allocations))["NodeAddr"] if allocations else None
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(environment.SINGLE_HOST_ENV_VARS)  # Each node is given its address.
    enable_token_authentication()
    with contextlib.ExitStack() as stack:
        head = _start_node(None, peer_host, head_allocation.memory_mib)
        stack.callback(head.stop)
        os.environ["RAY_ADDRESS"] = head_address = head.wait_for_address()
        for path in list_sqlite_paths():
            stack.enter_context(_create_probe_lock(sweep_name, path).hold())
        for allocation, node_names in worker_groups.items():
            stack.enter_context(_start_workers(sweep_name, node_names, allocation, head_address))
        yield


def run_worker_node(sweep_name: str, head_address: str, memory_mib: int) -> None:
    """Join the cluster, and return when standard input closes.

    Raises:
        InputError: This node does not see the head's file locks.
    """
    for path in list_sqlite_paths():
        if _create_probe_lock(sweep_name, path).is_free():
            node_name = os.environ["SLURMD_NODENAME"]
            raise create_lock_error(path, f"{node_name} does not see another node's lock beside it")
    head_host = head_address.rpartition(":")[0].strip("[]")
    node = _start_node(head_address, head_host, memory_mib)
    try:
        node.wait_for_address()
        print(READY_LINE, end="", flush=True)
        sys.stdin.read()
    finally:
        node.stop()
