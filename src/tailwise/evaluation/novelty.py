"""Novelty score: the cosine distance to the nearest training embedding, plus a multiple of the output's entropy."""

import numpy as np

from tailwise.evaluation.calibration import log_softmax

ENTROPY_ORDER = 0.2
"""Of the Rényi entropy. A low order responds to probability spread over many classes, not to a tie between two."""
_DISTANCE_TO_ENTROPY_RATIO = 0.45
"""Of the two terms' standard deviations over held-out images."""
_MIN_FITTED_COUNT = 10
_MAX_REFERENCE_COUNT = 2000
_BLOCK_SIZE = 4096
_MIN_BLAS_ROW_COUNT = 256
"""BLAS threads spin after each product, on cores that `predict` needs, so small blocks avoid BLAS."""


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length, in float32."""
    vectors = vectors.astype(np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def select_reference_indices(labels: np.ndarray, seed: int) -> np.ndarray:
    """Sample up to 2,000 training examples as references, with a larger fraction of the small classes."""
    keys = np.random.default_rng(seed).exponential(size=len(labels)) * np.sqrt(np.bincount(labels)[labels])
    return np.sort(keys.argsort()[:_MAX_REFERENCE_COUNT])


def compute_entropy_term(logits: np.ndarray, log_frequencies: np.ndarray) -> np.ndarray:
    """Return log Σ p^0.2 for calibrated `logits`, where p is the probability under the training class mix."""
    return np.log(np.exp(ENTROPY_ORDER * log_softmax(logits + log_frequencies)).sum(-1))


def fit_entropy_weight(distances: np.ndarray, entropy_terms: np.ndarray) -> float:
    """Return the factor on the entropy term, from both terms' values for held-out images."""
    if len(distances) < _MIN_FITTED_COUNT:
        return 0.0
    return float(distances.std() / (_DISTANCE_TO_ENTROPY_RATIO * max(entropy_terms.std(), 1e-3)))


def compute_novelty(
    embeddings: np.ndarray, references: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Return each embedding's cosine distance to the nearest of the unit-length `references`.

    `groups` holds the groups of the embeddings and of the references. References of the same group are skipped.
    """
    distances = [np.empty(0, np.float32)]
    for start in range(0, len(embeddings), _BLOCK_SIZE):
        block = l2_normalize(embeddings[start : start + _BLOCK_SIZE])
        similarity = np.vecdot(block[:, None], references) if len(block) < _MIN_BLAS_ROW_COUNT else block @ references.T
        if groups is not None:
            similarity[groups[0][start : start + _BLOCK_SIZE, None] == groups[1]] = -1
        distances.append(1 - similarity.max(1))
    return np.concatenate(distances)
