"""The choice of the image size by validation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from training_helpers import DINOV2_SMALL, create_photo_crops

import tailwise
from tailwise.api.record import read_record
from tailwise.evaluation.separation import measure_separations
from tailwise.tasks.registry import MULTICLASS, MULTILABEL
from tailwise.training import resolution
from tailwise.training.linear_probe.trainer import LinearProbeTrainer

LABELS = np.array(["ok", "ok", "mesh"] * 12)


@pytest.fixture
def small_sizes(download_weights, monkeypatch):
    """The default size is 28 pixels, and the candidate 56."""
    download_weights(DINOV2_SMALL)
    monkeypatch.setattr(resolution, "_DEFAULT_IMAGE_SIZE", 28)
    select_size = classmethod(lambda _, config, typical_size: (config.image_size or 28,) * 2)
    monkeypatch.setattr(LinearProbeTrainer, "select_input_size", select_size)


def create_images(seed, is_mesh):
    """Return photos, some with a one-pixel checkerboard, which averages to zero at half of the size."""
    mesh = 40 * (np.indices((56, 56)).sum(0) % 2 * 2 - 1)[..., None] * np.pad(np.hanning(48), 4)[:, None]
    images = create_photo_crops(len(is_mesh), 56, seed) // 2 + 64
    return list((images + is_mesh[:, None, None, None] * mesh).astype(np.uint8))


def train_classifier(images, directory, **options):
    return tailwise.train((images, LABELS), directory, mode="frozen", **options)


def test_a_larger_size_is_kept_if_it_shows_the_defect(small_sizes, tmp_path):
    classifier = train_classifier(create_images(0, LABELS == "mesh"), tmp_path)
    assert classifier.manifest.preprocessing.size == (56, 56)
    assert "So --image-size 56 is used" in classifier.metrics["notes"][0]
    assert np.mean(classifier.predict(create_images(1, LABELS == "mesh")) == LABELS) > 0.9
    assert read_record(classifier).image_size == 56
    resumed = train_classifier(create_images(0, LABELS == "mesh"), tmp_path, resume=True)
    assert resumed.manifest.files == classifier.manifest.files


@pytest.mark.parametrize(("options", "is_tried"), [({}, True), ({"image_size": 28}, False)])
def test_the_size_is_kept_if_it_was_given_or_a_larger_one_gains_nothing(small_sizes, tmp_path, options, is_tried):
    classifier = train_classifier(create_images(0, np.zeros(len(LABELS), bool)), tmp_path, **options)
    assert classifier.manifest.preprocessing.size == (28, 28)
    assert ("The default size is kept" in classifier.metrics["notes"][0]) == is_tried


@pytest.mark.slow
def test_tiles_find_a_spot_that_the_default_size_loses(download_weights, tmp_path):
    download_weights(DINOV2_SMALL)

    def create_spotted_images(seed):
        random = np.random.default_rng(seed)
        images = random.integers(100, 140, (len(LABELS), 700, 700, 1), np.uint8).repeat(3, 3)
        for image in (images[index] for index in np.flatnonzero(LABELS == "mesh")):
            y, x = random.integers(20, 670, 2)
            image[y : y + 6, x : x + 6] = 255 * (np.indices((6, 6)).sum(0) % 2)[..., None]
        return list(images)

    classifier = train_classifier(create_spotted_images(0), tmp_path)
    assert classifier.manifest.preprocessing.size == (672, 672)
    assert np.mean(classifier.predict(create_spotted_images(1)) == LABELS) > 0.9


@given(st.integers(0, 1000))
def test_a_class_is_compared_with_the_one_that_it_is_most_confused_with(seed):
    labels = np.repeat(range(4), (30, 20, 12, 3))
    centres = np.array([[3, 0, 2, 0], [0, 9, 0, 0], [2, 0, 3, 0], [9, 0, 0, 0]])
    logits = (centres[labels] + np.random.default_rng(seed).normal(size=(65, 4))).round()
    separations, is_pair = measure_separations(MULTICLASS.split_problems(logits, labels), 4), np.isin(labels, (0, 2))
    expected = roc_auc_score(labels[is_pair] == 2, (logits[:, 2] - logits[:, 0])[is_pair])
    assert separations[0] == (pytest.approx(expected), (0, 2))
    assert all(3 not in separation.classes for separation in separations)
    indicators = MULTICLASS.expand_targets(labels, 4)
    separations = measure_separations(MULTILABEL.split_problems(logits, indicators), 4)
    assert {separation.classes: separation.auroc for separation in separations} == {
        (index,): pytest.approx(roc_auc_score(indicators[:, index], logits[:, index])) for index in range(3)
    }
