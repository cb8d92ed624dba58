"""Winograd's convolution equals PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tailwise.models.winograd import WinogradConv2d


@pytest.fixture
def set_thread_count():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)


@pytest.mark.parametrize("seed", range(40))
def test_outputs_and_gradients_equal_the_direct_convolution(seed, set_thread_count):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    set_thread_count(seed % 3 + 1)
    in_channels, out_channels = (8 * random.integers(1, 7, 2)).tolist()
    count, height, width = int(random.choice([1, 2, 5, 70])), seed + 1, int(random.integers(1, 30))
    layer = WinogradConv2d(in_channels, out_channels)
    images = torch.randn(count, in_channels, height, width, requires_grad=seed % 4 > 0)
    if seed % 2:
        layer, images = layer.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
    outputs = layer(images), F.conv2d(images, layer.weight, padding=1)
    assert "Convolution" not in outputs[0].grad_fn.name()
    output_gradient = torch.randn_like(outputs[1])
    leaves = [tensor for tensor in (images, layer.weight) if tensor.requires_grad]
    results = [(output, *torch.autograd.grad(output, leaves, output_gradient)) for output in outputs]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()
    assert torch.get_num_threads() == seed % 3 + 1


@pytest.mark.parametrize(("in_channels", "dtype"), [(10, torch.float32), (8, torch.float64)])
def test_unsupported_inputs_use_the_direct_convolution(in_channels, dtype):
    layer, images = WinogradConv2d(in_channels, 16).to(dtype), torch.randn(2, in_channels, 9, 9, dtype=dtype)
    assert torch.equal(layer(images), F.conv2d(images, layer.weight, padding=1))
