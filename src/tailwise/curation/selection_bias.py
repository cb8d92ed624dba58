"""Fitting the class mix and the calibration where some training images were chosen, not sampled at random."""

import numpy as np

from tailwise.evaluation.calibration import Calibration, fit_stacking_weights
from tailwise.tasks.base import Task


def fit_class_mix_and_calibration(
    task: Task,
    targets: np.ndarray,
    is_added: np.ndarray,
    held_out_logits: np.ndarray,
    held_out_targets: np.ndarray,
    class_counts: np.ndarray,
    expected_residual_prior: float,
) -> tuple[np.ndarray, Calibration]:
    """Return the class frequencies among the training `targets` that were not added, and the calibration.

    The held-out images must not include added ones. Training removes a prior that it takes from `class_counts`.
    Images chosen by their appearance raise a count without making the class more probable at any input, so too much
    is removed. Images chosen by their class have no such effect. So a multiple of each class's log growth is fitted
    as a bias. A multi-label calibration has a bias for each label anyway.
    """
    class_count, is_counted = len(class_counts), ~is_added
    counts, sampled_counts = (task.count_classes(rows, class_count) for rows in (targets, targets[is_counted]))
    if (is_new := sampled_counts == 0).any():  # Such a class counts as one image.
        is_counted[task.expand_targets(targets, class_count)[:, is_new].argmax(0)] = True
    frequencies = task.compute_frequencies(targets[is_counted], class_count)
    fit_arguments = (held_out_targets, class_counts, expected_residual_prior)
    if not (is_added.any() and task.has_exclusive_classes and len(held_out_targets)):
        return frequencies, task.fit_calibration(held_out_logits, *fit_arguments, frequencies)
    log_growth = np.log(np.where(is_new, 1, counts / np.maximum(sampled_counts, 1)))
    members = [held_out_logits, np.broadcast_to(log_growth, held_out_logits.shape)]
    (scale, factor), residual_prior, _ = fit_stacking_weights(members, *fit_arguments)
    return frequencies, Calibration(float(1 / scale), residual_prior, biases=(min(factor, 1) * log_growth).tolist())
