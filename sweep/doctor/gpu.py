"""Checks that a node's GPUs compute correctly, and that `torch.compile` works on them.

torch is imported inside the functions, since only a node with a GPU needs it.
"""

import os
import shutil
import sys
from pathlib import Path

from sweep.doctor.remedies import GPU_COUNT_REMEDY, GpuCountError, NoCudaSupportError
from sweep.doctor.results import CheckResult, run_check
from sweep.errors import SweepFailed
from sweep.execution.gpus import set_inductor_cache_directory

RELATIVE_TOLERANCE = 0.02
"""Large enough for TF32, which GPU convolutions use."""


def verify_computation(device: str, *, compiled: bool = False) -> None:
    """Compare a convolution (cuDNN) and a matrix product (cuBLAS) on `device` with the CPU's.

    Raises:
        SweepFailed: The results differ by more than `RELATIVE_TOLERANCE`.
    """
    import torch

    def compute_gram_matrix(images: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
        features = torch.conv2d(images, kernels).tanh().flatten(1)
        return features @ features.T

    generator = torch.Generator().manual_seed(0)
    images, kernels = torch.randn(2, 8, 8, 16, 16, generator=generator) / 8
    kernels = kernels[..., :3, :3].contiguous()
    expected = compute_gram_matrix(images, kernels)
    function = (
        torch.compile(compute_gram_matrix, fullgraph=True) if compiled else compute_gram_matrix
    )
    actual = function(images.to(device), kernels.to(device)).cpu()
    if not (actual - expected).norm() <= RELATIVE_TOLERANCE * expected.norm():
        raise SweepFailed(f"{device} returned an incorrect result for a test computation")


def _find_gpu_error() -> str | None:
    from ipd.devices import find_gpu_error

    return find_gpu_error()


def _check_devices(ray_gpu_count: int) -> str:
    import torch

    if error := _find_gpu_error():
        raise SweepFailed(error) if torch.backends.cuda.is_built() else NoCudaSupportError(error)
    gpu_count = torch.cuda.device_count()
    if gpu_count < ray_gpu_count:
        raise GpuCountError(f"Ray has {ray_gpu_count} GPUs on this node, but torch has {gpu_count}")
    for index in range(gpu_count):
        verify_computation(f"cuda:{index}")
    gpu = torch.cuda.get_device_properties(0)
    return f"{gpu_count} × {gpu.name}, {gpu.total_memory / 1e9:.0f} GB, CUDA {torch.version.cuda}"


def _check_compiled_kernel() -> str:
    verify_computation("cuda", compiled=True)
    return "torch.compile built a kernel, and its result is correct"


def _check_compiler(gpu_result: CheckResult) -> CheckResult:
    # Triton looks for these compilers to build its kernel launchers.
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if compiler is None:
        error = SweepFailed(f"no C compiler found: {' or '.join(names)}")
        return CheckResult.from_error("compiler", error)
    if gpu_result.status != "ok":
        return CheckResult("compiler", "skipped", f"found {compiler}; the test needs a working GPU")
    return run_check("compiler", _check_compiled_kernel)


def check_gpus(ray_gpu_count: int) -> list[CheckResult]:
    """Run the GPU and compiler checks on a node for which Ray reports `ray_gpu_count` GPUs."""
    if ray_gpu_count and sys.platform != "darwin":
        set_inductor_cache_directory()
        gpu_result = run_check("GPU", lambda: _check_devices(ray_gpu_count))
        return [gpu_result, _check_compiler(gpu_result)]
    reason = _find_gpu_error() if ray_gpu_count else "no GPU"
    gpu_result = CheckResult("GPU", "skipped", f"{reason}, so trials on this node use the CPU")
    if any(Path("/dev").glob("nvidia[0-9]*")):
        detail = "this machine has a GPU, but Ray reports none"
        gpu_result = CheckResult("GPU", "warning", detail, GPU_COUNT_REMEDY)
    return [gpu_result, CheckResult("compiler", "skipped", "only GPU trials are compiled")]
