"""Label errors, suggestions, novelty and selection bias, on Gaussian classes whose true logits are known."""

from itertools import islice

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tailwise.curation.label_errors import compute_label_error_scores
from tailwise.curation.selection_bias import fit_class_mix_and_calibration
from tailwise.curation.suggestions import Candidates, LabelledSet, iter_ranked_images
from tailwise.tasks.registry import MULTICLASS, MULTILABEL

COUNTS = np.array([1200, 600, 300, 200, 40, 30])
FREQUENCIES = COUNTS / COUNTS.sum()
MEANS = 2.6 * np.eye(len(COUNTS), 12)


def sample_classes(seed):
    generator = np.random.default_rng(seed)
    labels = generator.permutation(np.repeat(np.arange(len(COUNTS)), COUNTS))
    embeddings = MEANS[labels] + generator.normal(size=(len(labels), MEANS.shape[1]))
    return generator, labels, embeddings, embeddings @ MEANS.T


def rank_candidates(logits, embeddings, count, requested=(), novelty=None, groups=None):
    novelty = np.zeros(len(logits)) if novelty is None else novelty
    groups = np.arange(len(logits)) if groups is None else groups
    candidates = Candidates(logits=logits, embeddings=embeddings, novelty=novelty, groups=groups)
    labelled = LabelledSet(
        task=MULTICLASS, class_counts=COUNTS // 5, frequencies=FREQUENCIES, held_out_novelty=np.linspace(0, 1, 100)
    )
    return list(islice(iter_ranked_images(candidates, labelled, requested), count))


@pytest.mark.parametrize("seed", range(2))
def test_flipped_labels_rank_first_and_rare_labels_are_not_suspected(seed):
    generator, labels, embeddings, logits = sample_classes(seed)
    is_flipped = generator.random(len(labels)) < 0.05
    noisy = np.where(is_flipped, (labels + generator.integers(1, len(COUNTS), len(labels))) % len(COUNTS), labels)
    logits += generator.normal(0, 3, logits.shape)  # A weak model, which the embeddings can improve on.
    groups, is_right_and_rare = np.arange(len(labels)), (labels >= 4) & ~is_flipped
    scores = {
        "with prior": -MULTICLASS.compute_probabilities(logits, np.log(FREQUENCIES))[groups, noisy],
        "logits": compute_label_error_scores(MULTICLASS, logits, noisy, groups),
        "embeddings": compute_label_error_scores(MULTICLASS, logits, noisy, groups, embeddings),
    }
    top = {name: (-values).argsort()[: is_flipped.sum()] for name, values in scores.items()}
    assert is_flipped[top["embeddings"]].mean() > max(0.7, is_flipped[top["logits"]].mean() + 0.05)
    assert is_right_and_rare[top["embeddings"]].sum() < is_right_and_rare[top["with prior"]].sum()


def test_copies_of_a_wrong_label_do_not_support_each_other():
    _, labels, embeddings, logits = sample_classes(0)
    rows = np.append(np.arange(len(labels)), [np.flatnonzero(labels == 0)[logits[labels == 0, 0].argmax()]] * 40)
    noisy = np.where(rows == rows[-1], 5, labels[rows])
    assert compute_label_error_scores(MULTICLASS, logits[rows], noisy, rows, embeddings[rows])[-1] > 0.5


def test_multilabel_errors_are_found_and_uncertain_entries_are_no_errors():
    generator = np.random.default_rng(0)
    truth = generator.random((600, 3)) < [0.4, 0.2, 0.05]
    embeddings = 4 * truth + generator.normal(size=truth.shape)
    targets = truth.astype(np.int8)
    targets[np.arange(30), np.arange(30) % 3] ^= 1
    targets[30:60] = -1
    scores = compute_label_error_scores(MULTILABEL, 4 * embeddings - 8, targets, np.arange(600), embeddings)
    assert roc_auc_score(np.arange(600) < 30, scores) > 0.95
    assert scores[30:60].max() < 1e-6


def test_suggestions_hold_more_rare_images_than_entropy_sampling_finds():
    _, labels, embeddings, logits = sample_classes(0)
    probabilities = MULTICLASS.compute_probabilities(logits, np.log(FREQUENCIES))
    by_entropy = (probabilities * np.log(probabilities)).sum(1).argsort()[:80]
    ranked = rank_candidates(logits, embeddings, 80)
    assert sum(labels[image.image_index] >= 4 for image in ranked) > 1.5 * (labels[by_entropy] >= 4).sum()
    assert {image.reason for image in ranked} == {"rare class", "close call"}


def test_requested_class_and_novel_images_are_suggested():
    _, labels, embeddings, logits = sample_classes(1)
    assert {labels[image.image_index] for image in rank_candidates(logits, embeddings, 30, [2])} == {2}
    novelty = np.where(np.arange(len(labels)) < 400, 2.0, 0.0)
    novel = [image for image in rank_candidates(logits, embeddings, 50, novelty=novelty) if image.reason[0] == "u"]
    assert len(novel) >= 5
    assert all(image.image_index < 400 for image in novel)


def test_whole_ranking_has_one_image_of_each_group():
    _, labels, embeddings, logits = sample_classes(2)
    groups = np.arange(len(labels)) // 2
    ranked = rank_candidates(logits, embeddings, None, groups=groups)
    assert sorted(groups[image.image_index] for image in ranked) == sorted(set(groups))


@pytest.mark.parametrize("is_chosen_by_appearance", [True, False])
def test_added_images_shift_neither_the_class_mix_nor_the_probabilities(is_chosen_by_appearance):
    _, labels, _, logits = sample_classes(3)
    targets = np.append(labels, [2] * 1200)
    is_added, counts = np.arange(len(targets)) >= len(labels), np.bincount(targets)
    trained_logits = logits - is_chosen_by_appearance * np.log(counts / COUNTS)
    frequencies, calibration = fit_class_mix_and_calibration(
        MULTICLASS, targets, is_added, trained_logits, labels, counts, 0
    )
    assert frequencies == pytest.approx(FREQUENCIES)
    calibrated = calibration.compute_calibrated_logits(trained_logits, counts)
    expected_share = MULTICLASS.compute_probabilities(calibrated, np.log(frequencies))[:, 2].mean()
    assert expected_share == pytest.approx(FREQUENCIES[2], rel=0.05)
