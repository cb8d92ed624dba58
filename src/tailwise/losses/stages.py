"""Components of long-tail methods outside the loss: mixup, post-hoc adjustments and the cosine head."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tailwise.losses.per_class import PerClassValues, broadcast_to_outputs, compute_log_prior, upcast_half_precision

Criterion = Callable[[Tensor, Tensor], Tensor]


def mixup(
    inputs: Tensor, target: Tensor, criterion: Criterion, strength: float = 0.2
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Interpolate each example with the previous one of a shuffled batch (Zhang et al., 2018).

    With λ drawn from Beta(strength, strength):

        mixed_i = λ·x_i + (1 − λ)·x_(i−1)
        loss = λ·criterion(o, y_i) + (1 − λ)·criterion(o, y_(i−1))

    Each label goes through `criterion` separately, so margins and class weights keep their meaning.

    Args:
        inputs: A floating-point batch x, shape (N, ...).
        target: Its labels y, shape (N, ...).
        criterion: A loss function of outputs and labels.
        strength: The parameter of the Beta distribution. 0 disables mixing.

    Returns:
        The mixed inputs, shape (N, ...), and a function from the model's outputs o to the loss.

    Examples:
        >>> mixed, compute_loss = mixup(torch.eye(2), torch.tensor([0, 1]), F.cross_entropy)
        >>> round(mixed.sum().item(), 4), round(compute_loss(torch.zeros(2, 2)).item(), 4)
        (2.0, 0.6931)
    """
    if not strength:
        return inputs, lambda outputs: criterion(outputs, target)
    mix_ratio = torch.distributions.Beta(strength, strength).sample().item()
    return torch.lerp(inputs.roll(1, 0), inputs, mix_ratio), build_mixup_loss(criterion, target, mix_ratio)


def build_mixup_loss(criterion: Criterion, target: Tensor, mix_ratio: float) -> Callable[[Tensor], Tensor]:
    """Build the loss function for inputs that are `mix_ratio` of example i and 1 − `mix_ratio` of example i − 1."""
    return lambda outputs: (
        mix_ratio * criterion(outputs, target) + (1 - mix_ratio) * criterion(outputs, target.roll(1, 0))
    )


def remove_prior(logits: Tensor, class_counts: PerClassValues, tau: float = 1.0) -> Tensor:
    """Apply post-hoc logit adjustment (Menon et al., 2021): logits − τ·log π, for class frequencies π.

    Args:
        logits: The logits α·o, not the outputs o. Shape (C,), (N, C) or (N, C, d1, ...).
        class_counts: Training examples per class, shape (C,), or a mapping or pandas Series keyed by class index.
        tau: The multiplier τ. 1 removes the whole prior.

    Returns:
        The adjusted logits, in the shape of `logits` and in at least float32.

    Examples:
        >>> logits = remove_prior(torch.tensor([[0.8, 0.2]]).log(), [900, 100])
        >>> [round(probability, 3) for probability in logits.softmax(1)[0].tolist()]
        [0.308, 0.692]
    """
    logits = upcast_half_precision(logits)
    return logits - tau * broadcast_to_outputs(compute_log_prior(class_counts), logits)


@torch.no_grad()
def tau_normalize(layer: nn.Linear, tau: float = 1.0) -> None:
    """Apply τ-normalization (Kang et al., 2020) in place: w_j ← w_j / ‖w_j‖^τ for each class j, and zero the bias.

    Args:
        layer: The last layer, with weights of shape (C, features).
        tau: The exponent τ. 1 gives unit norms, and 0 leaves the layer unchanged.

    Examples:
        >>> tau_normalize(layer := nn.Linear(4, 2))
        >>> [round(norm, 3) for norm in layer.weight.norm(dim=1).tolist()]
        [1.0, 1.0]
    """
    if tau:
        layer.weight /= layer.weight.norm(dim=1, keepdim=True).clamp_min(1e-12) ** tau
        if layer.bias is not None:
            layer.bias.zero_()


class CosineHead(nn.Linear):
    """A last layer that outputs cosine similarities: o_j = w_j·x / (‖w_j‖·‖x‖).

    It maps features (N, in_features) to outputs (N, out_features) in [−1, 1], so it needs an α of about 8 or more.

    Args:
        in_features: The feature dimension.
        out_features: The number of classes.

    Examples:
        >>> head = CosineHead(4, 3)
        >>> round(head(10 * head.weight)[0, 0].item(), 3)
        1.0
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        """Compute the cosine similarities (N, out_features) of features (N, in_features)."""
        return F.linear(F.normalize(input, dim=-1), F.normalize(self.weight, dim=-1))
