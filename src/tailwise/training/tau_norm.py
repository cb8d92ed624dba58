"""τ-normalization of the last layer (Kang et al., 2020), with τ chosen on held-out examples."""

from torch import nn

from tailwise.config.methods import Method
from tailwise.losses.stages import tau_normalize
from tailwise.models.devices import DistributedContext
from tailwise.models.network import Network
from tailwise.training.inputs import TrainingData, TrainingPlan
from tailwise.training.validation import compute_network_outputs

_AUTO_TAUS = (1.0, 0.75, 1.25, 0.5, 1.5, 0.25, 2.0)
"""Of equal scores the first wins, so these are ordered by distance from the published default of 1."""


def list_tau_candidates(method: Method) -> tuple[float, ...]:
    """Return the values of τ to compare: (0,) for a method without τ-normalization."""
    return _AUTO_TAUS if method.tau_norm == "auto" else (float(method.tau_norm),)


def normalize_network_head(
    network: Network, data: TrainingData, plan: TrainingPlan, context: DistributedContext
) -> float:
    """Normalize `network.head` in place with the τ of the best validation score, and return τ."""
    head, validation = network.head, data.validation
    assert isinstance(head, nn.Linear)
    trained_state = {name: value.clone() for name, value in head.state_dict().items()}

    def apply_tau(tau: float) -> None:
        head.load_state_dict(trained_state)
        tau_normalize(head, tau)

    def compute_score(tau: float) -> float:
        if not validation:
            return 0.0
        apply_tau(tau)
        logits = compute_network_outputs(network, validation, plan, context, approximate=True)[0]
        return data.task.compute_validation_score(validation.labels, logits)

    apply_tau(tau := max(list_tau_candidates(plan.method), key=compute_score))
    return tau
