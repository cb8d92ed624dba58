import numpy as np
import pytest
from sklearn.metrics import average_precision_score, balanced_accuracy_score, f1_score

from tailwise.evaluation.comparison import PairedOutputs, compare_outputs


def compare_labels(labels, first, second, groups=None):
    one_hot = np.eye(3, dtype=np.int8)
    predicted, groups = one_hot[[first, second]] == 1, np.arange(len(labels)) if groups is None else groups
    return compare_outputs(
        PairedOutputs(one_hot[labels], predicted, 1.0 * predicted, groups), "abc", "balanced_accuracy"
    )


def sample_predictions(generator, labels, accuracy):
    return np.where(generator.random(len(labels)) < accuracy, labels, (labels + 1) % 3)


def test_scores_equal_those_of_scikit_learn():
    generator, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [200, 60, 20])
    first, second = (sample_predictions(generator, labels, accuracy) for accuracy in (0.6, 0.95))
    scores = compare_labels(labels, first, second)["scores"]
    assert scores["balanced_accuracy"]["first"] == pytest.approx(balanced_accuracy_score(labels, first))
    assert scores["macro_f1"]["second"] == pytest.approx(f1_score(labels, second, average="macro"))
    assert scores["accuracy"]["difference"] == pytest.approx((second == labels).mean() - (first == labels).mean())
    assert all(entry["interval"][0] > 0 and not entry["within_noise"] for entry in scores.values())


def test_average_precision_equals_that_of_scikit_learn_without_uncertain_entries():
    generator = np.random.default_rng(0)
    targets = generator.choice([0, 1, -1], (300, 2), p=[0.7, 0.2, 0.1])
    scores = np.round([(targets == 1) * signal + generator.normal(size=targets.shape) for signal in (1, 3)], 1)
    result = compare_outputs(PairedOutputs(targets, scores > 1, scores, np.arange(300)), "ab", "mean_average_precision")
    entry, is_certain = result["classes"]["b"]["average_precision"], targets[:, 1] >= 0
    expected = [average_precision_score(targets[is_certain, 1], values[is_certain, 1]) for values in scores]
    assert [entry["first"], entry["second"]] == pytest.approx(expected)
    assert not result["scores"]["mean_average_precision"]["within_noise"]


def test_equally_good_classifiers_are_within_noise_also_with_repeated_images():
    labels, groups, false_alarm_count = np.repeat([0, 1, 2], [40, 12, 4]), np.arange(56).repeat(5), 0
    for seed in range(40):
        generator = np.random.default_rng(seed)
        first, second = (sample_predictions(generator, labels, 0.7)[groups] for _ in range(2))
        scores = compare_labels(labels[groups], first, second, groups)["scores"]
        false_alarm_count += not scores["balanced_accuracy"]["within_noise"]
    assert false_alarm_count <= 4


def test_tiny_class_is_within_noise_even_if_every_label_changes():
    labels = np.repeat([0, 1, 2], [50, 50, 3])
    classes = compare_labels(labels, np.minimum(labels, 1), labels)["classes"]
    assert (classes["c"]["recall"]["difference"], classes["c"]["recall"]["within_noise"]) == (1, True)
    assert classes["a"]["recall"]["interval"][1] > 0
