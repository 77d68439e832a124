"""Selection of the compute device, and its precision, memory and thread settings."""

import contextlib
import ctypes
import functools
import logging
import platform
import re
from collections.abc import Iterator

import cv2
import torch

from ipd import torch_internals
from ipd.errors import InputError

logger = logging.getLogger(__name__)


@functools.cache
def find_gpu_error() -> str | None:
    """Return why torch cannot compute on a GPU in this process, or None if it can.

    This runs a convolution, because the driver may list a GPU for which torch has no kernels. AMD
    GPUs pass with a ROCm build of torch, which also names them `cuda`.
    """
    if torch.backends.mps.is_available():
        return "Apple's MPS is not supported"
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} has no CUDA support"
    try:
        ones = torch.ones((1, 8, 8, 8), device="cuda")
        torch.conv2d(ones, ones).item()
    except torch.OutOfMemoryError:
        return None  # the GPU works; a CPU fallback would hide that its memory is in use
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return None


def choose_device(device: str | torch.device = "auto") -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N` to a device that torch can use.

    `auto` selects the GPU if it works. If a GPU is present but unusable, the reason is logged.

    Raises:
        InputError: `device` is unknown, or is a GPU that does not exist or is not usable.
    """
    name = str(device)
    if match := re.fullmatch(r"cuda:(\d+)", name):
        choose_device("cuda")
        if int(match[1]) >= (gpu_count := torch.cuda.device_count()):
            raise InputError(f"the device is {name}, but the number of GPUs is {gpu_count}")
        return torch.device(name)
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device: expected auto, cpu or cuda, got {name!r}")
    has_gpu = name != "cpu" and (torch.cuda.is_available() or torch.backends.mps.is_available())
    if name == "cpu" or (name == "auto" and not has_gpu):
        return torch.device("cpu")
    if (error := find_gpu_error()) is None:
        return torch.device("cuda")
    if name == "cuda":
        raise InputError(f"the device is cuda, but torch cannot use a GPU: {error}")
    _log_cpu_fallback(error)
    return torch.device("cpu")


@functools.cache
def _log_cpu_fallback(gpu_error: str) -> None:
    logger.warning("Using the CPU, because torch cannot use the GPU: %s.", gpu_error)


@contextlib.contextmanager
def override_cudnn_flags(**flags: bool) -> Iterator[None]:
    """Set attributes of `torch.backends.cudnn`, which are global, for the duration of the block."""
    previous = {name: getattr(torch.backends.cudnn, name) for name in flags}
    try:
        for name, value in flags.items():
            setattr(torch.backends.cudnn, name, value)
        yield
    finally:
        for name, value in previous.items():
            setattr(torch.backends.cudnn, name, value)


def enforce_precision(precision: str) -> contextlib.AbstractContextManager[None]:
    """With `fp32`, disable TF32, which cuDNN uses by default and which has a 10-bit mantissa."""
    return override_cudnn_flags(**{"allow_tf32": False} if precision == "fp32" else {})


def has_fast_bf16(device: torch.device) -> bool:
    """Return True if `device` has bf16 instructions. Emulated bf16 is much slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch_internals.has_cpu_bf16()


def configure_malloc() -> None:
    """Stop glibc from returning freed tensors of a few MB to the kernel.

    The page faults from allocating them again would cost half of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 512 * 2**20)


def set_thread_count(thread_count: int) -> None:
    """Set the number of threads that torch and OpenCV use."""
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
