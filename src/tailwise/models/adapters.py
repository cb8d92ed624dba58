"""Low-rank adapters (Hu et al., 2022). They are merged into the weights after training, so inference costs no more."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from tailwise.data.decoding import Size
from tailwise.utils.errors import InputError


class LowRankAdapter(nn.Module):
    """The trainable term `up(down(x))` that is added to the output of a linear layer or a convolution."""

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        create_up = nn.Linear if isinstance(layer, nn.Linear) else partial(nn.Conv2d, kernel_size=1)
        self.down: nn.Linear | nn.Conv2d = (
            nn.Linear(layer.in_features, rank, bias=False)
            if isinstance(layer, nn.Linear)
            else nn.Conv2d(layer.in_channels, rank, bias=False, **_get_convolution_geometry(layer))
        )
        self.up = create_up(rank, len(layer.weight), bias=False)
        nn.init.zeros_(self.up.weight)
        self.hook = layer.register_forward_hook(lambda _, inputs, output: output + self.up(self.down(inputs[0])))


def attach_adapters(body: nn.Module, rank: int, size: Size) -> None:
    """Freeze `body`, which takes images of `size` on the CPU, and give each of its dense layers an adapter."""
    layers = _list_adaptable_layers(body, size)
    if not layers:
        raise InputError("The model has no plain linear layer or convolution to adapt. Use --mode finetune.")
    body.requires_grad_(False)
    for layer in layers:
        layer.add_module("adapter", LowRankAdapter(layer, rank))


@torch.no_grad()
def merge_adapters(body: nn.Module) -> None:
    """Add each adapter in `body` to its layer's weight, and remove it."""
    for layer in list(body.modules()):
        if isinstance(adapter := getattr(layer, "adapter", None), LowRankAdapter):
            assert isinstance(layer.weight, Tensor)
            layer.weight += torch.tensordot(adapter.up.weight.flatten(1), adapter.down.weight, 1)
            adapter.hook.remove()
            del layer.adapter


@torch.no_grad()
def _list_adaptable_layers(body: nn.Module, size: Size) -> list[nn.Linear | nn.Conv2d]:
    """Return the dense layers that a pass calls. Some models read a layer's weight instead, which skips its hooks."""
    called: dict[nn.Linear | nn.Conv2d, None] = {}
    with ExitStack() as hooks:
        for layer in body.modules():
            # A subclass may transform its weight, and then a merged adapter would change the output.
            if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1):
                hooks.enter_context(layer.register_forward_hook(lambda layer, *_: called.setdefault(layer)))
        body.eval()(torch.zeros(1, 3, *size))
    return list(called)


def _get_convolution_geometry(layer: nn.Conv2d) -> dict:
    return {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode")}
