"""Counts and drift: on simulated outputs whose true counts are known, and on real images."""

import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from helpers import load_all_digits, load_digit_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from tailwise.api.deciding import read_stored_outputs
from tailwise.api.summarizing import create_summarizer
from tailwise.artifacts.run_directory import VALIDATION_OUTPUTS
from tailwise.evaluation.counts import HeldOutProblem, compute_count_intervals, fit_class_mix
from tailwise.evaluation.drift import DriftDetector
from tailwise.evaluation.image_statistics import STATISTICS, compute_image_statistics
from tailwise.inference.summary import BatchSummary, ObservationStore, Summarizer

TRAINING_MIX = np.array([0.7, 0.2, 0.08, 0.02])
UNSEEN_IMAGES = np.concatenate([load_digit_images(digit, 40, 130) for digit in (3, 8, 9)])


def draw_likelihoods(generator, labels, biases=0):
    """Gaussian classes, for which these likelihoods are calibrated unless they have `biases`."""
    likelihoods = np.exp(2 * generator.normal(2 * np.eye(4)[labels]) + biases)
    return (likelihoods / likelihoods.sum(1, keepdims=True)).astype(np.float32)


def estimate_counts(generator, labels, held_out_count=1000, biases=0):
    held_out_labels = generator.choice(4, held_out_count, p=TRAINING_MIX)
    held_out_likelihoods = draw_likelihoods(generator, held_out_labels, biases)
    held_out = HeldOutProblem(held_out_likelihoods, held_out_labels, np.arange(held_out_count))
    likelihoods = draw_likelihoods(generator, labels, biases)
    chunks = np.array_split(likelihoods[:, None], 3)
    mix, counts = fit_class_mix(lambda: chunks, TRAINING_MIX[None])
    low, high = compute_count_intervals(lambda: chunks, TRAINING_MIX[None], mix, counts, [held_out])[:, 0]
    return counts[0], low, high, np.bincount(likelihoods.argmax(1), minlength=4)


def test_counts_halve_the_error_of_labels_and_their_intervals_cover():
    generator, errors, is_covered, widths = np.random.default_rng(0), [], [], []
    for _ in range(25):
        labels = generator.choice(4, 400, p=generator.dirichlet(5 * TRAINING_MIX))
        expected = np.bincount(labels, minlength=4)
        estimates, low, high, label_counts = estimate_counts(generator, labels)
        assert (
            estimates.sum() == pytest.approx(400)
            and (low <= estimates + 0.01).all()
            and (estimates - 0.01 <= high).all()
        )
        errors.append(np.abs([estimates - expected, label_counts - expected]).mean(1))
        is_covered.append((low <= expected) & (expected <= high))
        widths.append(high - low)
    error, label_error = np.mean(errors, 0)
    assert error < label_error / 2 and np.mean(is_covered) >= 0.9 and np.mean(widths) < 10 * error


def test_intervals_include_the_uncertainty_of_the_held_out_images():
    labels = np.repeat(np.arange(4), [10_000, 6_000, 3_950, 50])
    widths = []
    for held_out_count, biases in ((10_000, 0), (60, 0), (10_000, np.array([0, 0, 0.7, 0]))):
        _, low, high, _ = estimate_counts(np.random.default_rng(0), labels, held_out_count, biases)
        assert (low <= np.bincount(labels)).all() and (np.bincount(labels) <= high).all()
        widths.append((high - low)[2])
    assert widths[1] > 3 * widths[0]


def test_drift_ignores_the_class_mix_and_the_size_of_a_clean_batch():
    generator = np.random.default_rng(0)

    def draw_features(labels):
        return generator.normal(2.0 * labels[:, None], size=(len(labels), 2 + len(STATISTICS)))

    def detect_drift(features, labels):
        score_sums = detector.compute_scores(features).sum(0)
        return detector.detect_drift(len(labels), score_sums, np.eye(4)[labels].mean(0))

    labels = generator.choice(4, 1000, p=TRAINING_MIX)
    detector = DriftDetector(draw_features(labels), np.eye(4)[labels], np.arange(1000))
    batches = [generator.choice(4, 200, p=generator.dirichlet(np.ones(4))) for _ in range(60)]
    assert np.mean([detect_drift(draw_features(batch), batch).detected for batch in batches]) <= 0.05
    assert not detect_drift(draw_features(labels.repeat(30)), labels.repeat(30)).detected
    features = draw_features(labels[:200])
    features[:20, 0] = 100
    assert "a new class" in detect_drift(features, labels[:200]).reason


