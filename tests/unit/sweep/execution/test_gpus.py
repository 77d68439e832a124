"""GPU decisions that need no Ray cluster. tests/e2e/test_nodes.py covers the rest."""

from types import SimpleNamespace

import pytest
import torch

from ipd.errors import InputError
from ipd.training.settings import Recipe
from ipd.usercode.discovery import bundle_entry_point
from sweep.api.request import create_request
from sweep.execution.gpus import is_cuda_error
from sweep.objectives.function.user_function import UserFunction
from sweep.stages.decomposition.objectives import TrainObjective
from sweep.trial import Trial


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("an illegal memory access was encountered"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `gemm`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_MAPPING_ERROR"), True),
        (RuntimeError("cuDNN Frontend error: no valid execution plans"), True),
        (RuntimeError("GET was unable to find an engine to execute this computation"), True),
        (RuntimeError("CUDA driver error: unknown error"), True),
        (RuntimeError("Triton Error [CUDA]: misaligned address"), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), False),
        (RuntimeError("Expected all tensors to be on the same device, but found cuda:0"), False),
    ],
)
def test_cuda_errors_are_detected_even_when_wrapped(error, expected):
    wrapper = ValueError("the step failed")
    wrapper.__cause__ = error
    assert is_cuda_error(error) == is_cuda_error(wrapper) == expected


@pytest.mark.parametrize(("library", "expected"), [("torch.nn", True), ("sklearn", False)])
def test_function_gets_a_gpu_if_any_of_its_files_imports_a_gpu_library(tmp_path, library, expected):
    (tmp_path / "entry.py").write_text("import helper\ndef fit(): pass")
    (tmp_path / "helper.py").write_text(f"def build():\n    import {library}")
    assert UserFunction(bundle_entry_point("entry.py:fit", tmp_path)).can_use_gpu == expected


def test_python_api_function_gets_a_gpu_if_it_refers_to_a_gpu_library():
    def can_use_gpu(source):
        function = eval(source, {"__name__": "__main__", "torch": torch})
        spec = create_request(function, {"x": 1}, {"minimize": "loss"}).spec
        (config,) = spec.custom.values()
        return config.python_function.function.can_use_gpu

    assert can_use_gpu("lambda x: torch.ones(x).sum()") and not can_use_gpu("lambda x: x")


def test_memory_check_uses_the_trials_gpu_fraction(monkeypatch):
    class FakeData:
        def create_shard_requests(self, recipe):
            return dict.fromkeys(recipe.list_shards(has_stacks=False))

    gpu = SimpleNamespace(total_memory=2 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    trial = Trial(0, {}, None, 0, cpus=1, device="cuda", store=None, gpus=0.05)
    with pytest.raises(InputError, match=r"of the 0\.1 GB available to one training"):
        TrainObjective(FakeData(), None, 1, 1)._load_dictionaries(Recipe(), trial)
