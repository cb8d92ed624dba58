"""Long-tail methods as data: each is a configuration of one loss, one sampler and one schedule."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from tailwise.utils.errors import InputError, check_choice

LDAM_SCALE = 30.0


@dataclass(frozen=True, kw_only=True)
class Method:
    """The configuration of a long-tail method. The defaults give cross-entropy on α·o.

    In the fields, n_j is the number of training examples of class j, and k is the true class.

    Examples:
        >>> Method(sampling_power=0.5, tau=0.5) == METHODS["sqrt-logit-adjust"]
        True
    """

    sampling_power: float = 1.0
    """Class j is drawn with probability proportional to n_j ** sampling_power. 0 balances the classes."""
    undersample: bool = False
    """If true, one pass of the sampler draws min(n_j) examples of each class."""
    weight_power: float = 0.0
    """The loss weight of an example is proportional to n_k ** -weight_power."""
    beta: float | Literal["auto"] = 1.0
    """Below 1, weights use the effective number (1 − β^n) / (1 − β) for n. "auto" is 1 − 1/(all examples)."""
    focal_gamma: float = 0.0
    """The loss of an example is multiplied by (1 − p_k) ** focal_gamma."""
    tau: float = 0.0
    """The loss is computed on α·o + tau·log(prior)."""
    tau_after: float = 0.0
    """tau_after·log(prior) is subtracted from the logits after training."""
    margin: float = 0.0
    """The LDAM margin of the smallest class. Class k has margin·(min(n_j) / n_k) ** 0.25."""
    scale_gamma: float = 0.0
    """Output j is multiplied by (n_j / max(n_j)) ** scale_gamma."""
    defer: float = 0.0
    """The fraction of the epochs after which resampling and class weights are activated."""
    mixup: float = 0.0
    """Pairs of examples are interpolated with a ratio drawn from Beta(mixup, mixup)."""
    retrain_epochs: int = 0
    """After training, the head alone is retrained for this many epochs with class-balanced sampling."""
    tau_norm: float | Literal["auto"] = 0.0
    """After training, each class's weights are divided by norm ** tau_norm. "auto" selects it on held-out data."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            maximum = 1 if name in ("beta", "defer") else 1000
            if value == "auto" and name in ("beta", "tau_norm"):
                continue
            if not isinstance(value, int | float) or not 0 <= value <= maximum:
                raise InputError(f"{name} must be a number from 0 to {maximum}, got {value!r}.")

    @property
    def is_single_stage(self) -> bool:
        """Whether the method minimizes one fixed loss, so that a convex solver can fit a linear head."""
        has_stages = self.defer or self.mixup or self.retrain_epochs or self.tau_norm
        return not (has_stages or self.margin or self.undersample)

    @property
    def residual_prior(self) -> float:
        """The expected coefficient of log(prior) in the trained logits: 1 for plain training, 0 if it is removed."""
        if self.retrain_epochs or self.tau_norm:
            return 0.0
        return self.sampling_power - self.weight_power - self.tau - self.tau_after


METHODS = {
    "plain": Method(),
    "oversample": Method(sampling_power=0),
    "undersample": Method(sampling_power=0, undersample=True),
    "sqrt-sample": Method(sampling_power=0.5),
    "reweight": Method(weight_power=1),
    "effective-number": Method(weight_power=1, beta="auto"),
    "focal": Method(focal_gamma=2),
    "logit-adjust": Method(tau=1),
    "logit-adjust-after": Method(tau_after=1),
    "ldam": Method(margin=0.5),
    "vector-scaling": Method(scale_gamma=0.3, tau=1),
    "deferred-reweight": Method(weight_power=1, beta="auto", defer=0.8),
    "deferred-resample": Method(sampling_power=0, defer=0.8),
    "ldam-drw": Method(margin=0.5, weight_power=1, beta="auto", defer=0.8),
    "mixup": Method(mixup=0.2),
    "retrain-classifier": Method(retrain_epochs=10),
    "tau-norm": Method(tau_norm="auto"),
    "sqrt-logit-adjust": Method(sampling_power=0.5, tau=0.5),
}


def get_method(method: str | Method, **overrides: Any) -> Method:
    """Look up a method by name, or take a `Method`, and override the given fields."""
    if not isinstance(method, Method):
        check_choice("method", method, METHODS)
        method = METHODS[method]
    for name in overrides:
        check_choice("method option", name, vars(method))
    return replace(method, **overrides)
