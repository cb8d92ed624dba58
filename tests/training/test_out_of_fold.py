"""Out-of-fold logits of networks, and the refit on all examples."""

import numpy as np
import torch
from training_helpers import TrainingRun, create_digit_examples, create_examples

from tailwise.tasks.registry import MULTICLASS


def create_memorizing_model(class_count):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, class_count))


def train_on_noise(**options):
    random = np.random.default_rng(0)
    examples = create_examples(random.integers(0, 256, (120, 16, 16, 3), np.uint8), np.arange(120) % 2)
    recipe = {"shift": 0, "batch_size": 16, "learning_rate": 0.01}
    return TrainingRun(examples, model=create_memorizing_model, epochs=25, recipe=recipe, **options), examples


def compute_accuracy(logits, examples):
    return (logits.argmax(1) == examples.labels).mean()


def test_memorized_labels_reach_neither_the_training_nor_the_validation_logits():
    run, examples = train_on_noise()
    result, holdout = run.result, run.result.validation_examples
    assert compute_accuracy(result.training_logits, examples) < 0.65
    assert compute_accuracy(result.validation_logits, holdout) < 0.75
    assert compute_accuracy(run.compute_logits(examples), examples) > 0.95
    assert compute_accuracy(run.compute_logits(holdout), holdout) > 0.85


def test_a_given_validation_share_is_never_trained_on():
    run, _ = train_on_noise(validation_share=0.2)
    np.testing.assert_array_equal(run.compute_logits(run.result.validation_examples), run.result.validation_logits)
    assert run.result.class_counts.sum() == 96


def test_wrong_labels_have_the_lowest_out_of_fold_probabilities():
    examples = create_digit_examples(60, 60, 60)
    flipped = np.arange(5, 180, 15)
    examples.labels[flipped] = (examples.labels[flipped] + 1) % 3
    logits = TrainingRun(examples, model="fast-cnn-tiny", epochs=15, recipe={"batch_size": 16}).result.training_logits
    probabilities = MULTICLASS.compute_probabilities(logits, np.zeros(3))[np.arange(180), examples.labels]
    assert np.isin(probabilities.argsort()[: len(flipped)], flipped).mean() > 0.6


def test_only_a_class_with_one_group_has_no_out_of_fold_logits():
    logits = TrainingRun(create_digit_examples(20, 2, 1), model="lenet", epochs=1).result.training_logits
    assert np.isnan(logits).any(1).tolist() == [False] * 22 + [True]
