"""Calls to Slurm's command-line programs. None of them needs the accounting database."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ipd.errors import InputError
from sweep.errors import SweepFailed


class SlurmCommandError(SweepFailed):
    """A Slurm program exited with an error."""


@dataclass(frozen=True)
class SlurmJob:
    """A job that is pending, running or completing."""

    id: str
    state: str
    reason: str
    script_path: Path

    def __str__(self) -> str:
        suffix = f" ({self.reason})" if self.state == "PENDING" and self.reason != "None" else ""
        return f"job {self.id} is {self.state.lower()}{suffix}"


@dataclass(frozen=True)
class NodeAllocation:
    """The GPUs and memory that a job has on one node."""

    gpu_count: int
    memory_mib: int
    """It is 0 if Slurm does not allocate memory."""


def require_slurm() -> None:
    """Raise InputError if Slurm's programs are not installed."""
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on PATH. Run this command on a Slurm login node.")


def run_slurm_command(*command: str) -> str:
    """Run a Slurm program and return its output.

    Raises:
        SlurmCommandError: The exit status is not 0.
    """
    process = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        raise SlurmCommandError(" ".join(process.stderr.split()) or f"{command[0]} failed")
    return process.stdout


def list_user_jobs() -> list[SlurmJob]:
    """Return the current user's jobs that have not ended."""
    # The explicit states override SQUEUE_STATES, and --all includes hidden partitions.
    states = "PENDING,CONFIGURING,RUNNING,SUSPENDED,COMPLETING"
    options = ("--me", "--all", "--noheader", f"--states={states}", "--format=%i|%T|%r|%o")
    rows = (line.split("|", 3) for line in run_slurm_command("squeue", *options).splitlines())
    return [SlurmJob(row[0], row[1], row[2], Path(row[3])) for row in rows if len(row) == 4]


def get_fields(entity: str, name: str) -> dict[str, str]:
    """Return the fields that `scontrol show` prints for the job or node `name`."""
    text = run_slurm_command("scontrol", "--oneliner", "show", entity, name)
    # Free text, such as a comment, comes last and may resemble a field.
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def parse_node_allocations(text: str) -> dict[str, NodeAllocation]:
    """Parse the output of `scontrol --details show job`. The keys are lists such as gpu[01-04]."""
    groups = re.findall(r"^ +Nodes=(\S+) CPU_IDs=\S+ Mem=(\d+) GRES=(\S*)", text, re.MULTILINE)
    return {
        node_list: NodeAllocation(
            gpu_count=sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)(?![^(,])", gres))),
            memory_mib=int(memory),
        )
        for node_list, memory, gres in groups
    }


def get_node_allocations(job_id: str) -> dict[str, NodeAllocation]:
    """Return what a running job has on each of its nodes, by node name."""
    groups = parse_node_allocations(
        run_slurm_command("scontrol", "--details", "show", "job", job_id)
    )
    return {
        name: allocation
        for node_list, allocation in groups.items()
        for name in run_slurm_command("scontrol", "show", "hostnames", node_list).split()
    }
