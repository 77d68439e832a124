"""The model card of a registered version, with links to its training run, data and HTML report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import yaml

from sweep.results.records import SearchResult, TrialRecord
from sweep.storage.datasets import StoredDataset
from sweep.study.header import SweepHeader
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.experiment import REPORT_FILE, MlflowExperiment


@dataclass(frozen=True)
class DataDescription:
    """The data of one model. A sweep may register several models, each with different data."""

    file_name: str
    """The name of the description's artifact in the HTML report's run."""
    keys: tuple[str, ...]
    """The model's entries in the spec and in the data digests of the sweep's identity."""
    notes: list[str]
    """Sentences that describe the data."""


class NamedSweep(Protocol):
    """A running or stored sweep."""

    @property
    def name(self) -> str: ...

    @property
    def header(self) -> SweepHeader: ...


@dataclass(frozen=True)
class SourceTrial:
    """A trial that produced a model version or trained its weights."""

    sweep: NamedSweep
    name: str
    prefix: str
    settings: dict[str, Any]
    """The settings that the spec and the sampler specified."""
    resolved_settings: dict[str, Any]
    """All settings by dotted path, including the defaults."""

    @classmethod
    def from_record(cls, sweep: NamedSweep, result: SearchResult, record: TrialRecord) -> Self:
        name, prefix = result.format_trial_name(record), result.get_trial_prefix(record)
        return cls(sweep, name, prefix, record.settings, result.resolve_settings(record))


def _format_yaml_block(document: dict[str, Any]) -> str:
    return f"```yaml\n{yaml.safe_dump(document, sort_keys=False, default_flow_style=None)}```"


def _serialize_data_description(header: SweepHeader, data: DataDescription) -> bytes:
    """Return a YAML file that lists the sweep's datasets and locates their stored copies."""
    document = {
        "about": data.notes,
        "given": {key: header.spec[key] for key in data.keys if header.spec.get(key)},
        "digests": {key: value for key, value in header.identity.data.items() if key in data.keys},
        "store": header.store,
        "copies": f"under {StoredDataset('').prefix} in that store",
    }
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode()


def _create_links(
    trial: SourceTrial, training_trial: SourceTrial, data: DataDescription | None
) -> str:
    """Return the card's Markdown links, which are relative so that any MLflow host works.

    Also upload the data description to the HTML report's run, and link the run of `trial` to the
    run of `training_trial`.
    """
    client, header = connect_to_mlflow(), trial.sweep.header
    experiment, training_experiment = (
        MlflowExperiment.find(client, source.sweep.name, source.sweep.header.prefix)
        for source in (trial, training_trial)
    )
    urls, training_url = {}, None
    if training_experiment and (run_id := training_experiment.find_run_id(training_trial.prefix)):
        urls["Training run"] = training_url = training_experiment.get_run_url(run_id)
    if experiment:
        needs_link = training_url and training_trial.prefix != trial.prefix
        if needs_link and (run_id := experiment.find_run_id(trial.prefix)):
            experiment.set_default_description(
                run_id, f"The weights were trained in [this run]({training_url})."
            )
        report_run_id = experiment.get_or_create_report_run(header.prefix, header.release)
        if data:
            data_file = _serialize_data_description(header, data)
            experiment.log_files(report_run_id, {data.file_name: data_file})
            urls["Datasets"] = experiment.get_run_url(report_run_id, data.file_name)
        urls["HTML report"] = experiment.get_run_url(report_run_id, REPORT_FILE)
    return " · ".join(f"[{label}]({url})" for label, url in urls.items())


def create_model_card(
    trial: SourceTrial,
    training_trial: SourceTrial,
    data: DataDescription | None,
    sections: dict[str, str],
    spec_keys: Iterable[str],
) -> str:
    """Return a model card in Markdown, and upload the data description that it links to.

    Args:
        trial: The trial whose model is registered.
        training_trial: The trial that trained the weights, which may be `trial`.
        data: The model's datasets, if the sweep stores them.
        sections: The stage's Markdown sections, by title.
        spec_keys: The top-level spec keys to include.
    """
    header = trial.sweep.header
    origin = f"Trial `{trial.name}` of sweep `{trial.sweep.name}`, code version `{header.release}`."
    if training_trial.prefix != trial.prefix:
        origin += f" The weights are from `{training_trial.name}` of `{training_trial.sweep.name}`."
    spec = {key: header.spec[key] for key in spec_keys if key in header.spec}
    sections = sections | {
        "Training settings": _format_yaml_block(training_trial.settings),
        "Spec": _format_yaml_block(spec),
    }
    blocks = (f"### {title}\n{text}" for title, text in sections.items())
    return "\n\n".join([_create_links(trial, training_trial, data), origin, *blocks])
