"""Confidence intervals that stay valid for few examples, for weighted examples, and for correlated groups."""

import numpy as np
from scipy.special import betaincinv

type Numbers = np.ndarray | float


def compute_upper_bound(successes: Numbers, trials: Numbers, confidence: float) -> np.ndarray:
    """Return the one-sided Clopper–Pearson upper bound of a proportion. The counts may be fractional."""
    failures = np.asarray(trials, float) - successes
    return np.where(failures > 1e-9, betaincinv(np.add(successes, 1), np.maximum(failures, 1e-9), confidence), 1.0)


def compute_proportion_interval(proportions: Numbers, sample_sizes: Numbers) -> np.ndarray:
    """Return 95% Clopper–Pearson intervals, with (low, high) on a new last axis. A size of 0 gives (0, 1)."""
    successes = np.nan_to_num(proportions) * sample_sizes
    low = 1 - compute_upper_bound(sample_sizes - successes, sample_sizes, 0.975)
    return np.stack([low, compute_upper_bound(successes, sample_sizes, 0.975)], axis=-1)


def compute_mean_interval(values: np.ndarray, intervals: np.ndarray, variance_inflation: float = 1) -> list[float]:
    """Return the interval of a mean from its terms' intervals, whose half-widths add in quadrature (MOVER)."""
    half_widths = np.sqrt(variance_inflation * ((intervals - values[:, None]) ** 2).sum(0)) / len(values)
    return np.clip(values.mean() + half_widths * (-1, 1), 0, 1).tolist()


def compute_mean_standard_error(successes: np.ndarray, trials: np.ndarray) -> float:
    """Return the standard error of the mean of the proportions with trials. Laplace smoothing keeps it above zero."""
    successes, trials = successes[trials > 0], trials[trials > 0]
    proportions = (successes + 1) / (trials + 2)
    return float(np.sqrt((proportions * (1 - proportions) / trials).sum()) / len(trials)) if len(trials) else 1.0


def count_independent_units(weights: np.ndarray, groups: np.ndarray) -> float:
    """Return Kish's effective sample size, for the worst case that the examples of a group all behave alike."""
    group_weights = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
    return float(group_weights.sum() ** 2 / (group_weights**2).sum()) if len(weights) else 0.0


def estimate_proportions(
    keys: np.ndarray, is_success: np.ndarray, weights: np.ndarray, groups: np.ndarray, key_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted success rate for each key, NaN without examples, and its 95% interval.

    The effective sample size comes from the cluster-robust variance over `groups`. It is shrunk towards the number
    of groups, since a few groups without a failure cannot show that failures are independent.
    """
    totals = np.bincount(keys, weights, key_count)
    rates = divide_or_nan(np.bincount(keys, weights * is_success, key_count), totals)
    fractions = weights / totals[keys]
    cells, cell_indices = np.unique(groups.astype(np.int64) * key_count + keys, return_inverse=True)

    def sum_squared_group_totals(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells % key_count, np.bincount(cell_indices, values) ** 2, key_count)

    example_counts = divide_or_nan(np.ones(key_count), np.bincount(keys, fractions**2, key_count))
    group_counts = divide_or_nan(np.ones(key_count), sum_squared_group_totals(fractions))
    variances = sum_squared_group_totals(fractions * (is_success - rates[keys]))
    variances = variances * group_counts / np.maximum(group_counts - 1, 1e-9)
    sizes = (rates * (1 - rates) + 1 / group_counts) / (variances + 1 / group_counts**2)
    return rates, compute_proportion_interval(rates, np.nan_to_num(np.clip(sizes, group_counts, example_counts)))


def estimate_variance_inflation(labels: np.ndarray, is_correct: np.ndarray, groups: np.ndarray) -> float:
    """Return the factor, at least 1, by which groups that span classes raise the variance of the mean recall."""
    support = np.bincount(labels)[labels]
    residuals = (is_correct - np.bincount(labels, is_correct)[labels] / support) / support
    by_group, by_group_and_class = (
        (np.bincount(np.unique(keys, return_inverse=True)[1], residuals) ** 2).sum()
        for keys in (groups, groups.astype(np.int64) * (labels.max() + 1) + labels)
    )
    return float(max(1, by_group / max(by_group_and_class, 1e-30)))


def divide_or_nan(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Divide two vectors, with NaN where the denominator is not positive."""
    return np.divide(numerators, denominators, out=np.full(len(numerators), np.nan), where=denominators > 0)
