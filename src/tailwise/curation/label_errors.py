"""Ranking labelled images by the probability that their label is wrong.

The model behind out-of-fold logits was trained on the wrong labels too. So two further classifiers are fitted to the
embeddings with each image weighted by how far its label is trusted: class means under a shared covariance, and
nearest neighbours. Neither uses an image's own group. The three are stacked under a model of random label noise.
"""

from typing import NamedTuple

import numpy as np

from tailwise.artifacts.evaluator import Evaluator
from tailwise.evaluation.calibration import compute_log_frequencies, log_softmax
from tailwise.evaluation.multilabel.calibration import compute_sigmoid
from tailwise.evaluation.novelty import l2_normalize
from tailwise.tasks.base import Task

_RARITY_DISCOUNT = 1.2
"""The log odds of an error fall by this multiple of the log ratio by which the label's class is under average size.
A factor of 1 removes the class prior."""
_COVARIANCE_SHRINKAGE = 0.3
_NEIGHBOR_COUNT, _NEIGHBOR_SHARPNESS = 30, 15
_MAX_REFERENCE_COUNT = 10_000
_MAX_FITTED_LOGITS = 500_000
_MAX_SCORED_LOGITS = 50_000_000
"""Past this, the out-of-fold logits are used alone, to bound memory."""
_BLOCK_SIZE = 1024
_INITIAL_NOISE_LOG_ODDS = -3.0


class _Neighborhood(NamedTuple):
    """Whitened embeddings, and each one's nearest neighbours in other groups."""

    vectors: np.ndarray
    groups: np.ndarray
    indices: np.ndarray
    """(images, neighbours)."""
    weights: np.ndarray


def rank_label_errors(evaluator: Evaluator) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the misclassified images, the likeliest label error first, and their probabilities."""
    stored, task, class_count = evaluator.stored, evaluator.task, len(evaluator.classes)
    scores = stored.label_error_scores
    if not len(scores):
        scores = compute_label_error_scores(task, evaluator.outputs.logits, stored.labels, stored.groups)
    given, predicted = (task.expand_targets(labels, class_count) for labels in (stored.labels, evaluator.predicted))
    indices = np.flatnonzero(((given != predicted) & (given >= 0)).any(1) & ~np.isnan(scores))
    indices = indices[(-scores[indices]).argsort(kind="stable")]
    return indices, scores[indices]


def compute_label_error_scores(
    task: Task, logits: np.ndarray, targets: np.ndarray, groups: np.ndarray, embeddings: np.ndarray | None = None
) -> np.ndarray:
    """Return the probability that each image's label is wrong, from calibrated out-of-fold `logits`.

    `embeddings` must not have been trained on these labels. An image of a class that the model lacks gets 0. With
    several labels per image, the score is that of the most doubtful one.
    """
    class_count, scores = logits.shape[1], np.zeros(len(logits))
    is_known = task.select_known_images(targets, class_count)
    if not is_known.any():
        return scores
    logits, targets = logits[is_known].astype(np.float32), targets[is_known]
    problems = task.split_problems(logits, targets)
    trust, neighborhood = np.stack([_stack_logits([pair[0]], pair[1])[1] for pair in problems]), None
    if embeddings is not None and len(logits) > _NEIGHBOR_COUNT and logits.size <= _MAX_SCORED_LOGITS:
        strata = task.compute_strata(targets)
        neighborhood = _find_neighbors(embeddings[is_known], strata, groups[is_known], trust.min(0))
    log_odds = [
        _compute_error_log_odds(*pair, weights, neighborhood) for pair, weights in zip(problems, trust, strict=True)
    ]
    scores[is_known] = compute_sigmoid(np.max(log_odds, 0).astype(float))
    return scores


def _compute_error_log_odds(
    logits: np.ndarray, labels: np.ndarray, trust: np.ndarray, neighborhood: _Neighborhood | None
) -> np.ndarray:
    """Return the log odds that each label is wrong, with the penalty for being rare removed."""
    weights, class_count = trust * (labels >= 0), logits.shape[1]
    log_prior = compute_log_frequencies(np.bincount(labels.clip(0), weights, class_count) + 1)
    members = [logits]
    if neighborhood is not None:
        members += [
            _compute_class_mean_logits(neighborhood, labels.clip(0), weights, class_count),
            _compute_neighbor_logits(neighborhood, labels.clip(0), weights, log_prior),
        ]
    rarity = np.maximum(0, -np.log(class_count) - log_prior)
    return np.where(labels >= 0, _stack_logits(members, labels, log_prior)[0] - _RARITY_DISCOUNT * rarity[labels], -50)


def _stack_logits(
    members: list[np.ndarray], labels: np.ndarray, log_prior: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a weight for each member and the rate of random labels, by maximum likelihood.

    Return the log odds that each label is wrong, and the probability that it is right.
    """
    from scipy.optimize import minimize

    class_count = members[0].shape[1]
    if log_prior is None:
        log_prior = compute_log_frequencies(np.bincount(labels[labels >= 0], minlength=class_count) + 1)
    rows = np.flatnonzero(labels >= 0)[:: members[0].size // _MAX_FITTED_LOGITS + 1]
    terms = np.stack([member[rows] for member in members], -1, dtype=np.float32)  # (images, classes, members)
    given = np.arange(len(rows)), labels[rows]
    initial = np.array([1, *[0] * (len(members) - 1), _INITIAL_NOISE_LOG_ODDS])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = np.exp(log_softmax(terms @ parameters[:-1].astype("f") + log_prior.astype("f")))
        noise_rate, right = compute_sigmoid(parameters[-1]), probabilities[given].astype(float)
        likelihoods = (1 - noise_rate) * right + noise_rate / class_count
        deviations = terms[given] - np.matmul(probabilities[:, None], terms)[:, 0]
        noise_gradient = noise_rate * (1 - noise_rate) * ((1 / class_count - right) / likelihoods).sum()
        gradient = np.append((1 - noise_rate) * right / likelihoods @ deviations, noise_gradient)
        # The penalty towards the initial values matters only for very few images.
        return ((parameters - initial) ** 2).sum() / 2 - np.log(likelihoods).sum(), parameters - initial - gradient

    bounds = [(0.05, 20), *[(0, 50)] * (len(members) - 1), (-10, 0)]
    fit = minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds, options={"maxiter": 25})
    *member_weights, noise_log_odds = fit.x.tolist()
    stacked = sum(weight * member for weight, member in zip(member_weights, members, strict=True)) + log_prior
    given_logits = stacked[np.arange(len(labels)), labels]
    stacked[np.arange(len(labels)), labels] = -np.inf
    log_odds = np.logaddexp.reduce(stacked, axis=1) - given_logits + noise_log_odds - np.log(class_count)
    return log_odds, compute_sigmoid(-log_odds)


