"""The ends of logs that the HTML report embeds."""

from sweep.reporting.trial_logs import MAX_LOG_LENGTH, TRUNCATION_NOTICE, read_log_tail
from sweep.storage.backends import open_store
from sweep.storage.logs import PART_BYTES, LogWriter


def test_tail_spans_the_last_parts_of_a_long_log(tmp_path):
    store = open_store(str(tmp_path))
    log = "".join(f"line {number}\n" for number in range(10**5))[: 2 * PART_BYTES + 100]
    LogWriter(store, "trial").write(log.encode())
    expected = TRUNCATION_NOTICE + log[-MAX_LOG_LENGTH:]
    assert read_log_tail(store, "trial", has_failed=False) == expected
