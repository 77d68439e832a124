"""Worker-side checks that torch can use the GPU that Ray assigned."""

import functools
import subprocess
import sys


def find_gpu_error() -> str | None:
    """Return the reason that torch cannot use a GPU in this process, or None if it can."""
    from ipd import devices  # the driver imports this module before it needs torch

    return devices.find_gpu_error()


@functools.cache
def find_gpu_error_in_subprocess() -> str | None:
    """Run `find_gpu_error` in a subprocess.

    This leaves CUDA uninitialised in the calling process, so that user code can still fork.
    """
    code = f"import {__name__} as devices; print(devices.find_gpu_error() or '')"
    process = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if process.returncode:
        return process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
    return process.stdout.strip() or None
