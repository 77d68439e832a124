"""A sweep's identity: the settings, data and user code that decide whether it can be resumed."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from ipd.config.nested_dict import flatten_dict
from ipd.errors import InputError
from sweep.hashing import compute_digest
from sweep.redaction import mask_secrets
from sweep.spec.distributions import is_group, is_superset

_LEGACY_DEFAULTS = [("sampler", "tpe"), ("pruner", "halving")]


def _find_changed_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Compare the values as JSON, in which 1 differs from true and NaN equals NaN."""

    def is_unchanged(key: str) -> bool:
        if key not in old or key not in new:
            return False
        return json.dumps(old[key], sort_keys=True) == json.dumps(new[key], sort_keys=True)

    return [key for key in old | new if not is_unchanged(key)]


def _is_under_new_label(path: str, old: dict[str, Any]) -> bool:
    """Return whether `path` is under a label that was added to one of the cases in `old`."""
    for match in re.finditer(r"(\.cases\.[^.]+\.)[^.]+(\.\d[^.]*)*", path):  # a label may be 0.5
        case_prefix, label_path = path[: match.end(1)], path[: match.end()]
        has_label = any(f"{old_path}.".startswith(f"{label_path}.") for old_path in old)
        if not has_label and any(old_path.startswith(case_prefix) for old_path in old):
            return True
    return False


def _is_widened(path: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    if path in old:
        return is_superset(new.get(path), old[path])
    return _is_under_new_label(path, old)


class SweepIdentity(BaseModel):
    """The inputs that determine a sweep's results. The field names are stored keys."""

    model_config = ConfigDict(frozen=True)

    settings: dict[str, Any]
    """The spec without its defaults, budgets and file paths."""
    data: dict[str, str]
    """The content digest of each dataset."""
    code: dict[str, str] | None
    """The digest of each user source file. None for a sweep of format 1, which stored none."""
    current_code: dict[str, str] | None = None
    """If `code` has the bytecode digests that an earlier release named the sweep by, the current
    digests of the same code. They identify it after a Python upgrade."""

    def compute_default_name(self, source: str) -> str:
        """Compute the sweep's name from a hash and `source`, the preset name or spec file."""
        stem = re.sub(r"[^A-Za-z0-9]", "-", Path(source).stem).strip("-")[:40]
        content = {**self.settings, "data": self.data}
        if self.code:
            content["code"] = self.code
        return f"{stem or 'sweep'}-{compute_digest(content)[:8]}"

    def omit_legacy_defaults(self) -> SweepIdentity:
        """Return the identity as it was stored when TPE and halving were the defaults."""

        def omit_defaults(section: dict[str, Any]) -> dict[str, Any]:
            return dict(item for item in section.items() if item not in _LEGACY_DEFAULTS)

        settings = {
            key: omit_defaults(value) if isinstance(value, dict) else value
            for key, value in self.settings.items()
        }
        if "custom" in settings:
            settings["custom"] = {
                name: omit_defaults(section) for name, section in settings["custom"].items()
            }
        return self.model_copy(update={"settings": settings})

    def mask_secrets(self) -> SweepIdentity:
        return self.model_copy(update={"settings": mask_secrets(self.settings)})

    def _flatten_settings_and_data(self) -> dict[str, Any]:
        data = {f"data.{name}": digest for name, digest in self.data.items()}
        return flatten_dict(mask_secrets(self.settings), is_group) | data

    def to_flat_dict(self) -> dict[str, Any]:
        """Return each setting, and a short digest of each dataset and source file, by path."""
        digests = flatten_dict({"data": self.data, "code": self.code or {}})
        short_digests = {path: digest[:8] for path, digest in digests.items() if digest}
        return flatten_dict(self.settings, is_group) | short_digests

    def find_differences(self, stored: SweepIdentity) -> dict[str, tuple[Any, Any]]:
        """Return the stored and the current value of each setting or dataset that differs."""
        old, new = stored._flatten_settings_and_data(), self._flatten_settings_and_data()
        return {
            path: (old.get(path, "the default"), new.get(path, "the default"))
            for path in _find_changed_keys(old, new)
        }

    def is_widening_of(self, stored: SweepIdentity) -> bool:
        """Return whether this differs from `stored`, but only by wider ranges or more choices."""
        old, new = stored._flatten_settings_and_data(), self._flatten_settings_and_data()
        changed_paths = _find_changed_keys(old, new)
        return bool(changed_paths) and all(_is_widened(path, old, new) for path in changed_paths)

    def find_changed_code(self, stored: SweepIdentity) -> list[str]:
        """Return the names of the source files that differ from those of `stored`."""
        if stored.code is None:
            return []
        files = _find_changed_keys(stored.code, self.code or {})
        if self.is_widening_of(stored):  # a new choice may refer to a new file
            return [file for file in files if file in stored.code]
        return files

    def check_can_resume(self, stored: SweepIdentity, name: str, *, accept_code: bool) -> None:
        """Check that a run with this identity may resume a stored sweep.

        Args:
            stored: The identity with which the sweep was started.
            name: The sweep's name, for error messages.
            accept_code: Whether to allow changes to the user's code.

        Raises:
            InputError: The settings, the data or the code differ, other than by a wider space.
        """
        differences = self.find_differences(stored)
        if differences and not self.is_widening_of(stored):
            message = (
                f"the sweep {name} was started with a different spec. You can widen its ranges and "
                "add choices; these changes require a new name:"
            )
            lines = [f"  {path}: {old} -> {new}" for path, (old, new) in differences.items()]
            raise InputError("\n".join([message, *lines]))
        if not accept_code and (files := self.find_changed_code(stored)):
            raise InputError(
                f"the sweep {name} was started with different code ({', '.join(files)}). Use a new "
                "name, or resume it and keep its finished trials with --accept-code-change "
                "(in Python, accept_code_change=True)."
            )
