"""The ends of the trial logs that the HTML report embeds."""

from sweep.analysis.history import group_failures
from sweep.redaction import MASK, redact_text
from sweep.results.records import SearchResult, TrialRecord
from sweep.storage.layout import ERROR_FILE, LOG
from sweep.storage.object_store import ObjectStore
from sweep.study.header import SweepHeader
from sweep.study.reader import StoredSweep

MAX_LOGS_PER_SEARCH = 200
MAX_LOG_LENGTH = 8000
"""The number of characters that are embedded from the end of a log."""
TRUNCATION_NOTICE = "[Earlier output is omitted.]\n"


def get_trial_key(result: SearchResult, record: TrialRecord) -> str:
    """Return `SEARCH/NUMBER`, which identifies a trial in its sweep."""
    return f"{result.name}/{record.number}"


def may_have_unmasked_secrets(header: SweepHeader) -> bool:
    """Return whether logs and runs of format 1 may have secrets that this process does not know."""
    return header.uses_legacy_defaults and MASK in str(header.spec)


def read_log_tail(
    store: ObjectStore, prefix: str, *, has_failed: bool, max_length: int = MAX_LOG_LENGTH
) -> str:
    """Return the end of a trial's output, followed by its traceback if it has one."""
    part_keys, content = sorted(store.list_sizes(f"{prefix}/{LOG}")), b""
    if has_failed:
        # A command's error file only repeats the end of its log.
        error_details = store.get(f"{prefix}/{ERROR_FILE}") or b""
        content = error_details if error_details.startswith(b"Traceback") else b""
    while part_keys and len(content) <= max_length:
        content = (store.read(part_keys.pop()) or b"") + content
    # Redaction precedes the final truncation, which could split a secret.
    text = redact_text(content[-4 * max_length :].decode(errors="replace"))
    if part_keys or len(text) > max_length:
        return TRUNCATION_NOTICE + text[-max_length:]
    return text


def _select_trials(result: SearchResult) -> list[TrialRecord]:
    """Prefer the first failure of each kind, the running trials and the best trials."""
    candidates = [
        *(group[0] for group in group_failures(result)[: MAX_LOGS_PER_SEARCH // 4]),
        *result.filter_by_state("running")[: MAX_LOGS_PER_SEARCH // 4],
        *result.rank_trials(),
        *result.records,
    ]
    return list({record.number: record for record in candidates}.values())[:MAX_LOGS_PER_SEARCH]


def load_log_tails(sweep: StoredSweep, results: list[SearchResult]) -> dict[str, str]:
    """Return the end of each selected trial's log, by `get_trial_key`."""
    if may_have_unmasked_secrets(sweep.header):
        return {}
    store = sweep.store
    return {
        get_trial_key(result, record): read_log_tail(
            store, result.get_trial_prefix(record), has_failed=record.state == "failed"
        )
        for result in results
        for record in _select_trials(result)
    }
