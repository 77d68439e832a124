"""Each use of torch's private API, compared with public operations."""

from pathlib import Path

import pytest
import torch

from ipd import torch_internals


def test_fused_adam_step_matches_torch_adam():
    torch.manual_seed(0)
    actual, gradients = torch.randn(5), torch.randn(3, 5)
    expected = actual.clone().requires_grad_()
    optimiser = torch.optim.Adam([expected], lr=0.1, betas=(0.8, 0.99))
    state = {"means": [torch.zeros(5)], "squares": [torch.zeros(5)], "steps": [torch.zeros(())]}
    for gradient in gradients:
        rate = torch.tensor(0.1)
        torch_internals.apply_adam_step([actual], [gradient], **state, betas=(0.8, 0.99), rate=rate)
        expected.grad = gradient
        optimiser.step()
    assert torch.allclose(actual, expected, atol=1e-6)


def test_in_place_list_operations_modify_their_targets():
    tensors = [torch.zeros(2), torch.zeros(1)]
    torch_internals.copy_tensors_(tensors, [torch.tensor([1.0, 2.0]), torch.tensor([3.0])])
    torch_internals.scale_tensors_(tensors, torch.tensor(2.0))
    torch_internals.lerp_tensors_(tensors, [torch.zeros(2), torch.zeros(1)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[1.5, 3.0], [4.5]]


def test_lerp_tensors_does_not_modify_its_arguments():
    starts, ends = [torch.tensor([0.0, 4.0])], [torch.tensor([8.0, 0.0])]
    (result,) = torch_internals.lerp_tensors(starts, ends, 0.25)
    assert result.tolist() == [2, 3]
    assert (starts[0].tolist(), ends[0].tolist()) == ([0, 4], [8, 0])


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="only Linux lists the CPU's flags")
def test_bf16_detection_matches_the_cpu_flags():
    assert torch_internals.has_cpu_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_compiled_variants_can_exceed_the_default_limit_of_eight():
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch_internals.allow_compiled_variants(64)
    double = torch.compile(lambda values: 2 * values, backend=record_graph, dynamic=False)
    for size in range(2, 12):
        double(torch.ones(size))
    assert len(graphs) == 10
