import pytest
import torch
from torch.nn import functional as F

from ipd.pixel_shuffle import shuffle_pixels, unshuffle_pixels
from ipd.training.discriminator import SpectralConv

CHANNELS_LAST_WEIGHT = torch.zeros(2, 2, 3, 3).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("factor", "batch_size", "channels"), [(2, 3, 4), (2, 1, 7), (4, 2, 5), (4, 1, 1)]
)
def test_shuffles_and_their_gradients_match_torch_exactly(dtype, factor, batch_size, channels):
    torch.manual_seed(0)
    planes = torch.randn(batch_size, channels, 8, 12, dtype=dtype, requires_grad=True)
    blocks = unshuffle_pixels(planes, factor, CHANNELS_LAST_WEIGHT)
    assert blocks.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(blocks, F.pixel_unshuffle(planes, factor))
    assert torch.equal(shuffle_pixels(blocks, factor), planes)

    output_gradient = torch.randn_like(blocks)
    (gradient,) = torch.autograd.grad(blocks, planes, output_gradient)
    assert torch.equal(gradient, F.pixel_shuffle(output_gradient, factor))
    output_gradient = torch.randn_like(planes)
    (gradient,) = torch.autograd.grad(shuffle_pixels(blocks, factor), blocks, output_gradient)
    assert torch.equal(gradient, F.pixel_unshuffle(output_gradient, factor))


@pytest.mark.parametrize("kernel_size", [3, 4])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_unshuffled_discriminator_layer_equals_a_strided_convolution(kernel_size, memory_format):
    torch.manual_seed(0)
    conv = SpectralConv(4, 8, kernel_size, 2).to(memory_format=memory_format)
    inputs = torch.randn(2, 4, 128, 128)
    weight = conv.weight / (conv.weight * conv.direction).sum()
    assert torch.allclose(conv(inputs), F.conv2d(inputs, weight, conv.bias, stride=2), atol=1e-5)
