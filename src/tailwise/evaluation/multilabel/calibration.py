"""Platt scaling for each label, shrunk towards a fit that all labels share, which a rare label then inherits."""

import numpy as np

from tailwise.evaluation.calibration import Calibration, minimize_by_newton

_SHARED_REGULARIZATION = np.array([0.5, 0.5, 0.1])
"""The L2 penalties on the shared scale, residual prior and bias."""
_LABEL_REGULARIZATION = np.array([8.0, 1.0])
"""The L2 penalties on a label's relative scale and bias: standard deviations of 0.35 and 1."""
_MIN_SCALE = 0.01
_MAX_FITTED_LOGITS = 2_000_000
_MAX_STACKED_LOGITS = 500_000


def compute_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    """The logistic function, without overflow. Importing SciPy's would slow the start of `predict`."""
    return np.exp(-np.logaddexp(0, -log_odds))


def compute_log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """Return log(p / (1 − p)) from log p."""
    return log_probabilities - np.log(-np.expm1(log_probabilities))


def estimate_frequencies(targets: np.ndarray) -> np.ndarray:
    """Return each label's fraction of positives. An absent outcome counts as half an image."""
    positive_counts, negative_counts = (np.maximum((targets == value).sum(0), 0.5) for value in (1, 0))
    return positive_counts / (positive_counts + negative_counts)


def fit_label_calibration(
    logits: np.ndarray, targets: np.ndarray, train_frequencies: np.ndarray, expected_residual_prior: float
) -> Calibration:
    """Fit the map from held-out `logits`, (examples, labels), to each label's log likelihood ratio."""
    train_log_odds = compute_log_odds(np.log(train_frequencies))
    held_out_log_odds = compute_log_odds(np.log(estimate_frequencies(targets)))
    max_count = _MAX_FITTED_LOGITS // logits.shape[1] // 3
    entries = [_select_entries(*columns, max_count) for columns in zip(logits.T, targets.T, strict=True)]
    values, outcomes, weights = map(np.concatenate, zip(*entries, strict=True))
    labels = np.repeat(np.arange(len(entries)), [len(entry[0]) for entry in entries])
    terms = np.column_stack([values, -train_log_odds[labels], np.ones(len(values))])
    initial = np.array([1, expected_residual_prior, 0])
    scale, residual_prior, bias = _fit_logistic_regression(
        terms, held_out_log_odds[labels], outcomes, weights, initial, _SHARED_REGULARIZATION
    )[0]
    shared_biases = bias - residual_prior * train_log_odds
    scales, biases = [], []
    for index, (values, outcomes, weights) in enumerate(entries):
        # The scale pivots on the shared decision boundary, where the data decide the bias.
        shared_log_odds = scale * values + shared_biases[index] + held_out_log_odds[index]
        terms = np.column_stack([shared_log_odds, np.ones(len(values))])
        factor, shift = _fit_logistic_regression(
            terms, 0, outcomes, weights, np.array([1.0, 0]), _LABEL_REGULARIZATION
        )[0]
        scales.append(float(factor))
        biases.append(float(factor * shared_biases[index] + (factor - 1) * held_out_log_odds[index] + shift))
    return Calibration(float(1 / scale), 0.0, scales, biases)


def fit_label_stacking_weights(member_logits: list[np.ndarray], targets: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit positive weights for a sum of several models' logits. Return them and the mean log loss."""
    stride, member_count = -(-targets.size // _MAX_STACKED_LOGITS), len(member_logits)
    is_sampled = np.arange(len(targets))[:, None] % stride == 0
    rows, labels = np.nonzero((targets == 1) | ((targets == 0) & is_sampled))
    frequencies, outcomes = estimate_frequencies(targets), targets[rows, labels]
    # A label counts by the square root of its size.
    weights = np.where(outcomes, 1, stride) * np.sqrt(frequencies.mean() / frequencies[labels])
    log_odds = compute_log_odds(np.log(frequencies))[labels]
    terms = np.column_stack([*(logits[rows, labels] for logits in member_logits), log_odds, np.ones(len(rows))])
    initial = np.append(np.full(member_count, 1 / member_count), [1, 0])
    regularization = np.full(len(initial), _SHARED_REGULARIZATION[0])
    parameters, loss = _fit_logistic_regression(terms, 0, outcomes, weights, initial, regularization, member_count)
    return parameters[:member_count], loss / len(targets)


def _select_entries(logits: np.ndarray, targets: np.ndarray, max_count: int) -> tuple[np.ndarray, ...]:
    """Return the logits, outcomes and weights of a sample of one label's certain entries.

    The positives, the highest negatives and the other negatives each give up to `max_count`.
    """
    negatives = np.sort(logits[targets == 0])
    strata = (np.sort(logits[targets == 1]), negatives[-max_count:], negatives[:-max_count])
    strides = [max(1, -(-len(stratum) // max_count)) for stratum in strata]
    samples = [stratum[stride // 2 :: stride] for stratum, stride in zip(strata, strides, strict=True)]
    sizes = list(map(len, samples))
    return np.concatenate(samples, dtype=float), np.repeat([1, 0, 0], sizes), np.repeat(strides, sizes)


def _fit_logistic_regression(
    terms: np.ndarray,
    offsets: np.ndarray | float,
    outcomes: np.ndarray,
    weights: np.ndarray,
    initial: np.ndarray,
    regularization: np.ndarray,
    positive_count: int = 1,
) -> tuple[np.ndarray, float]:
    """Return the coefficients of `terms` (entries, parameters), penalised towards `initial`, and the loss.

    The first `positive_count` coefficients are positive.
    """

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_odds = terms @ parameters + offsets
        penalty = regularization @ (parameters - initial) ** 2 / 2
        return penalty + weights @ (np.logaddexp(0, log_odds) - outcomes * log_odds), log_odds

    def compute_derivatives(parameters: np.ndarray, log_odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = compute_sigmoid(log_odds)
        gradient = (weights * (probabilities - outcomes)) @ terms + regularization * (parameters - initial)
        return gradient, (terms.T * (weights * probabilities * (1 - probabilities))) @ terms + np.diag(regularization)

    lower_bounds = np.where(np.arange(len(initial)) < positive_count, _MIN_SCALE, -np.inf)
    return minimize_by_newton(compute_loss, compute_derivatives, initial, lower_bounds)