@pytest.mark.parametrize(
    ("change_image", "expected_reason"),
    [
        (lambda image: image, ""),
        (lambda image: image // 2, "darker"),
        (lambda image: Image.fromarray(image).filter(ImageFilter.GaussianBlur(0.6)), "blurred"),
        (lambda image: np.dstack([image, image, image // 2]), "colour"),
    ],
)
def test_drift_names_its_reason(cnn_classifier, multilabel_classifier, change_image, expected_reason):
    for classifier in (cnn_classifier, multilabel_classifier):
        drift = classifier.summarize_batch([*map(change_image, UNSEEN_IMAGES)])["drift"]
        assert drift["detected"] == bool(drift["reason"]) == (drift["p_value"] < 0.05) == bool(expected_reason)
        assert expected_reason in drift["reason"]


def test_a_new_class_is_drift(cnn_classifier):
    images, labels = load_all_digits()
    assert cnn_classifier.summarize_batch([*UNSEEN_IMAGES, *images[labels == 4][:80]])["drift"]["detected"]


def test_a_summary_covers_the_true_counts_of_both_tasks(cnn_classifier, multilabel_classifier):
    for classifier, expected in (
        (cnn_classifier, {"three": 5, "eight": 40, "nine": 40}),
        (multilabel_classifier, {"odd": 45, "loop": 80}),
    ):
        summary = classifier.summarize_batch(UNSEEN_IMAGES[35:])
        assert summary["image_count"] == 85 and summary["classes"].keys() == expected.keys()
        assert all(counts["low"] <= expected[name] <= counts["high"] for name, counts in summary["classes"].items())
        assert classifier.summarize_batch(UNSEEN_IMAGES[0])["image_count"] == 1
        empty = classifier.summarize_batch(["absent.png"])
        assert (empty["image_count"], empty["unreadable_count"], empty["drift"]["detected"]) == (0, 1, False)


@pytest.mark.parametrize("held_out_count", [0, 1, 12])
def test_few_held_out_images_widen_the_intervals(cnn_classifier, held_out_count):
    validation = read_stored_outputs(cnn_classifier, VALIDATION_OUTPUTS)
    widths = []
    for count in (held_out_count, len(validation.labels)):
        mask = np.random.default_rng(0).permutation(len(validation.labels)) < count
        with closing(BatchSummary(Summarizer(cnn_classifier.manifest, validation.select_images(mask)))) as summary:
            for result in cnn_classifier.predictor.iter_results(UNSEEN_IMAGES):
                summary.add_result(result)
            widths.append(
                sum(counts["high"] - counts["low"] for counts in summary.create_summary()["classes"].values())
            )
    assert widths[0] > widths[1]


def test_the_memory_of_a_summary_does_not_grow_with_the_images(cnn_classifier):
    summarizer, peaks = create_summarizer(cnn_classifier), []
    observations = summarizer.observe_results(cnn_classifier.predictor.predict_batch(list(UNSEEN_IMAGES)))
    observations = observations._make(array.repeat(100, 0) for array in observations)
    for repeat_count in (30, 60):
        tracemalloc.start()
        with closing(ObservationStore([observations] * repeat_count)) as store:
            assert summarizer.create_summary(store)["image_count"] == 12_000 * repeat_count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@given(st.integers(1, 120), st.integers(1, 120), st.integers(1, 256))
def test_image_statistics_are_finite_and_independent_of_the_batch(height, width, level_count):
    pixels = np.random.default_rng(0).integers(0, level_count, (3, height, width, 3), np.uint8)
    statistics = compute_image_statistics(pixels)
    assert statistics.shape == (3, len(STATISTICS)) and np.isfinite(statistics).all()
    np.testing.assert_allclose(compute_image_statistics(pixels, np.array([2])), statistics[2:], atol=1e-4)
