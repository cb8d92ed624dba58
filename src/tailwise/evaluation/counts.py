"""Class counts of unlabelled images, estimated from calibrated likelihoods.

The images are a mixture of the classes, and the class mix has a Dirichlet prior. Expectation maximisation (EM) gives
the estimates, under a prior whose strength is fitted to the batch. Parallel Gibbs chains give the intervals, under a
weak prior, and each chain has its own calibration error, drawn from the held-out images.

A multiclass run is one problem with all of its classes. A multi-label run is one two-class problem for each label.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tailwise.evaluation.calibration import log_softmax

_WEAK_PRIOR = (0.5, 0.5)
"""A prior's number of images per class: those spread evenly, and those spread in the expected mix."""
_CANDIDATE_PRIORS = tuple(itertools.product((0.1, 0.3, 1, 3, 10), (0, 0.3, 1, 3, 10)))
_MAX_EM_STEPS = 100
_EM_TOLERANCE = 0.003
"""Of the change of a count in one step, relative to its square root."""
_SMOOTHING_SHARE = 0.05
_CHAIN_COUNT = 200
_GIBBS_STEPS = 40
_BURN_IN_STEPS = 25
_MAX_SAMPLED_IMAGES = 2000
_MAX_SAMPLED_CELLS = 200_000
_INTERVAL_QUANTILES = (0.025, 0.975)

type ChunkReader = Callable[[], Iterable[np.ndarray]]
"""Each call yields all likelihoods again, in chunks of (images, problems, classes)."""


class HeldOutProblem(NamedTuple):
    """Labelled likelihoods of one problem. Images with the same group are not independent."""

    likelihoods: np.ndarray
    """(images, classes)."""
    labels: np.ndarray
    groups: np.ndarray


