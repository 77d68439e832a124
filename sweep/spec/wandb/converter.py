"""Conversion of a W&B sweep file's search settings, and the text of the resulting spec."""

import os
import re
import textwrap
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from ipd.errors import InputError
from sweep.naming import escape_unprintable
from sweep.spec.distributions import is_distribution
from sweep.spec.loader import build_spec, is_wandb_sweep, read_yaml_file, validate_model
from sweep.spec.space import SearchSpace
from sweep.spec.stage_config import MAX_TRIALS
from sweep.spec.wandb.arguments import CommandConverter
from sweep.spec.wandb.schema import WandbEarlyTermination, WandbMetric, WandbSweep

DEFAULT_TRIAL_COUNT = 30
DEFAULT_METRIC_NAME = "loss"
_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "auto"}
_NUMERIC_START = re.compile(r"[-+]?\.?\d")


class _SpecDumper(yaml.SafeDumper):
    """Writes a distribution on one line, and a command with one word per line."""

    def represent_data(self, data: Any) -> yaml.Node:
        node = super().represent_data(data)
        if isinstance(node, yaml.MappingNode) and is_distribution(data):
            node.flow_style = True
        # PyYAML regards 1e-3 as a string that needs no quotes, but a spec reads it as a number.
        if (
            isinstance(node, yaml.ScalarNode)
            and isinstance(data, str)
            and _NUMERIC_START.match(data)
        ):
            node.style = "'"
        return node


@dataclass(frozen=True)
class ImportedSpec:
    """The result of a conversion."""

    settings: dict[str, Any]
    description: str
    notes: list[str]
    """One sentence for each part of the W&B sweep that has no exact equivalent."""

    def to_yaml(self) -> str:
        """Return the spec file, with the description and the notes as comments."""
        paragraphs = [*self.description.splitlines(), *(f"- {note}." for note in self.notes)]
        lines = (
            line for text in paragraphs for line in textwrap.wrap(escape_unprintable(text), 98)
        )
        body = yaml.dump(self.settings, Dumper=_SpecDumper, allow_unicode=True, sort_keys=False)
        return "".join(f"# {line}\n" for line in lines) + body


def _list_omitted_keys(prefix: str, section: BaseModel | None) -> list[str]:
    extras = (section.model_extra or {}) if section else {}
    return [f"{prefix}{key} has no equivalent, and is omitted" for key in extras]


def _convert_metric(metric: WandbMetric | None, notes: list[str]) -> dict[str, Any]:
    if metric is None:
        notes.append(f"metric: the file has none, so the spec minimises {DEFAULT_METRIC_NAME}")
        metric = WandbMetric(name=DEFAULT_METRIC_NAME)
    notes.append(
        f"wandb.log is not read. Make the script print a JSON line with {metric.name!r} at each "
        "step, or add a `pattern` that matches its output"
    )
    notes += _list_omitted_keys("metric.", metric)
    return {metric.goal: metric.name} | ({} if metric.target is None else {"target": metric.target})


def _convert_pruner(rule: WandbEarlyTermination | None, notes: list[str]) -> dict[str, Any]:
    """Convert W&B's `hyperband`, which is one bracket of successive halving."""
    if rule is None:
        return {"pruner": "none"}
    if rule.type != "hyperband":
        notes.append(f"early_terminate: the type {rule.type} has no equivalent; no trial is pruned")
        return {"pruner": "none"}
    notes += _list_omitted_keys("early_terminate.", rule)
    reduction = max(2, round(rule.eta))
    if reduction != rule.eta:
        notes.append(f"early_terminate.eta: {rule.eta:g} is rounded to {reduction}")
    grace = rule.min_iter or max(1, int((rule.max_iter or 1) / rule.eta**rule.s))
    return {"pruner": "halving", "grace": grace, "reduction": reduction}


def _convert_search(sweep: WandbSweep, space: SearchSpace, notes: list[str]) -> dict[str, Any]:
    if sweep.method not in _SAMPLERS:
        notes.append(f"method: {sweep.method} has no equivalent, so the default sampler is used")
    sampler = _SAMPLERS.get(sweep.method, "auto")
    trial_count = sweep.run_cap or (MAX_TRIALS + 1 if sampler == "grid" else DEFAULT_TRIAL_COUNT)
    if sampler == "grid":
        trial_count = space.count_combinations(trial_count)
    elif sweep.run_cap is None:
        notes.append(f"run_cap: W&B would run until stopped, and the spec has {trial_count} trials")
    if trial_count > MAX_TRIALS:
        notes.append(f"the sweep is limited to {MAX_TRIALS:,} trials")
    return {"sampler": sampler, "trials": min(trial_count, MAX_TRIALS)}


def _create_stage_name(sweep: WandbSweep) -> str:
    name = sweep.name or Path(sweep.program or "").stem
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"\W+", "-", ascii_name).strip("-_")[:60] or "imported"


def import_wandb_sweep(path: Path, spec_directory: Path) -> ImportedSpec:
    """Convert the W&B sweep file at `path` to a spec that will be saved in `spec_directory`.

    The command runs in the directory of `path`.

    Raises:
        InputError: The file is not a valid W&B sweep.
    """
    source = str(path)
    if not path.is_file():
        raise InputError(f"{source} is not a file")
    document = read_yaml_file(path, source)
    if not is_wandb_sweep(document):
        raise InputError(f"{source} is not a W&B sweep file, which has `parameters` and `method`")
    sweep = validate_model(WandbSweep, document, source)
    notes = ["wandb.config is not set. The script must read its settings from its arguments"]
    objective = _convert_metric(sweep.metric, notes)
    try:
        converter = CommandConverter(sweep, notes)
        search = _convert_search(sweep, SearchSpace(converter.settings), notes)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    stage: dict[str, Any] = {"command": converter.command}
    if (directory := os.path.relpath(path.parent.resolve(), spec_directory.resolve())) != ".":
        stage["folder"] = directory
    stage |= objective | search | _convert_pruner(sweep.early_terminate, notes)
    notes += _list_omitted_keys("", sweep)
    stage_name = _create_stage_name(sweep)
    settings = {"custom": {stage_name: stage | {"settings": converter.settings}}}
    try:
        build_spec(settings, source).custom[stage_name].check(stage_name)
    except InputError as error:
        raise InputError(f"{source} converts to an invalid spec: {error}") from None
    return ImportedSpec(settings, sweep.description or "", notes)
