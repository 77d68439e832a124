"""The arguments and options that several commands share, and the lookups that resolve them."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sweep.reporting.json_output import RunIdLookup
    from sweep.study.reader import StoredSweep
    from sweep.study.trial_lookup import TrialHandle

JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and nothing else, on stdout.")
]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="URL",
        help="The object store: a directory or an s3:// URL. Default: the configured store.",
    ),
]
SweepArgument = Annotated[
    str | None,
    typer.Argument(metavar="[NAME]", help="The sweep's name. Default: the most recent sweep."),
]
TrialArgument = Annotated[
    str,
    typer.Argument(
        metavar="TRIAL",
        help="A trial name such as train-3, a trial number, `best`, or an MLflow run id. "
        "Prefix it with SWEEP/ to select a sweep other than the most recent.",
    ),
]
SweepOption = Annotated[
    str | None,
    typer.Option(
        "--sweep", metavar="NAME", help="The sweep of the trial. Default: the most recent sweep."
    ),
]


def open_sweep(name: str | None) -> StoredSweep:
    """Open the sweep `name`, or the most recent sweep if it is None."""
    from sweep.study.reader import StoredSweep

    return StoredSweep.open(name)


def open_trial(reference: str, sweep_name: str | None) -> TrialHandle:
    """Resolve a `TrialArgument` and a `SweepOption`.

    Raises:
        InputError: If there is no such sweep or trial, or `reference` is ambiguous.
    """
    from sweep.study.trial_lookup import TrialHandle, find_trial

    if not re.fullmatch(r"[0-9a-f]{32}", reference):
        prefix, _, trial_name = reference.rpartition("/")
        return find_trial(open_sweep(prefix or sweep_name), trial_name)
    from sweep.tracking.client import connect_to_mlflow
    from sweep.tracking.experiment import find_trial_by_run_id

    name, search, number = find_trial_by_run_id(connect_to_mlflow(), reference)
    sweep = open_sweep(name)
    result = sweep.searches[search]
    return TrialHandle(sweep, result, result.records[number])


def create_run_id_lookup(sweep: StoredSweep) -> RunIdLookup:
    """Connect to MLflow, and return a function that finds the run ids of the sweep's trials."""
    from sweep.tracking.client import connect_to_mlflow
    from sweep.tracking.experiment import MlflowExperiment

    experiment = MlflowExperiment.find(connect_to_mlflow(), sweep.name, sweep.header.prefix)
    return experiment.find_run_id if experiment else lambda trial_prefix: None
