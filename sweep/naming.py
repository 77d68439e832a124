"""Validation and sanitisation of user-supplied names, and suggestions for misspelt ones."""

import difflib
import posixpath
import re
from collections.abc import Iterable

from ipd.errors import InputError
from sweep.hashing import compute_digest

MAX_NAME_BYTES = 150
"""Leaves room for MLflow's suffix on image names, within the file name limit of 255 bytes."""
BUILTIN_MODEL_NAMES = ("ipd-decomposer", "ipd-illuminant-prior", "ipd-rendered-prior")
PERCENTILES_SUFFIX = " by percentile"
_UNSAFE_CHARACTER = re.compile(r"[^\w\-. :/]")


def escape_unprintable(text: str) -> str:
    """Replace the control characters and unpaired surrogates in `text` with escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def to_safe_name(name: str) -> str:
    """Return `name` if it is valid in MLflow and as a relative path, or else its hashed form."""
    parts = name.split("/")
    is_safe = (
        not _UNSAFE_CHARACTER.search(name)
        and all(part not in ("", ".") and not part.startswith("..") for part in parts)
        and len(name.encode()) <= MAX_NAME_BYTES
    )
    return name if is_safe else to_hashed_name(name)


def to_hashed_name(name: str) -> str:
    """Sanitise and truncate `name`, and add a hash of it so that distinct names stay distinct."""
    stem, suffix = posixpath.splitext(name)
    if not re.fullmatch(r"\.[A-Za-z0-9]{1,12}", suffix):
        stem, suffix = name, ""
    sanitised_stem = _UNSAFE_CHARACTER.sub("_", stem).replace("/", "_").lstrip(".")
    truncated_stem = sanitised_stem.encode()[: MAX_NAME_BYTES - 30].decode(errors="ignore")
    return f"{truncated_stem}-{compute_digest(name)[:8]}{suffix}"


def to_percentile_metric_name(distribution: str) -> str:
    """Return the name of the MLflow metric that stores a distribution, one percentile per step."""
    return f"{to_safe_name(distribution)}{PERCENTILES_SUFFIX}"


def check_name(name: str, setting: str) -> None:
    """Check the name of a sweep or stage, which is used in paths, store keys and queries.

    Raises:
        InputError: `name` is invalid. The message refers to it as `setting`.
    """
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name, re.ASCII):
        raise InputError(
            f"{setting} must be up to 100 letters, digits, dots, dashes or underscores, "
            f"not {name!r}"
        )


def find_closest_match(
    word: str, candidates: Iterable[str], min_similarity: float = 0.6
) -> str | None:
    """Return the candidate most similar to `word`, or None if none reaches `min_similarity`."""
    matches = difflib.get_close_matches(word.lower(), list(candidates), n=1, cutoff=min_similarity)
    return matches[0] if matches else None


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean ...?" to append to an error message, or "" if nothing is similar."""
    match = find_closest_match(word, candidates)
    return f" Did you mean {match}?" if match else ""
