"""Calls to external services, with retries after transient errors."""

import logging
import math
import os
import time
from collections.abc import Callable, Collection

import tenacity

from ipd.errors import InputError
from sweep.errors import (
    ServiceUnavailableError,
    SweepFailed,
    format_error,
    is_disk_full,
    iter_causes,
    to_sweep_failure,
)
from sweep.redaction import redact_text
from sweep.storage.transient_errors import ErrorCategory, classify_error

logger = logging.getLogger(__name__)

INITIAL_BACKOFF_S, MAX_BACKOFF_S = 0.2, 3
WARNING_INTERVAL_S = 30
INITIAL_CONNECTION_TIMEOUT_S = 60
"""The retry timeout for a service that is busy before any work has started."""


def get_retry_timeout_s() -> float:
    """Return SWEEP_PATIENCE_S, which defaults to 30 minutes."""
    text = os.environ.get("SWEEP_PATIENCE_S") or "1800"
    try:
        return float(text)
    except ValueError:
        raise InputError(f"SWEEP_PATIENCE_S must be a number of seconds, not {text!r}") from None


def _classify_new_error(error: BaseException) -> ErrorCategory | None:
    """Classify `error`, unless it is an interrupt or an inner call has already converted it."""
    if isinstance(error, SweepFailed | InputError) or not isinstance(error, Exception):
        return None
    return classify_error(error)


def _call_with_backoff[T](
    service: str, action: Callable[[], T], retry_on: Collection[ErrorCategory], timeout_s: float
) -> T:
    last_warning_time = -math.inf

    def log_retry(state: tenacity.RetryCallState) -> None:
        nonlocal last_warning_time
        error = state.outcome.exception() if state.outcome else None
        if error and time.monotonic() - last_warning_time > WARNING_INTERVAL_S:
            last_warning_time = time.monotonic()
            reason = format_error(list(iter_causes(error))[-1])
            logger.warning("Waiting for %s, for up to %g s: %s", service, timeout_s, reason)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: _classify_new_error(error) in retry_on),
        wait=tenacity.wait_exponential(INITIAL_BACKOFF_S, max=MAX_BACKOFF_S),
        stop=tenacity.stop_after_delay(timeout_s),
        before_sleep=log_retry,
        reraise=True,
    )
    return retrying(action)


def call_with_retry[T](service: str, action: Callable[[], T]) -> T:
    """Call `action`, retrying after transient errors for up to SWEEP_PATIENCE_S seconds.

    Args:
        service: The service's name in messages.
        action: An idempotent call. Errors that are not from a service's client propagate as is.

    Raises:
        ServiceUnavailableError: The retry timeout expired.
        SweepFailed: The service returned a permanent error.
    """
    timeout_s = get_retry_timeout_s()
    retry_on = (ErrorCategory.UNREACHABLE, ErrorCategory.BUSY)
    try:
        return _call_with_backoff(service, action, retry_on, timeout_s)
    except Exception as error:
        category = _classify_new_error(error)
        if category is None:
            raise
        if category is ErrorCategory.PERMANENT:
            raise to_sweep_failure(service, error) from error
        raise ServiceUnavailableError(
            f"{service} was unavailable for {timeout_s:g} s: {format_error(error)}"
        ) from error


def connect_to_service[T](service: str, action: Callable[[], T]) -> T:
    """Make the first call to a service, retrying only while it responds that it is busy.

    Before any work has started, an unreachable service is more likely a wrong URL than an outage.

    Raises:
        InputError: The service is unreachable or rejects the call.
        SweepFailed: A disk is full.
    """
    service = redact_text(service)
    timeout_s = min(get_retry_timeout_s(), INITIAL_CONNECTION_TIMEOUT_S)
    try:
        return _call_with_backoff(service, action, [ErrorCategory.BUSY], timeout_s)
    except InputError:
        raise
    except Exception as error:
        if is_disk_full(error):
            raise to_sweep_failure(service, error) from error
        raise InputError(f"{service} cannot be used: {format_error(error)}") from error
