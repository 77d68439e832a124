"""GPU setup and CUDA error detection for worker processes."""

import contextlib
import os
import re
import tempfile

from ipd.errors import InputError
from sweep import environment
from sweep.errors import iter_causes

CPU_FALLBACK_MESSAGE = "Using the CPU, because torch cannot use the GPU that Ray reports: {}."
# torch has an exception class only for CUDA runtime errors. CUDA's libraries raise RuntimeError.
_CUDA_ERROR_PATTERN = re.compile(
    r"\b(CUDA|CUDA driver|cuDNN|cuDNN Frontend|cuFFT|cusolver|NCCL) error"
    r"|CU(DNN|BLAS)_STATUS_|CUDA_ERROR_|Triton Error \[CUDA\]|unable to find an engine"
)


def is_cuda_error(error: BaseException) -> bool:
    """Return whether `error` may have corrupted the CUDA context, which needs a new process.

    `torch.OutOfMemoryError` does not count: torch's allocator raises it, and CUDA stays usable.
    """
    for cause in iter_causes(error):
        with contextlib.suppress(Exception):  # A user's exception may raise in `__str__`.
            if type(cause).__name__ == "AcceleratorError" or _CUDA_ERROR_PATTERN.search(str(cause)):
                return True
    return False


def hide_gpus() -> None:
    """Hide all GPUs from this process. Ray exposes every GPU to a process that reserved none."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def set_inductor_cache_directory() -> None:
    """Keep compiled kernels under SWEEP_HOME, unless the user has set TORCHINDUCTOR_CACHE_DIR.

    Call before importing torch, whose default is a temporary directory.
    """
    configured = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    # Workers inherit torch's default from a driver that has loaded the compiler.
    if configured and not configured.startswith(f"{tempfile.gettempdir()}/torchinductor_"):
        return
    with contextlib.suppress(InputError, OSError):  # SWEEP_HOME need not be writable on a worker.
        directory = environment.get_sweep_home() / "cache" / "inductor"
        directory.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)
