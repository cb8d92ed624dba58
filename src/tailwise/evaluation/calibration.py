"""Calibration of logits: a temperature, and the removal of the training prior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

_REGULARIZATION = 0.5
"""The L2 penalty towards the initial values. It matters only where there are very few examples."""
_MAX_FITTED_LOGITS = 2_000_000
_MIN_MEMBER_WEIGHT = 1e-3
_MAX_NEWTON_STEPS = 50


@dataclass(frozen=True)
class Calibration:
    """The fitted parameters that map a model's logits to class log likelihoods."""

    temperature: float
    residual_prior: float
    """The multiple of the log training prior in logits ÷ temperature: 1 after plain training, 0 if removed."""
    scales: list[float] = field(default_factory=list)
    """Of a multi-label model: a factor on each label's logit."""
    biases: list[float] = field(default_factory=list)
    """Of a multi-label model: a term for each label, which includes the removal of its prior."""

    def compute_calibrated_logits(self, logits: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
        """Return log probabilities under a uniform prior, up to a constant per row. Shape: (examples, classes)."""
        log_prior = compute_log_frequencies(class_counts).astype(logits.dtype)
        scales, biases = np.array(self.scales or 1, logits.dtype), np.array(self.biases or 0, logits.dtype)
        return logits / (self.temperature / scales) + (biases - self.residual_prior * log_prior)


def compute_log_frequencies(counts: np.ndarray) -> np.ndarray:
    """Return log(counts / sum(counts)), finite also for a count of 0."""
    return np.log(np.maximum(counts / np.sum(counts), 1e-30))


def compute_log_prior(prior: str | Mapping[str, float], classes: Sequence[str], train_counts: np.ndarray) -> np.ndarray:
    """Return the log class mix for `prior`: "train", "uniform", or a share or count for each class name."""
    if isinstance(prior, str):
        return compute_log_frequencies(train_counts if prior == "train" else np.ones(len(classes)))
    return compute_log_frequencies(np.array([prior[name] for name in classes], float))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-softmax over the last axis. Importing SciPy's would add a fifth to the start-up time of `predict`."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compute_importance_weights(labels: np.ndarray, class_prior: np.ndarray) -> np.ndarray:
    """Return example weights with mean 1, under which `labels` have the class mix `class_prior`.

    A label past the end of `class_prior` is a class that the model lacks, and keeps the weight 1.
    """
    weights, is_known = np.ones(len(labels)), labels < len(class_prior)
    if is_known.any():
        known_labels = labels[is_known]
        ratios = np.maximum(class_prior[known_labels], 1e-30) / np.bincount(known_labels)[known_labels]
        weights[is_known] = ratios / ratios.mean()
    return weights


def fit_calibration(
    logits: np.ndarray, labels: np.ndarray, class_counts: np.ndarray, expected_residual_prior: float
) -> Calibration:
    """Fit the temperature and the residual prior to held-out `logits`, (examples, classes)."""
    if not len(labels):
        return Calibration(1.0, expected_residual_prior)
    weights, residual_prior, _ = fit_stacking_weights([logits], labels, class_counts, expected_residual_prior)
    return Calibration(float(1 / weights[0]), residual_prior)


def fit_stacking_weights(
    member_logits: list[np.ndarray], labels: np.ndarray, class_counts: np.ndarray, expected_residual_prior: float
) -> tuple[np.ndarray, float, float]:
    """Fit positive weights for a sum of several models' logits. Return them, the residual prior and the log loss.

    A class is weighted by the square root of its size, so that neither the large classes nor the noise of the
    small ones dominates.
    """
    # A class without held-out examples gets the target frequency of a single example.
    is_present = np.bincount(labels, minlength=len(class_counts)) > 0
    target_prior = np.sqrt(class_counts) / np.where(is_present, 1, np.maximum(class_counts, 2))
    stride = -(-len(labels) * len(class_counts) // _MAX_FITTED_LOGITS)
    labels, member_logits = labels[::stride], [logits[::stride] for logits in member_logits]
    weights, row_indices = compute_importance_weights(labels, target_prior), np.arange(len(labels))
    prior_term = np.broadcast_to(-compute_log_frequencies(class_counts), member_logits[0].shape)
    terms = np.stack([*member_logits, prior_term], -1, dtype=np.float32)  # (examples, classes, parameters)
    offset = compute_log_frequencies(target_prior).astype(np.float32)
    initial = np.append(np.full(len(member_logits), 1 / len(member_logits)), expected_residual_prior)
    lower_bounds = np.append(np.full(len(member_logits), _MIN_MEMBER_WEIGHT), -np.inf)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(terms @ parameters.astype(np.float32) + offset)
        penalty = _REGULARIZATION / 2 * ((parameters - initial) ** 2).sum()
        return penalty - weights @ log_probabilities[row_indices, labels], np.exp(log_probabilities)

    def compute_derivatives(parameters: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean_terms = np.matmul(probabilities[:, None], terms)[:, 0]
        gradient = weights @ (mean_terms - terms[row_indices, labels]) + _REGULARIZATION * (parameters - initial)
        deviations = (terms - mean_terms[:, None]) * np.sqrt(probabilities * weights[:, None])[..., None]
        deviations = deviations.reshape(-1, len(initial))
        return gradient, deviations.T @ deviations + _REGULARIZATION * np.eye(len(initial))

    parameters, loss = minimize_by_newton(compute_loss, compute_derivatives, initial, lower_bounds)
    return parameters[:-1], float(parameters[-1]), float(loss / len(labels))


def minimize_by_newton(
    compute_loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    compute_derivatives: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]],
    initial: np.ndarray,
    lower_bounds: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Minimise a convex loss of a few bounded parameters by projected Newton steps. Return them and the loss.

    `compute_loss` also returns an intermediate result, from which `compute_derivatives` gives gradient and Hessian.
    """
    parameters, (loss, intermediate) = initial, compute_loss(initial)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = compute_derivatives(parameters, intermediate)
        is_free = (parameters > lower_bounds) | (gradient < 0)
        step = np.zeros(len(initial))
        step[is_free] = np.linalg.solve(hessian[is_free][:, is_free], gradient[is_free])
        if gradient @ step < 1e-3:
            break
        for step_size in 0.5 ** np.arange(20):
            candidate = np.maximum(parameters - step_size * step, lower_bounds)
            if (result := compute_loss(candidate))[0] < loss:
                parameters, (loss, intermediate) = candidate, result
                break
        else:
            break
    return parameters, loss
