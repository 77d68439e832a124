"""Validation of a spec's `further` section, which continues complete trials."""

from collections.abc import Iterable

from ipd.config.nested_dict import NestedDict, flatten_dict, merge_dicts
from ipd.errors import InputError
from sweep.redaction import mask_secrets
from sweep.results.records import TrialRecord
from sweep.spec.distributions import is_distribution, is_group
from sweep.spec.model import Spec
from sweep.stages.base import Stage
from sweep.tuning.trial_lengths import find_length_settings


def check_further_section(spec: Spec) -> None:
    """Validate `spec.further` without reading the stored sweep.

    Raises:
        InputError: A key is not a trial name, or a value is a distribution or a secret.
    """
    stage_names = [*(["train"] if spec.train else []), *spec.custom]
    valid_names = {
        f"{stage}-{number}" for stage in stage_names for number in spec.get_continuations(stage)
    }
    for trial_name, changes in spec.further.items():
        if trial_name not in valid_names:
            raise InputError(
                f"further: {trial_name} is not a trial of {' or '.join(stage_names) or 'train'}"
            )
        values = flatten_dict(changes, is_group).values()
        if mask_secrets(changes) != changes or any(map(is_distribution, values)):
            raise InputError(
                f"further.{trial_name}: expected plain values, got a distribution or a secret"
            )


def _check_length_increases(trial_name: str, record: TrialRecord, changes: NestedDict) -> None:
    """Raise InputError if `changes` only reduces the trial's length settings, such as epochs."""
    lengths = find_length_settings(record)
    new_lengths = {
        name: value
        for name, value in flatten_dict(changes).items()
        if name in lengths and isinstance(value, int | float) and value != lengths[name]
    }
    if new_lengths and all(value < lengths[name] for name, value in new_lengths.items()):
        name, value = new_lengths.popitem()
        raise InputError(
            f"further: {name} is the new total, and {trial_name} has already trained for "
            f"{lengths[name]:g}; got {value:g}"
        )


def check_further_trials(spec: Spec, sweep_name: str, stages: Iterable[Stage]) -> None:
    """Validate `spec.further` against the trials of the stored sweep `sweep_name`.

    Raises:
        InputError: A trial is missing or not complete, or cannot continue with its changes.
    """
    # These import Optuna, which validating a spec does not need.
    from sweep.study.reader import StoredSweep
    from sweep.study.trial_lookup import find_trial

    if not spec.further:
        return
    stored_sweep = StoredSweep.open(sweep_name)
    for trial_name, changes in spec.further.items():
        record = find_trial(stored_sweep, trial_name).record
        if record.state != "complete":
            raise InputError(
                f"further: {trial_name} is {record.state}; only a complete trial can be continued"
            )
        if merge_dicts(record.settings, changes) == record.settings:
            raise InputError(f"further: {trial_name} needs a setting to change, such as its epochs")
        _check_length_increases(trial_name, record, changes)
        for stage in stages:
            stage.check_continuation(trial_name.rpartition("-")[0], record.settings, changes)