def _find_neighbors(embeddings: np.ndarray, strata: np.ndarray, groups: np.ndarray, trust: np.ndarray) -> _Neighborhood:
    """Whiten the embeddings by their covariance within `strata`, and find neighbours by cosine similarity."""
    vectors = embeddings.astype(np.float32)
    vectors -= vectors.mean(0)
    means = _sum_rows_by_key(vectors, strata, trust, strata.max() + 1) / (np.bincount(strata, trust)[:, None] + 1e-6)
    residuals = ((vectors - means[strata]) * np.sqrt(trust / (trust.sum() + 1e-6))[:, None]).astype(np.float32)
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    vectors = vectors @ (axes / np.sqrt(variances.clip(0) + _COVARIANCE_SHRINKAGE * variances.mean() + 1e-12))
    directions, references = l2_normalize(vectors), np.arange(0, len(vectors), len(vectors) // _MAX_REFERENCE_COUNT + 1)
    indices, weights = [], []
    for start in range(0, len(vectors), _BLOCK_SIZE):
        similarities = directions[start : start + _BLOCK_SIZE] @ directions[references].T
        similarities[groups[start : start + _BLOCK_SIZE, None] == groups[references]] = -2
        nearest = similarities.argpartition(-_NEIGHBOR_COUNT, 1)[:, -_NEIGHBOR_COUNT:]
        similarities = np.take_along_axis(similarities, nearest, 1)
        indices.append(references[nearest])
        weights.append(np.exp(log_softmax(_NEIGHBOR_SHARPNESS * similarities)) * (similarities > -2))
    return _Neighborhood(vectors, groups, np.concatenate(indices), np.concatenate(weights))


def _compute_class_mean_logits(
    neighborhood: _Neighborhood, labels: np.ndarray, weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Return Gaussian log likelihoods at unit scale. The mean of an image's own class leaves out the image's group."""
    vectors, keys = neighborhood.vectors, neighborhood.groups.astype(np.int64) * class_count + labels
    cells = np.unique(keys, return_inverse=True)[1]
    # One further image at the overall mean shrinks the means of small classes.
    sums, sizes = _sum_rows_by_key(vectors, labels, weights, class_count), np.bincount(labels, weights, class_count) + 1
    means = (sums / sizes[:, None]).astype(np.float32)
    logits = vectors @ means.T - np.vecdot(means, means) / 2
    own_means = sums[labels] - _sum_rows_by_key(vectors, cells, weights, int(cells.max()) + 1)[cells]
    own_means /= (sizes[labels] - np.bincount(cells, weights)[cells])[:, None]
    logits[np.arange(len(labels)), labels] = np.vecdot(vectors - own_means / 2, own_means)
    return logits / ((logits - logits.mean(1, keepdims=True)).std() + 1e-6)


def _compute_neighbor_logits(
    neighborhood: _Neighborhood, labels: np.ndarray, weights: np.ndarray, log_prior: np.ndarray
) -> np.ndarray:
    """Return the log of each class's share of the neighbours, relative to its share of all images."""
    indices, votes = neighborhood.indices, np.zeros((len(labels), len(log_prior)), np.float32)
    np.add.at(votes, (np.arange(len(labels))[:, None], labels[indices]), neighborhood.weights * weights[indices])
    return np.log(votes / np.exp(log_prior).astype(np.float32) + 0.1)


def _sum_rows_by_key(vectors: np.ndarray, keys: np.ndarray, weights: np.ndarray, key_count: int) -> np.ndarray:
    from scipy.sparse import csr_array

    return csr_array((weights.astype(np.float32), (keys, np.arange(len(keys)))), (key_count, len(keys))) @ vectors
