"""Redaction of secrets from logs, the study, MLflow, the HTML report and exports.

A secret is a password or key inside text, the value of a secret environment variable, or the value
of a setting or command-line option whose name suggests a secret. Settings are stored with masks in
place of their secrets, and only the trial's objective receives the real values.
"""

import functools
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TextIO
from urllib.parse import quote

MASK = "***"
MIN_SECRET_LENGTH = 8
"""A shorter secret is masked only as a whole word, and never inside another setting's value."""
COMMAND_KEY = "command"
Scalar = str | int | float

_PASSWORD_NAME = r"password|passwd|passphrase|pwd"
_KEY_NAME = r"secret|token|credentials?|signature|(?:api|access|secret|private|account)[_-]?key"
_KEY_VALUE = rf"[\w.+/=%~!@#$*-]{{{MIN_SECRET_LENGTH},}}"
_CREDENTIAL_NAME = re.compile(
    r"(secret|credentials?|(api|access|secret|private|account)[_-]?key"
    r"|(^-*|\.|(api|access|auth|bearer|refresh|session|hf|hub|github|gitlab|wandb)[_-]?)token)$"
)
"""Names whose values are secret at any length. Other `*_token` names may be tokeniser settings."""
_VALUE_OPTION = re.compile(r"--?(?!(no|use|ask)[_-])\w[\w.-]*")
_ASSIGNMENT = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)
_PLACEHOLDER = re.compile(r"\{[\w.-]+\}")
_TOKENISER_SETTING = r"(pad|eos|bos|unk|sep|cls|mask|start|end|stop)[_-]token$"
_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|TOKEN$|ACCESS_KEY|API_KEY")
_SECRETS_IN_TEXT = re.compile(
    "|".join(
        [
            r"(://[^/:@\s]*:)(?!\d+/)(?:(?!://)\S){0,300}(?=@)",  # me:PASSWORD@host
            r"(://)[\w-]{20,}(?=@)",  # TOKEN@host
            rf"((?:{_PASSWORD_NAME})=)[^&;\s'\"]+",
            rf"((?:{_KEY_NAME}|[?&]sig|[?&]key)=|Bearer ){_KEY_VALUE}",
        ]
    ),
    re.IGNORECASE,
)


@functools.cache
def _get_registered_secrets() -> set[str]:
    """Return this process's mutable set of secrets, initialised from the environment."""
    env_vars = os.environ.items()
    return {
        v for name, v in env_vars if len(v) >= MIN_SECRET_LENGTH and _SECRET_VARIABLE.search(name)
    }


def _list_encodings(secret: str) -> set[str]:
    """Return `secret` as it appears verbatim, and in a shell word, a repr, JSON or a URL."""
    return {
        secret,
        secret.replace("'", "'\"'\"'"),
        secret.replace("'", "'\\''"),
        repr(secret)[1:-1],
        repr(f'"{secret}')[2:-1],
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        quote(secret, safe="", errors="backslashreplace"),
    }


def register_secrets(secrets: Iterable[str]) -> None:
    """Make `redact_text` mask `secrets` for the rest of this process's lifetime."""
    for secret in secrets:
        # `pwd: .` is a directory, and a URL with a masked password must survive a second masking.
        if secret.strip("*./ ") and f":{MASK}@" not in secret:
            _get_registered_secrets().update(_list_encodings(secret))


def redact_text(text: str, min_length: int = 1) -> str:
    """Mask the secrets in `text`, except registered ones shorter than `min_length`."""
    for secret in sorted(_get_registered_secrets(), key=len, reverse=True):
        if len(secret) >= min_length and secret in text:
            pattern = re.escape(secret)
            if len(secret) < MIN_SECRET_LENGTH:  # The secret 25 must not match 0.25 or 25.5.
                pattern = rf"(?<!\w)(?<!\d\.){pattern}(?!\w|\.\d)"
            elif secret.isalpha():  # The secret "postgres" must not match "postgresql".
                pattern = rf"\b{pattern}\b"
            text = re.sub(pattern, MASK, text)
    return _SECRETS_IN_TEXT.sub(lambda match: match[match.lastindex or 0] + MASK, text)


def _is_password_or_long_key(key: str, value: Scalar) -> bool:
    if re.search(rf"({_PASSWORD_NAME})$", key, re.IGNORECASE):
        return True
    if not isinstance(value, str) or re.search(_TOKENISER_SETTING, key, re.IGNORECASE):
        return False
    return bool(
        re.search(rf"({_KEY_NAME})$", key, re.IGNORECASE) and re.fullmatch(_KEY_VALUE, value)
    )


def _is_named_secret(key: str, value: Scalar) -> bool:
    if value == "" or str(value).startswith(MASK):
        return False
    return bool(_CREDENTIAL_NAME.search(key.lower())) or _is_password_or_long_key(key, value)


def _split_words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return command.split()


