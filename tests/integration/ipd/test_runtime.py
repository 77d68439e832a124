import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "statement",
    [
        "import OpenImageIO",
        "import torch; torch.compile(torch.sin, backend='eager')(torch.ones(2))",
        "from ipd.paradigms.tracing import load_mitsuba; load_mitsuba()",
    ],
    ids=["OpenImageIO", "torch.compile", "Mitsuba"],
)
def test_process_that_has_loaded_native_bindings_exits_without_a_leak_report(statement):
    code = f"from ipd import runtime; runtime.tune_garbage_collector(); {statement}"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert process.stderr == b""
