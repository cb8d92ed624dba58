"""Winograd's convolution (Lavin and Gray, 2016), for training in float32 on a CPU.

A direct 3 × 3 convolution takes 576 multiplications for a tile of 8 × 8 outputs, and this one takes 100. The
transforms are cheap only while a tile stays in the CPU's cache, which requires compiled loops. `basis` defines the
transform matrices, `vectors` the SIMD kernels, and `passes` the loops.

It saves 41% of `train --mode scratch --epochs 1` on CIFAR-100-LT, against `nn.Conv2d` (benchmarks/optimizations.py).
"""

import torch
from torch import Tensor, nn


class WinogradConv2d(nn.Conv2d):
    """A 3 × 3 convolution with padding 1 and no bias. It uses `nn.Conv2d` except when training in float32 on a CPU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        is_cpu_without_autocast = input.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        if self.training and is_cpu_without_autocast and input.dtype == self.weight.dtype == torch.float32:
            from tailwise.models.winograd.passes import LANES, WinogradFunction  # The import compiles the kernels.

            if input.shape[1] == self.in_channels and self.in_channels % LANES == self.out_channels % LANES == 0:
                return WinogradFunction.apply(input.permute(0, 2, 3, 1), self.weight).permute(0, 3, 1, 2)
        return super().forward(input)
