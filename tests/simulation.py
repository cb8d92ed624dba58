"""Simulated classifier outputs, whose true error rates are known."""

import numpy as np

from tailwise.evaluation.calibration import compute_log_frequencies
from tailwise.evaluation.outputs import CalibratedOutputs

CLASSES, COUNTS = ["ok", "dent", "crack"], np.array([4000, 700, 300])


def simulate_outputs(seed, counts=COUNTS, group_size=1, correlation=0.0):
    """Return exactly calibrated outputs. Images of a group share the fraction `correlation` of their noise."""
    generator, labels = np.random.default_rng(seed), np.repeat(range(len(counts)), counts)
    groups = np.arange(len(labels)) // group_size
    own_noise, group_noise = generator.normal(size=(2, len(labels), len(counts)))
    noise = (1 - correlation) ** 0.5 * own_noise + correlation**0.5 * group_noise[groups]
    return CalibratedOutputs(
        logits=1.8 * (1.8 * np.eye(len(counts))[labels] + noise),
        labels=labels,
        groups=groups,
        novelty=generator.exponential(size=len(labels)),
        train_counts=np.array(counts),
        log_prior=compute_log_frequencies(np.array(counts)),
    )
