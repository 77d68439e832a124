"""Writing and following a trial's log in the object store."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.storage import logs
from sweep.storage.backends import DirectoryStore


@given(st.lists(st.tuples(st.binary(max_size=30), st.booleans()), max_size=8))
def test_following_a_log_returns_each_byte_once_and_in_order(tmp_path_factory, writes):
    store, received = DirectoryStore(str(tmp_path_factory.mktemp("store"))), b""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs, "PART_BYTES", 16)
        reader, writer = logs.LogReader(store, "t"), logs.LogWriter(store, "t")
        for text, is_new_attempt in writes:
            writer = logs.LogWriter(store, "t") if is_new_attempt else writer
            writer.write(text)
            received += reader.read()
    assert received == logs.LogReader(store, "t").read() == b"".join(text for text, _ in writes)


def test_long_log_retains_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "PART_BYTES", 2)
    monkeypatch.setattr(logs, "MAX_RECENT_PARTS", 2)
    logs.LogWriter(store := DirectoryStore(str(tmp_path)), "t").write(b"aabbccddeeff")
    assert logs.LogReader(store, "t").read() == b"aa\n" + logs.TRUNCATION_NOTICE + b"eeff"
