"""Metrics, their intervals, and calibration."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from simulation import CLASSES, COUNTS, simulate_outputs
from sklearn import metrics

from tailwise.evaluation.calibration import fit_calibration
from tailwise.evaluation.metrics import compute_metrics


@given(st.integers(0, 1000))
def test_metrics_equal_scikit_learns(seed):
    outputs = simulate_outputs(seed, [40, 9, 3])
    labels, predicted, probabilities = outputs.labels, outputs.logits.argmax(1), softmax(outputs.logits, 1)
    scores = compute_metrics(labels, predicted, probabilities, CLASSES, COUNTS)
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert scores["macro_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    expected = metrics.average_precision_score(labels == 1, probabilities[:, 1])
    assert scores["classes"]["dent"]["average_precision"] == pytest.approx(expected)


def test_a_constant_classifier_scores_chance():
    labels = np.array([0] * 95 + [1] * 5)
    scores = compute_metrics(labels, 0 * labels, np.tile([0.95, 0.05], (100, 1)), ["ok", "crack"], np.array([950, 50]))
    assert (scores["balanced_accuracy"], scores["classes"]["crack"]["recall"]) == (0.5, 0)
    assert scores["classes"]["crack"]["precision"] is None and scores["groups"]["few"] is None
    json.dumps(scores, allow_nan=False)


def measure_coverage(class_sizes, recall, groups, correlation):
    """Return how often the intervals of three means, and of the recalls, contain their true values."""
    generator, class_count = np.random.default_rng(0), len(class_sizes)
    labels, sizes = np.repeat(range(class_count), class_sizes), np.array(class_sizes)
    positives = recall * sizes + (1 - recall) * np.roll(sizes, 1)
    truths = {
        "balanced_accuracy": recall,
        "accuracy": recall,
        "macro_f1": np.mean(2 * recall * sizes / (sizes + positives)),
    }
    is_covered = []
    for _ in range(120):
        own_draws, group_draws, mixing = generator.random((3, len(labels)))
        draws = np.where(mixing < correlation, group_draws[groups], own_draws)
        predicted = (labels + (draws > recall)) % class_count
        names = list("abcde"[:class_count])
        scores = compute_metrics(labels, predicted, np.eye(class_count)[predicted], names, sizes, groups=groups)
        pairs = [(scores[f"{name}_interval"], truth) for name, truth in truths.items()]
        pairs += [(entry["recall_interval"], recall) for entry in scores["classes"].values()]
        is_covered.append([low <= truth <= high for (low, high), truth in pairs])
    rates = np.mean(is_covered, axis=0)
    return [*rates[:3], rates[3:].mean()]


@pytest.mark.parametrize("class_sizes", [(500, 5), (500, 100, 20, 5), (5, 5, 8, 12, 30)])
@pytest.mark.parametrize("recall", [0.6, 0.9, 0.98])
def test_intervals_cover_the_true_value(class_sizes, recall):
    assert min(measure_coverage(class_sizes, recall, np.arange(sum(class_sizes)), 0)) >= 0.93


@pytest.mark.parametrize(
    "groups", [np.arange(600) // 30, np.arange(600) % 12], ids=["within classes", "across classes"]
)
@pytest.mark.parametrize("correlation", [0.6, 1])
@pytest.mark.parametrize("recall", [0.7, 0.93])
def test_intervals_cover_the_true_value_with_few_large_groups(groups, correlation, recall):
    assert min(measure_coverage((300, 180, 120), recall, groups, correlation)) >= 0.92


@pytest.mark.parametrize("residual_prior", [0, 0.5, 1])
def test_calibration_recovers_the_temperature_and_the_residual_prior(residual_prior):
    outputs = simulate_outputs(0)
    logits = 4 * (outputs.logits + residual_prior * outputs.log_prior)
    calibration = fit_calibration(logits, outputs.labels, COUNTS, 1 - residual_prior)
    assert calibration.temperature == pytest.approx(4, rel=0.07)
    assert calibration.residual_prior == pytest.approx(residual_prior, abs=0.07)


@pytest.mark.parametrize("sign", [1, -1])
def test_calibration_is_finite_for_four_separable_examples(sign):
    labels = np.array([0, 0, 1, 1])
    assert 0 < fit_calibration(sign * 9 * np.eye(2)[labels], labels, np.array([10, 10]), 0).temperature < np.inf
