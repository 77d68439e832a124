"""The Slurm parts of `run`, `status`, `stop` and `delete`, and the commands that a job runs."""

import sys
from collections import deque
from typing import TYPE_CHECKING

import typer

from ipd.errors import InputError
from sweep.cli.output import print_json
from sweep.slurm import submission as jobs
from sweep.slurm.client import SlurmCommandError, require_slurm

if TYPE_CHECKING:
    from sweep.pipeline import Pipeline

MAX_LOG_LINES = 3
internal_app = typer.Typer(help="The processes of a Slurm job.")


def submit_pipeline(
    pipeline: Pipeline, options_text: str, *, accept_code_change: bool
) -> dict[str, str]:
    """Check what a login node can check, submit the job, and return its JSON description."""
    from sweep.storage.sqlite import prepare_shared_databases

    sbatch_options = jobs.parse_sbatch_options(options_text)
    require_slurm()
    prepare_shared_databases()
    name = pipeline.name
    check_no_job(name)
    pipeline.check_before_submission(accept_code_change=accept_code_change)
    submission = jobs.Submission(
        name=name,
        source=pipeline.source,
        spec=pipeline.spec.dump_explicit_settings(),
        identity=pipeline.identity.mask_secrets().model_dump(),
        accept_code_change=accept_code_change,
    )
    job_id = jobs.submit_job(submission, sbatch_options)
    log_path = jobs.get_job_directory(name) / jobs.LOG_NAME
    print(f"Submitted the sweep {name} as Slurm job {job_id}. Its log is {log_path}")
    print(f"Follow it with `sweep status {name}`, and end it with `sweep stop {name}`.")
    return {"name": name, "job_id": job_id, "log": str(log_path)}


def _describe_job(sweep_name: str, min_end_time: float) -> str | None:
    """Describe the sweep's unfinished Slurm job, unless it ended before `min_end_time`."""
    directory = jobs.get_job_directory(sweep_name)
    log_path = directory / jobs.LOG_NAME
    try:
        if job := jobs.find_sweep_job(sweep_name):
            return f"Slurm {job}. Its log is {log_path}"
    except SlurmCommandError as error:
        return f"the state of the Slurm job is unknown ({error}). Its log is {log_path}"
    if max(path.stat().st_mtime for path in directory.iterdir()) < min_end_time:
        return None
    if not log_path.exists():
        return (
            "the Slurm job has ended without a log. Either it was cancelled before it started, or "
            f"the compute nodes do not share {directory}."
        )
    with log_path.open(errors="replace") as log:
        last_lines = "".join(deque(log, MAX_LOG_LINES)).rstrip()
    return f"the Slurm job has ended. The last lines of {log_path}:\n{last_lines}"


def show_job_status(sweep_name: str | None, *, as_json: bool) -> bool:
    """Print the state of the Slurm job of `sweep_name`, or of every sweep if it is None.

    Returns:
        True if there is nothing else to show, because the job has not created its sweep yet.
    """
    names = [name for name in jobs.list_submitted_sweeps() if sweep_name in (None, name)]
    if not names:
        return False
    from sweep.study.storage import StudyStorage

    storage = StudyStorage()
    status_name = sweep_name or next(reversed(storage.list_sweep_names()), names[0])
    header = storage.load_header(status_name)
    for name in names:
        if description := _describe_job(name, header.start_time if header else 0):
            print(f"{name}: {description}", file=sys.stderr if as_json else sys.stdout)
    if as_json and header is None:
        print_json({"name": status_name, "state": "submitted", "stages": {}}, sys.stdout)
    return header is None


def check_no_job(sweep_name: str) -> None:
    """Raise InputError if the sweep has a pending or running Slurm job."""
    if job := jobs.find_sweep_job(sweep_name):
        raise InputError(
            f"the sweep {sweep_name} is submitted to Slurm: {job}. Watch it with "
            f"`sweep status {sweep_name}`, or end it with `sweep stop {sweep_name}`."
        )


@internal_app.command("job")
def supervise_job(name: str) -> None:
    """Start Ray across the allocation, run the driver, and requeue the job if necessary."""
    from sweep.slurm.supervisor import run_job

    raise typer.Exit(run_job(name))


@internal_app.command("node")
def join_cluster(name: str, head_address: str, memory_mib: int) -> None:
    """Run a Ray worker node until standard input closes."""
    from sweep.slurm.allocation import run_worker_node

    run_worker_node(name, head_address, memory_mib)
