"""Output layer multiplication inside the model, for use with an unchanged loss."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tailwise.losses.olm import compute_olm_logits
from tailwise.losses.output_layers import OUTPUT_KEYS, find_output_layers, scale_layer
from tailwise.utils.errors import InputError, check_alpha


@dataclass
class _MultiplyHook:
    """A forward hook that multiplies the class outputs by α. Unlike a closure, it can be pickled."""

    alpha: float

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return compute_olm_logits(output, self.alpha)
        if isinstance(output, Mapping):
            if output.get("loss") is not None:
                raise InputError(
                    "The model computes its own loss, which alpha would not affect. Use olm_cross_entropy on its "
                    "logits; the transformers Trainer takes that as compute_loss_func."
                )
            multiplied: Any = copy.copy(output)
            keys = [key for key in OUTPUT_KEYS if key in output]
            for key in keys:
                multiplied[key] = compute_olm_logits(output[key], self.alpha)
            if keys:
                return multiplied
        if isinstance(output, tuple) and hasattr(output, "_fields"):
            logit_fields = {
                name: compute_olm_logits(value, self.alpha)
                for name, value in zip(output._fields, output, strict=True)
                if "logits" in name and value is not None
            }
            if logit_fields:
                return output._replace(**logit_fields)  # type: ignore[attr-defined]
        raise InputError(
            f"The model returned a {type(output).__name__} with no field that is known to contain the class outputs. "
            "Use OLMLoss on the class outputs instead."
        )


def multiply_output[Model: nn.Module](model: Model, alpha: float = 2.0) -> Model:
    """Return a shallow copy of a model that outputs α·model(x). Do not combine it with `OLMLoss`.

    α is not in the `state_dict`: call this again after loading weights, or call `fold` before saving.

    Args:
        model: An uncompiled module that returns class outputs (N, C, ...), as a tensor, under the key "logits",
            "out" or "aux" of a mapping, or in the "logits" fields of a named tuple.
        alpha: The multiplier α, positive and finite. It replaces the α of an earlier call.

    Returns:
        A module of the same type, which shares its parameters and its `state_dict` keys with `model`.

    Examples:
        >>> multiply_output(nn.Identity(), alpha=2.0)(torch.tensor([[1.0, -3.0]]))
        tensor([[ 2., -6.]])
    """
    hook = _MultiplyHook(check_alpha(alpha))
    if hasattr(model, "_orig_mod") or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"model is compiled ({type(model).__name__}). Call multiply_output before compiling it.")
    multiplied = _copy_without_hook(model)
    multiplied.register_forward_hook(hook)
    return multiplied


def fold[Model: nn.Module](model: Model) -> Model:
    """Move the α of a model from `multiply_output` into its output layers: W ← α·W and b ← α·b.

    Args:
        model: A result of `multiply_output`.

    Returns:
        A deep copy without the hook, which gives the same outputs in evaluation mode.

    Raises:
        InputError: The outputs are not proportional to the weights of linear or convolutional layers.

    Examples:
        >>> layer = nn.Linear(4, 3)
        >>> torch.equal(fold(multiply_output(layer, alpha=2.0)).weight, 2 * layer.weight)
        True
    """
    hooks = [hook for hook in model._forward_hooks.values() if isinstance(hook, _MultiplyHook)]
    if not hooks:
        raise InputError(f"model must come from multiply_output, got a {type(model).__name__} with no alpha.")
    folded = copy.deepcopy(_copy_without_hook(model))
    for layer in find_output_layers(folded):
        scale_layer(layer, hooks[0].alpha)
    return folded


def _copy_without_hook[Model: nn.Module](model: Model) -> Model:
    shallow_copy = copy.copy(model)
    shallow_copy._forward_hooks = OrderedDict(
        (key, hook) for key, hook in model._forward_hooks.items() if not isinstance(hook, _MultiplyHook)
    )
    return shallow_copy