def _mask_command(command: str) -> str:
    """Mask a command line, or one of its arguments, which may itself be a command line."""
    assignment = _ASSIGNMENT.fullmatch(command)
    if assignment and _is_named_secret(assignment[1], assignment[2]):
        return f"{assignment[1]}={MASK}"
    words = _split_words(command)
    masked_words = _map_scalars(words, _mask_scalar, COMMAND_KEY) if len(words) > 1 else []
    if not any(MASK in word for word in masked_words):
        return command
    return " ".join(
        shlex.quote(word) if re.search(r"^$|[\s'\"\\]", word) else word for word in masked_words
    )


def _mask_scalar(key: str, value: Scalar) -> Scalar:
    if _is_named_secret(key, value):
        return MASK
    if not isinstance(value, str):
        return value
    return redact_text(_mask_command(value) if key == COMMAND_KEY else value, MIN_SECRET_LENGTH)


def _get_item_key(list_key: str, previous: Any, item: Any) -> str:
    """Return the key that names a list item: the secret option before it, or else `list_key`."""
    is_option = isinstance(previous, str) and _VALUE_OPTION.fullmatch(previous)
    is_literal = not (str(item).startswith("--") or _PLACEHOLDER.fullmatch(str(item)))
    return previous if is_option and is_literal and _is_named_secret(previous, item) else list_key


def _map_scalars(settings: Any, transform: Callable[[str, Any], Any], key: str = "") -> Any:
    """Return `settings` with `transform(key, value)` in place of each string and number."""
    if isinstance(settings, Mapping):
        return {
            name: _map_scalars(value, transform, key if name == "choice" else str(name))
            for name, value in settings.items()
        }
    if isinstance(settings, list | tuple):
        pairs = zip([None, *settings], settings, strict=False)
        return [
            _map_scalars(item, transform, _get_item_key(key, previous, item))
            for previous, item in pairs
        ]
    return transform(key, settings) if type(settings) in (str, int, float) else settings


def mask_secrets(settings: Any) -> Any:
    """Return a copy of nested `settings` with each secret replaced by `MASK`."""
    return _map_scalars(settings, _mask_scalar)


def _list_scalars(settings: Any) -> list[tuple[str, Scalar]]:
    leaves = []
    _map_scalars(settings, lambda key, value: leaves.append((key, value)))
    return leaves


def _find_secrets(settings: Any) -> Iterator[str]:
    for key, value in _list_scalars(settings):
        text = str(value)
        if _is_named_secret(key, value):
            yield text
        for match in _SECRETS_IN_TEXT.finditer(text):
            secret = match[0].removeprefix(match[match.lastindex or 0])
            if not _PLACEHOLDER.fullmatch(secret):
                yield secret
        if key == COMMAND_KEY:
            assignment = _ASSIGNMENT.fullmatch(text)
            if assignment and not _PLACEHOLDER.fullmatch(assignment[2]):
                yield from _find_secrets({assignment[1]: assignment[2]})
            if len(words := _split_words(text)) > 1:
                yield from _find_secrets({COMMAND_KEY: words})


def register_secrets_from_settings(settings: Any) -> None:
    """Register the secrets in nested `settings`, so that error messages that quote one mask it."""
    register_secrets(_find_secrets(settings))


class SecretMasker:
    """Reversible masking of one search's settings: each distinct secret gets a distinct mask."""

    def __init__(self, settings: Any) -> None:
        register_secrets_from_settings(settings)
        # Stored trials depend on the masks' numbering. Earlier releases did not mask short
        # credentials, so those are numbered last.
        leaves = sorted(
            _list_scalars(settings),
            key=lambda leaf: _is_named_secret(*leaf) and not _is_password_or_long_key(*leaf),
        )
        used_values = {value for _, value in leaves}
        self._masks: dict[Scalar, str] = {}
        for key, value in leaves:
            masked_value = _mask_scalar(key, value)
            if str(masked_value) == str(value) or value in self._masks:
                continue
            mask, count = str(masked_value), 1
            while mask in used_values:
                count += 1
                mask = f"{masked_value} ({count})"
            used_values.add(mask)
            self._masks[value] = mask
        self._values = {mask: value for value, mask in self._masks.items()}

    def mask(self, settings: Any) -> Any:
        """Return a copy of `settings` with each secret replaced by its mask."""

        def mask_value(key: str, value: Scalar) -> Scalar:
            masked_value = _mask_scalar(key, value)
            return (
                value if str(masked_value) == str(value) else self._masks.get(value, masked_value)
            )

        return _map_scalars(settings, mask_value)

    def unmask(self, settings: Any) -> Any:
        """Return a copy of `settings` with each mask replaced by its secret."""
        return _map_scalars(settings, lambda _, value: self._values.get(value, value))


class RedactingStream:
    """A redacting wrapper for stdout or stderr, which also receive the workers' output."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_text(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