def fit_class_mix(read_chunks: ChunkReader, expected_mix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the class mix and the expected counts under it, both (problems, classes) as `expected_mix` is."""
    weak_prior = _compute_prior_counts(expected_mix, *_WEAK_PRIOR)
    counts = _maximize_posterior(read_chunks, weak_prior, np.zeros(expected_mix.shape))[1]
    return _maximize_posterior(read_chunks, _fit_prior_counts(counts, expected_mix), counts)


def compute_count_intervals(
    read_chunks: ChunkReader,
    expected_mix: np.ndarray,
    mix: np.ndarray,
    counts: np.ndarray,
    held_out: Sequence[HeldOutProblem],
) -> np.ndarray:
    """Return (2, problems, classes): whole-number 95% intervals for the `mix` and `counts` of `fit_class_mix`."""
    generator, image_count, bounds = np.random.default_rng(0), round(counts[0].sum()), []
    if not image_count:
        return np.zeros((2, *mix.shape))
    prior_counts = _compute_prior_counts(expected_mix, *_WEAK_PRIOR)
    for index, sample in enumerate(_sample_images(read_chunks, mix, counts, generator)):
        # A class whose estimate is near 0 would otherwise get no error, although an error may have put it there.
        smoothed_mix = _normalize_rows(mix[index] + _SMOOTHING_SHARE * _normalize_rows(prior_counts[index]))
        errors = _draw_calibration_errors(held_out[index], smoothed_mix, generator)
        draws = _run_chains(*sample, mix[index], counts[index], prior_counts[index], errors, generator)
        bounds.append(np.quantile(draws, _INTERVAL_QUANTILES, (0, 2)))
    low, high = np.stack(bounds, 1)
    estimates = counts.round(2)
    return np.array([np.floor(np.minimum(low, estimates)), np.ceil(np.maximum(high, estimates))]).clip(max=image_count)


def _maximize_posterior(
    read_chunks: ChunkReader, prior_counts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Run EM from the initial `counts`, and return the mix and the counts."""
    for _ in range(_MAX_EM_STEPS):
        mix, previous = _normalize_rows(counts + prior_counts), counts
        counts = np.zeros(mix.shape)
        for chunk in read_chunks():
            counts += mix * np.einsum("ipc,ip->pc", chunk, 1 / np.einsum("ipc,pc->ip", chunk, mix))
        if (np.abs(counts - previous) < _EM_TOLERANCE * np.sqrt(counts + 1)).all():
            break
    return mix, counts


def _compute_prior_counts(expected_mix: np.ndarray, even_count: float, expected_count: float) -> np.ndarray:
    return even_count + expected_count * expected_mix.shape[-1] * expected_mix


def _fit_prior_counts(counts: np.ndarray, expected_mix: np.ndarray) -> np.ndarray:
    """Return the geometric mean of the candidate priors, weighted by their marginal likelihoods for `counts`."""
    log_gamma = np.vectorize(math.lgamma)
    candidates = np.array([_compute_prior_counts(expected_mix, *prior) for prior in _CANDIDATE_PRIORS])
    totals = candidates.sum(2)
    log_likelihoods = (log_gamma(candidates + counts) - log_gamma(candidates)).sum(2)
    log_likelihoods += log_gamma(totals) - log_gamma(totals + counts.sum(1))
    return np.exp(np.einsum("pk,kpc->pc", np.exp(log_softmax(log_likelihoods.T)), np.log(candidates)))


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    return values / values.sum(-1, keepdims=True)


def _sample_images(
    read_chunks: ChunkReader, mix: np.ndarray, counts: np.ndarray, generator: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return for each problem a bounded sample of likelihoods, spread evenly over the classes, and its weights."""
    class_count = mix.shape[1]
    sample_size = min(_MAX_SAMPLED_IMAGES, max(_MAX_SAMPLED_CELLS // class_count, 200))
    likelihoods, weights = ([list[np.ndarray]() for _ in mix] for _ in range(2))
    for chunk in read_chunks():
        rates = sample_size / class_count * (_normalize_rows(chunk * mix) / (counts + 1)).sum(2)
        rates = np.minimum(rates + sample_size / counts[0].sum(), 1)
        for index, is_sampled in enumerate((generator.random(rates.shape) < rates).T):
            likelihoods[index].append(chunk[is_sampled, index])
            weights[index].append(1 / rates[is_sampled, index])
    return [(np.concatenate(first), np.concatenate(second)) for first, second in zip(likelihoods, weights, strict=True)]


def _draw_calibration_errors(held_out: HeldOutProblem, mix: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return (classes, chains): plausible errors in each class's mean probability, at the class `mix`."""
    likelihoods, labels, groups = held_out
    class_count, class_sizes = len(mix), np.bincount(labels, minlength=len(mix))
    weights = (mix / np.maximum(class_sizes, 1))[labels, None]
    contributions = weights * _normalize_rows(likelihoods * mix)
    present_classes, class_indices = np.unique(labels, return_inverse=True)
    class_sums = np.zeros((len(present_classes), class_count))
    np.add.at(class_sums, class_indices, contributions)
    # Three terms: a cluster bootstrap of the held-out images, the error that they show, and one unseen mistake.
    group_indices = np.unique(groups, return_inverse=True)[1]
    multipliers = generator.standard_normal((group_indices.max(initial=0) + 1, _CHAIN_COUNT), np.float32)
    residuals = contributions - class_sums[class_indices] / class_sizes[labels, None]
    errors = residuals.T @ multipliers[group_indices]
    errors += (mix * (class_sizes > 0) - class_sums.sum(0))[:, None] * generator.standard_normal(_CHAIN_COUNT)
    mistakes = mix / (class_sizes + 2)
    deviations = np.sqrt(mistakes**2 + (mistakes**2).sum() / class_count**2)
    errors += deviations[:, None] * generator.standard_normal(errors.shape)
    return errors


def _run_chains(
    likelihoods: np.ndarray,
    weights: np.ndarray,
    mix: np.ndarray,
    counts: np.ndarray,
    prior_counts: np.ndarray,
    errors: np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Return (steps, classes, chains) of sampled counts. `errors`, (classes, chains), shift the expected shares.

    A count is a sum of Bernoulli variables, and is drawn from the binomial with the same mean and variance.
    """
    weighted = (likelihoods * weights[:, None]).T.astype(np.float32)
    weighted_squares, image_count = weighted * likelihoods.T, counts.sum()
    sampled_counts = weights @ _normalize_rows(likelihoods * mix)
    corrections = ((counts + 1e-6) / (sampled_counts + 1e-6))[:, None] / image_count
    mixes, draws = np.repeat(mix[:, None], errors.shape[1], 1), []
    for _ in range(_GIBBS_STEPS):
        inverses = 1 / (likelihoods @ mixes.astype(np.float32))
        sums, square_sums = mixes * (weighted @ inverses), mixes**2 * (weighted_squares @ inverses**2)
        means = image_count * _normalize_rows((sums * corrections + errors).clip(min=1e-12).T).T
        trial_counts = np.maximum(np.round(means * (sums / (square_sums + 1e-30)).clip(1, 1e6)), 1)
        rates = means / trial_counts
        draws.append(generator.binomial(trial_counts.astype(np.int64), rates.clip(max=1)) * rates.clip(min=1))
        mixes = _normalize_rows(generator.gamma(draws[-1] + prior_counts[:, None]).T).T.clip(min=1e-12)
    return np.array(draws[_BURN_IN_STEPS:])
