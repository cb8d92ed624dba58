"""Small CNNs that train from random weights. Each maps images (N, 3, height, width) to features (N, width)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.models.names import FAST_CNN_SHAPES, RESNET_DEPTHS, FastCNNShape
from tailwise.models.winograd import WinogradConv2d

AVERAGE_GAIN = 2.0
"""It brings the average to about the scale of the maximum, where a `FastCNN` pools both."""


class LeNet(nn.Sequential):
    """LeNet-5 with ReLU and max pooling, for images of `size` (height, width)."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__(
            *(nn.Conv2d(3, 16, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * (size[0] // 4 - 2) * (size[1] // 4 - 2), 120), nn.ReLU()),
            *(nn.Linear(120, 84), nn.ReLU()),
        )


class ResidualBlock(nn.Module):
    """A basic ResNet block. If it widens, it has stride 2, and its shortcut subsamples and pads with zeros."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.channel_padding = (out_channels - in_channels) // 2
        self.branch = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False)
            if self.channel_padding
            else WinogradConv2d(in_channels, out_channels),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            WinogradConv2d(out_channels, out_channels),
            nn.BatchNorm2d(out_channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.branch(x)
        if self.channel_padding:
            x = F.pad(x.permute(0, 2, 3, 1)[:, ::2, ::2], (self.channel_padding,) * 2).permute(0, 3, 1, 2)
        return residual.add_(x).relu_()


class CifarResNet(nn.Sequential):
    """He et al.'s ResNet for CIFAR, of depth 6n + 2, with 16, 32 and 64 channels."""

    def __init__(self, depth: int) -> None:
        widths = [width for width in (16, 32, 64) for _ in range((depth - 2) // 6)]
        super().__init__(
            *(nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
            *map(ResidualBlock, [16, *widths], widths),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)


class FastCNN(nn.Module):
    """A shallow, wide CNN after a fixed patch whitening convolution, in the manner of Jordan's cifar10-airbench."""

    def __init__(self, shape: FastCNNShape, whitening_filters: Tensor, size: tuple[int, int]) -> None:
        super().__init__()
        widths, self.pooling = shape
        filter_count, _, kernel_size, _ = whitening_filters.shape
        self.whiten = nn.Conv2d(3, filter_count, kernel_size, _select_whitening_stride(size), bias=False)
        self.whiten.requires_grad_(False).weight.copy_(whitening_filters)
        layers: list[nn.Module] = [nn.GELU()]
        pools = (nn.MaxPool2d(2), nn.MaxPool2d(2), nn.Identity() if self.pooling == "average" else nn.MaxPool2d(2))
        for in_channels, width, pool in zip((filter_count, *widths), widths, pools, strict=False):
            layers += [_create_convolution(in_channels, width), pool, _create_batch_norm(width), nn.GELU()]
            layers += [_create_convolution(width, width), _create_batch_norm(width), nn.GELU()]
        self.stages = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stages(self.whiten(x))
        if self.pooling == "max":
            return x.amax((2, 3))
        # The gradient of `mean` is not channels-last, which slows the backward pass of the earlier layers.
        average = F.avg_pool2d(x, (x.shape[2], x.shape[3])).flatten(1)
        return average if self.pooling == "average" else torch.cat([x.amax((2, 3)), AVERAGE_GAIN * average], 1)


def create_small_cnn(name: str, size: tuple[int, int], whitening_filters: Tensor | None) -> nn.Module:
    """Return the CNN `name` of `SMALL_MODELS` for images of `size`. Only a `FastCNN` needs `whitening_filters`."""
    if name in FAST_CNN_SHAPES:
        assert whitening_filters is not None
        return FastCNN(FAST_CNN_SHAPES[name], whitening_filters, size)
    return CifarResNet(RESNET_DEPTHS[name]) if name in RESNET_DEPTHS else LeNet(size)


def compute_whitening_filters(images: Tensor) -> Tensor:
    """Return filters (2k, 3, side, side): the k ≤ 12 principal components of the patches of `images`, and negated.

    `images` is (N, 3, height, width), normalized. Each filter's output has unit variance. Grey images give fewer.
    """
    stride = _select_whitening_stride((images.shape[2], images.shape[3]))
    side = max(2, stride)
    patches = F.unfold(images, side, stride=side).mT.flatten(0, 1).double()
    variances, components = torch.linalg.eigh(patches.T @ patches / len(patches))
    count = int((variances > 1e-8).sum().clamp(4, 12))
    filters = (components / (variances + 5e-4).sqrt()).T[-count:].reshape(count, 3, side, side)
    return torch.cat([filters, -filters])


def _select_whitening_stride(size: tuple[int, int]) -> int:
    """Return the stride that leaves the stages a grid of about 32 × 32."""
    return max(1, min(4, round((size[0] * size[1]) ** 0.5 / 40), min(size) // 16))


def _create_convolution(in_channels: int, out_channels: int) -> nn.Conv2d:
    layer = WinogradConv2d(in_channels, out_channels)
    nn.init.dirac_(layer.weight.data[:in_channels])
    return layer


def _create_batch_norm(channels: int) -> nn.BatchNorm2d:
    layer = nn.BatchNorm2d(channels, momentum=0.4)
    layer.weight.requires_grad_(False)
    return layer
