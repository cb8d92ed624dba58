"""Output layer multiplication as a loss (Yang et al., 2020, doi:10.1007/s11063-020-10366-w)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.losses.per_class import (
    PerClassValues,
    broadcast_to_outputs,
    compute_log_prior,
    convert_per_class_values,
    upcast_half_precision,
)
from tailwise.utils.errors import check_alpha, check_choice

REDUCTIONS = ("mean", "sum", "none")


def compute_olm_logits(outputs: Tensor, alpha: float, offset: Tensor | None = None) -> Tensor:
    """Compute α·outputs + offset, for outputs (N, C, ...) and an offset (C,), in at least float32."""
    outputs = upcast_half_precision(outputs)
    if offset is None:
        # A Python scalar would be converted to a tensor twice, in the forward and in the backward pass.
        return outputs * torch.scalar_tensor(alpha, dtype=outputs.dtype)
    return torch.add(broadcast_to_outputs(offset, outputs), outputs, alpha=alpha)


def olm_cross_entropy(
    input: Tensor,
    target: Tensor,
    alpha: float = 2.0,
    *,
    class_counts: PerClassValues | None = None,
    weight: PerClassValues | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the cross-entropy of the outputs multiplied by α. It replaces `F.cross_entropy`.

    For outputs o, true class k and class frequencies π:

        loss = −log softmax(α·o)[k]
        loss = −log softmax(α·o + log π)[k]    with class_counts

    Args:
        input: The model's outputs o, shape (C,), (N, C) or (N, C, d1, ...).
        target: Class indices, shape (), (N,) or (N, d1, ...); or class probabilities, in the shape of `input`.
        alpha: The multiplier α, positive and finite. 1 gives plain cross-entropy.
        class_counts: Training examples per class, shape (C,), or a mapping or pandas Series keyed by class index.
        weight: Loss weight per class, in the same forms as `class_counts`.
        ignore_index: The target value that contributes no loss.
        reduction: "mean", "sum" or "none".
        label_smoothing: The probability mass, from 0 to 1, that is spread uniformly over the classes.

    Returns:
        A scalar, or with reduction="none" shape (N, d1, ...). Half-precision input gives a float32 loss.

    Examples:
        >>> round(olm_cross_entropy(torch.tensor([[1.0, 0.0]]), torch.tensor([0]), alpha=2.0).item(), 4)
        0.1269
    """
    log_prior = None if class_counts is None else compute_log_prior(class_counts)
    logits = compute_olm_logits(input, check_alpha(alpha), log_prior)
    return _compute_cross_entropy(logits, target, _convert_weight(weight), ignore_index, reduction, label_smoothing)


class OLMLoss(nn.Module):
    """The cross-entropy of the outputs multiplied by α, as a module. It replaces `nn.CrossEntropyLoss`.

    For outputs o, true class k and class frequencies π:

        loss = −log softmax(α·o)[k]
        loss = −log softmax(α·o + log π)[k]    with class_counts

    Call it with `input` and `target`. Their shapes and the result are those of `olm_cross_entropy`.

    Args:
        alpha: The multiplier α, positive and finite. 1 gives plain cross-entropy.
        class_counts: Training examples per class, shape (C,), or a mapping or pandas Series keyed by class index.
        weight: Loss weight per class, in the same forms as `class_counts`.
        ignore_index: The target value that contributes no loss.
        reduction: "mean", "sum" or "none".
        label_smoothing: The probability mass, from 0 to 1, that is spread uniformly over the classes.

    Examples:
        >>> criterion = OLMLoss(alpha=2.0, class_counts=[900, 100])
        >>> round(criterion(torch.zeros(1, 2), torch.tensor([1])).item(), 4)
        2.3026
    """

    weight: Tensor | None
    log_prior: Tensor | None

    def __init__(
        self,
        alpha: float = 2.0,
        *,
        class_counts: PerClassValues | None = None,
        weight: PerClassValues | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.alpha = check_alpha(alpha)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.register_buffer("weight", _convert_weight(weight))
        # Not persistent, so that the checkpoint of a module that contained nn.CrossEntropyLoss still loads.
        log_prior = None if class_counts is None else compute_log_prior(class_counts)
        self.register_buffer("log_prior", log_prior, persistent=False)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss of outputs (N, C, ...) for class indices (N, ...) or class probabilities (N, C, ...)."""
        logits = compute_olm_logits(input, self.alpha, self.log_prior)
        return _compute_cross_entropy(
            logits, target, self.weight, self.ignore_index, self.reduction, self.label_smoothing
        )

    def extra_repr(self) -> str:
        """Show α in the module's repr."""
        return f"alpha={self.alpha:g}"


def _convert_weight(weight: PerClassValues | None) -> Tensor | None:
    """Convert class weights to a tensor. A tensor is passed through, which avoids a device synchronization."""
    return weight if weight is None or isinstance(weight, Tensor) else convert_per_class_values(weight, "weight")


def _compute_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, reduction: str, label_smoothing: float
) -> Tensor:
    weight = None if weight is None else broadcast_to_outputs(weight, logits).flatten()
    return F.cross_entropy(
        logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
