"""Coverage of the intervals, and the per-run measurements."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

from tailwise import LongTailLoss
from tailwise.study.measurements import compute_block_scores, measure_epoch
from tailwise.study.statistics import Samples, compute_interval


def test_paired_intervals_have_their_nominal_error_rate():
    noise = np.random.default_rng(0).normal(size=(1000, 2, 3))
    assert 0.03 < np.mean([compute_interval(Samples(first - second)).excludes_zero for first, second in noise]) < 0.07
    assert compute_interval(Samples(np.array([1, 1.1, 1]))).excludes_zero


def test_corrected_intervals_bound_the_family_wise_error_rate():
    families = np.random.default_rng(0).normal(size=(400, 10, 5))

    def compute_error_rate(count):
        return np.mean([any(compute_interval(Samples(row), count).excludes_zero for row in rows) for rows in families])

    assert compute_error_rate(1) > 0.3 and 0.02 < compute_error_rate(10) < 0.08


def test_intervals_include_the_sampling_error_of_the_test_set():
    generator, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [200, 90, 33])
    errors = []
    for _ in range(500):
        # Two equally good models that do not vary with the seed.
        first, second = (compute_block_scores(labels, labels + (generator.random(323) < 0.3)) for _ in range(2))
        errors.append(compute_interval(Samples(np.full(5, (first - second).mean()), first - second)).excludes_zero)
    assert 0.02 < np.mean(errors) < 0.08


def test_block_scores_average_to_balanced_accuracy():
    labels, predictions = np.random.default_rng(0).choice(4, (2, 137), p=[0.7, 0.2, 0.07, 0.03])
    assert compute_block_scores(labels, predictions).mean() == pytest.approx(
        balanced_accuracy_score(labels, predictions)
    )


def test_group_sums_match_the_loss_and_gradient_formulas():
    outputs, labels = torch.tensor([[2.0, 0, 0], [1, 0, 0], [0, 0, 1], [0, 3, 0]]), torch.tensor([0, 1, 2, 2])
    measured = measure_epoch(torch.arange(3), outputs, labels, LongTailLoss("plain", alpha=3, reduction="none"))
    expected = []
    for alpha in (3, 1):
        probabilities = (alpha * outputs).softmax(1)
        losses = -probabilities[range(4), labels].log()
        for values in (losses, alpha * (probabilities - torch.eye(3)[labels]).norm(dim=1)):
            expected.append([values[0], values[1], values[2] + values[3], values[1] + values[3]])
    torch.testing.assert_close(measured["group_sums"], torch.tensor(expected) / 4)
    assert measured["train_accuracy"] == 0.5
