"""Output layer multiplication for independent binary labels. This form is Tailwise's extension, not the paper's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.losses.olm import REDUCTIONS, compute_olm_logits
from tailwise.losses.per_class import PerClassValues, convert_per_class_values
from tailwise.utils.errors import InputError, check_alpha, check_choice


def olm_binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    alpha: float = 2.0,
    *,
    positive_counts: PerClassValues | float | None = None,
    sample_count: float | None = None,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Compute the binary cross-entropy of the outputs multiplied by α.

    It replaces `F.binary_cross_entropy_with_logits`. For an output o, a target y and the label's frequency π:

        z = α·o
        z = α·o + log(π / (1 − π))    with positive_counts
        loss = −y·log sigmoid(z) − (1 − y)·log sigmoid(−z)

    Args:
        input: The model's outputs o, of any shape. With several counts it is (N, L) or (N, L, d1, ...), for L labels.
        target: Targets from 0 to 1, in the shape of `input`.
        alpha: The multiplier α, positive and finite. 1 gives plain binary cross-entropy.
        positive_counts: Positive training examples, or pixels, per label: shape (L,), or one number for all outputs.
        sample_count: The number of training examples, or pixels, so that π = positive_counts / sample_count.
        weight: As in PyTorch: a factor on each element's loss, broadcast to `input`.
        pos_weight: As in PyTorch: a factor on the loss of positive targets, broadcast to `input`.
        reduction: "mean", "sum" or "none".

    Returns:
        A scalar, or with reduction="none" the shape of `input`. Half-precision input gives a float32 loss.

    Examples:
        >>> round(olm_binary_cross_entropy(torch.tensor([1.0]), torch.tensor([1.0]), alpha=2.0).item(), 4)
        0.1269
    """
    log_odds = _compute_prior_log_odds(positive_counts, sample_count)
    return _compute_loss(input, target, check_alpha(alpha), log_odds, weight, pos_weight, reduction)


class OLMBinaryLoss(nn.Module):
    """The binary cross-entropy of the outputs multiplied by α, as a module. It replaces `nn.BCEWithLogitsLoss`.

    Call it with `input` and `target`. The formula, the arguments and the result are those of
    `olm_binary_cross_entropy`.

    Examples:
        >>> criterion = OLMBinaryLoss(alpha=2.0, positive_counts=[100], sample_count=1000)
        >>> round(criterion(torch.zeros(1, 1), torch.ones(1, 1)).item(), 4)
        2.3026
    """

    weight: Tensor | None
    pos_weight: Tensor | None
    log_odds: Tensor | None

    def __init__(
        self,
        alpha: float = 2.0,
        *,
        positive_counts: PerClassValues | float | None = None,
        sample_count: float | None = None,
        weight: Tensor | None = None,
        pos_weight: Tensor | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        check_choice("reduction", reduction, REDUCTIONS)
        self.alpha, self.reduction = check_alpha(alpha), reduction
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)
        # Not persistent, so that the checkpoint of a module that contained nn.BCEWithLogitsLoss still loads.
        self.register_buffer("log_odds", _compute_prior_log_odds(positive_counts, sample_count), persistent=False)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss of outputs (N, L, ...) for targets of the same shape."""
        return _compute_loss(input, target, self.alpha, self.log_odds, self.weight, self.pos_weight, self.reduction)

    def extra_repr(self) -> str:
        """Show α in the module's repr."""
        return f"alpha={self.alpha:g}"


def _compute_prior_log_odds(
    positive_counts: PerClassValues | float | None, sample_count: float | None
) -> Tensor | None:
    """Compute log(π / (1 − π)), shape (L,). It is 0 for a label without positives or without negatives.

    Such a label has no finite prior to remove, and any guess would make it the most favoured one at inference.
    """
    if positive_counts is None and sample_count is None:
        return None
    if positive_counts is None or sample_count is None:
        raise InputError(f"positive_counts and sample_count go together, got {positive_counts} and {sample_count}.")
    is_scalar = isinstance(positive_counts, int | float) or getattr(positive_counts, "ndim", 1) == 0
    positives = convert_per_class_values([positive_counts] if is_scalar else positive_counts, "positive_counts")
    negatives = sample_count - positives
    if not torch.compiler.is_compiling() and not (negatives >= 0).all():
        raise InputError(f"sample_count must be at least the largest count, {positives.max():g}, got {sample_count}.")
    return (positives / negatives).log().nan_to_num(posinf=0, neginf=0)


def _compute_loss(
    input: Tensor,
    target: Tensor,
    alpha: float,
    log_odds: Tensor | None,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: str,
) -> Tensor:
    if log_odds is not None and len(log_odds) == 1:
        logits = compute_olm_logits(input, alpha) + log_odds.to(input.device)[0]
    else:
        logits = compute_olm_logits(input, alpha, log_odds)
    return F.binary_cross_entropy_with_logits(
        logits, target.to(logits.dtype), weight, reduction=reduction, pos_weight=pos_weight
    )
