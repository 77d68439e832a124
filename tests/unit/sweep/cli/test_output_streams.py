"""The command line's logging configuration."""

import subprocess
import sys

SCRIPT = """
import logging
from sweep.cli.output import configure_output

configure_output()
logging.basicConfig()  # as a library might
logging.getLogger("sweep.storage").warning("Waiting for %s", "postgresql://me:hunter2secret@db")
logging.getLogger("ipd.devices").info("Using the CPU")
logging.getLogger("sweep.storage").debug("details")
"""


def test_diagnostics_are_printed_once_to_stderr_without_a_prefix_or_secrets():
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert process.stderr == "Waiting for postgresql://me:***@db\nUsing the CPU\n"
    assert process.stdout == ""
