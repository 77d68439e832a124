"""Migrations of the headers, trials and stage summaries that earlier releases stored.

Migrations run in memory on every read, and the sweep's next run stores the migrated header. They
spell out stored keys and stage names as literals, because those describe old data and must not
follow changes to the code. `sweep.tracking.stored_secrets` migrates MLflow runs and trial logs.
"""

import copy
import functools
import json
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from ipd.errors import InputError
from sweep.redaction import mask_secrets, redact_text, register_secrets_from_settings
from sweep.results.stage_summary import StageSummary
from sweep.spec.identity import SweepIdentity
from sweep.spec.stage_config import BUDGET_KEYS
from sweep.study.header import FORMAT_VERSION, SweepHeader
from sweep.study.trial_codec import SETTINGS_KEY, MaskFunction


def parse_header(fields: dict[str, Any], sweep_name: str) -> SweepHeader:
    """Parse a stored header of any supported format, and mask its secrets.

    Raises:
        InputError: The header has a newer format than this release supports.
    """
    if fields["version"] > FORMAT_VERSION:
        raise InputError(
            f"the sweep {sweep_name} has format version {fields['version']}, which needs a later "
            f"release of ipd-sweep; this release reads versions up to {FORMAT_VERSION}"
        )
    # An earlier release may have stored secrets unmasked.
    register_secrets_from_settings(fields["spec"])
    if fields["version"] == 1:
        fields = _migrate_version_1(fields)
    if fields["version"] == 2:
        fields = fields | {"version": 3, "before_auto": True}
    if "source_sweeps" not in fields:
        fields = fields | _derive_stage_fields(fields["spec"])
    header = SweepHeader.model_validate(fields)
    header.identity, header.spec = header.identity.mask_secrets(), mask_secrets(header.spec)
    return header


def _migrate_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert a header from format 1 to format 2.

    Format 1 has stage metadata at the top level of the header, and custom stages at the top level
    of the identity.
    """
    settings, spec = dict(fields["identity"]), fields["spec"]
    data_digests = settings.pop("data")
    custom_stages = {name: settings.pop(name, None) for name in spec.get("custom", {})}
    if "data" in custom_stages:  # The data digests overwrote a custom stage named `data`.
        stage_config = spec["custom"]["data"]
        budget_keys = BUDGET_KEYS - {"target", "plateau"}
        stage_settings = {k: v for k, v in stage_config.items() if k not in budget_keys}
        custom_stages["data"] = stage_settings | {"function": Path(stage_config["function"]).name}
    if custom_stages:
        settings["custom"] = custom_stages
    metadata: dict[str, Any] = {
        **{key: fields[key] for key in ("decomposition", "illuminant") if key in fields},
        "start_scores": {"scores": fields.get("start_scores", {})},
    }
    return fields | {
        "version": 2,
        "identity": {"settings": settings, "data": data_digests, "code": None},
        "release": fields["code"],
        "notes": metadata,
    }


def _derive_stage_fields(spec: dict[str, Any]) -> dict[str, Any]:
    """Derive the header fields that stages have supplied since release 0.2.0."""
    source_sweeps = [spec.get("learn_from"), (spec.get("refine") or {}).get("finalists_from")]
    return {
        "source_sweeps": list(filter(None, source_sweeps)),
        "stage_groups": {"train": "the decomposer", "refine": "the decomposer", "seeds": None},
    }


def to_legacy_identity(
    identity: SweepIdentity, legacy_code: dict[str, str], header: SweepHeader
) -> SweepIdentity | None:
    """Return `identity` with the bytecode digests that an earlier release stored in `header`.

    Args:
        identity: The identity of the sweep to run, with current code digests.
        legacy_code: The digests that an earlier release would compute for the same code.
        header: The header of a stored sweep.

    Returns:
        None unless the stored sweep has legacy digests of the same code.
    """
    stored_identity = header.identity
    if stored_identity.code != legacy_code and stored_identity.current_code != identity.code:
        return None
    return identity.model_copy(update={"code": stored_identity.code, "current_code": identity.code})


def migrate_trial(trial: FrozenTrial) -> FrozenTrial:
    """Add the `diverged` attribute to a failed trial of format 1, which has only the error text."""
    error = trial.user_attrs.get("error")
    if not error or "diverged" in trial.user_attrs:
        return trial
    has_diverged = error.startswith("FloatingPointError") or "was NaN or infinite" in error
    migrated_trial = copy.copy(trial)
    migrated_trial.user_attrs = trial.user_attrs | {"diverged": has_diverged}
    return migrated_trial


@functools.lru_cache(maxsize=256, typed=True)
def _mask_choices(name: str, mask: MaskFunction, *choices: Any) -> BaseDistribution:
    return CategoricalDistribution([mask({name: choice})[name] for choice in choices])


def mask_trial(trial: FrozenTrial, mask: MaskFunction) -> FrozenTrial:
    """Return a copy of `trial` without the secrets that an earlier release stored in it."""
    result = copy.copy(trial)
    result.params, result.distributions = mask(trial.params), dict(trial.distributions)
    for name, distribution in trial.distributions.items():
        if isinstance(distribution, CategoricalDistribution):
            result.distributions[name] = _mask_choices(name, mask, *distribution.choices)
    result.system_attrs, result.user_attrs = dict(trial.system_attrs), dict(trial.user_attrs)
    for attrs, key in ((result.system_attrs, SETTINGS_KEY), (result.user_attrs, "changes")):
        if key in attrs:
            attrs[key] = mask(attrs[key])
    if error := trial.user_attrs.get("error"):
        result.user_attrs["error"] = redact_text(error)
    return result


def parse_stage_summary(payload: bytes) -> StageSummary:
    """Parse a stored stage summary of any release."""
    fields = json.loads(payload)
    best_trial = fields.get("winner") or {}
    improvement = best_trial.get("gain")
    if improvement and "reference_is_baseline" not in improvement:
        # Before release 0.2.0, only the reference's name recorded what kind of reference it was.
        improvement["reference_is_baseline"] = improvement["start"].startswith("the baseline (")
        if improvement["start"].startswith("the first result ("):
            best_trial["gain"] = None  # An arbitrary first trial is not a valid reference.
    return StageSummary.from_json(fields)
