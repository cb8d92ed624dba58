"""Multi-label training and heat maps in every mode, on photos with marks at known positions."""

import numpy as np
import pytest
from PIL import Image
from training_helpers import DINOV2_SMALL, create_photo_crops

import tailwise
from tailwise.inference.heatmaps import overlay_heatmap

HEIGHT, WIDTH, MARK_SIZE = 42, 84, 8
COLORS = {"blue": (0, 0, 255), "green": (0, 255, 0)}


def create_marked_images(count, seed):
    """Return dim photos, each label's presence (count, 2), and each mark's centre (count, 2, 2)."""
    random = np.random.default_rng(seed)
    images = create_photo_crops(count, WIDTH, seed)[:, :HEIGHT] // 4 + 90
    has_mark = random.random((count, len(COLORS))) < 0.45
    corners = random.integers(2, (HEIGHT - MARK_SIZE - 2, WIDTH - MARK_SIZE - 2), (count, len(COLORS), 2))
    for index, label in np.argwhere(has_mark):
        top, left = corners[index, label]
        images[index, top : top + MARK_SIZE, left : left + MARK_SIZE] = list(COLORS.values())[label]
    return images, has_mark, corners + MARK_SIZE / 2


def train_on_marks(directory, count, shuffle=False, **options):
    images, has_mark, _ = create_marked_images(count, 0)
    has_mark = np.random.default_rng(0).permutation(has_mark) if shuffle else has_mark
    labels = [[name for name, is_present in zip(COLORS, row, strict=True) if is_present] for row in has_mark]
    return tailwise.train((images, labels), directory, **options)


def enlarge_heatmaps(heatmaps):
    rows, columns = (
        np.arange(side) * size // side for side, size in zip((HEIGHT, WIDTH), heatmaps.shape[-2:], strict=True)
    )
    return heatmaps[..., rows[:, None], columns]


def compute_hit_rate(classifier):
    """Return the fraction of new marks that lie within 14 pixels of the peak of their label's map."""
    images, has_mark, centres = create_marked_images(24, 1)
    heatmaps = classifier.compute_heatmaps(images)
    grid_size = np.array(heatmaps.shape[2:])
    peaks = np.stack(np.unravel_index(heatmaps.reshape(24, 2, -1).argmax(2), grid_size), -1)
    return (np.abs((peaks + 0.5) / grid_size * (HEIGHT, WIDTH) - centres).max(2) <= 14)[has_mark].mean()


def create_user_model(class_count):
    from torch import nn

    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, class_count)
    )


@pytest.fixture(
    scope="module",
    params=["dinov2", "fast-cnn-tiny", "resnet8", "lenet", "user", pytest.param("adapt", marks=pytest.mark.slow)],
)
def classifier(request, tmp_path_factory, download_weights):
    directory, name = tmp_path_factory.mktemp("marks"), request.param
    if name == "dinov2":
        download_weights(DINOV2_SMALL)
        return train_on_marks(directory, 80, mode="frozen", image_size=60)
    if name == "adapt":
        download_weights(DINOV2_SMALL)
        options = {"image_size": 60, "epochs": 3, "recipe": {"batch_size": 8, "flip": "never"}}
        return train_on_marks(directory, 90, mode="adapt", validation_share=0.35, **options)
    model = create_user_model if name == "user" else name
    epochs = {"lenet": 25, "user": 20}.get(name, 6)
    return train_on_marks(directory, 150, model=model, epochs=epochs, recipe={"batch_size": 16})


def test_every_mode_learns_several_labels(classifier):
    images, has_mark, _ = create_marked_images(24, 1)
    assert (classifier.task, classifier.classes) == ("multilabel", list(COLORS))
    predicted = [[name in labels for name in COLORS] for labels in classifier.predict(images)]
    assert (predicted == has_mark).mean() > 0.85


def test_the_peak_lies_at_the_mark_of_its_label(classifier):
    assert compute_hit_rate(classifier) > 0.75


def test_hiding_the_hottest_tenth_lowers_the_score_more_than_a_random_tenth(classifier):
    images, has_mark, _ = create_marked_images(24, 1)
    images = images[has_mark[:, 0]]
    heatmaps = classifier.compute_heatmaps(images)[:, 0]
    random_maps, drops = np.random.default_rng(0).random(heatmaps.shape), []
    for maps in map(enlarge_heatmaps, (heatmaps, random_maps)):
        ranks = (-maps.reshape(len(maps), -1)).argsort(kind="stable").argsort().reshape(maps.shape)
        hidden = np.where(ranks[..., None] < HEIGHT * WIDTH / 10, np.uint8(120), images)
        drops.append((classifier.predict_proba(images) - classifier.predict_proba(hidden))[:, 0].mean())
    assert drops[0] > drops[1] + 0.2


def test_requesting_heat_maps_changes_no_probability(classifier):
    images = create_marked_images(3, 1)[0]
    probabilities = [prediction.probabilities for prediction in classifier.predictions(images, with_heatmaps=True)]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(images), atol=1e-4)


def test_a_model_of_shuffled_labels_points_at_nothing(tmp_path, download_weights):
    download_weights(DINOV2_SMALL)
    assert compute_hit_rate(train_on_marks(tmp_path, 80, shuffle=True, mode="frozen", image_size=60)) < 0.5


def test_a_multiclass_map_has_one_layer_for_each_class(cnn_classifier, digits):
    heatmaps = cnn_classifier.compute_heatmaps(digits / "test" / "three")
    assert heatmaps.shape[:2] == (40, 3) and heatmaps.dtype == np.float32
    assert (heatmaps.sum((2, 3)).argmax(1) == cnn_classifier.classes.index("three")).mean() > 0.7


def test_the_overlay_colours_only_the_hot_region():
    heatmap = np.zeros((4, 8))
    heatmap[0, 7] = 5
    overlay = np.asarray(overlay_heatmap(Image.new("L", (640, 160), 60), heatmap))
    assert overlay.shape == (160, 640, 3) and (overlay[:, :400] == 60).all() and overlay[20, 600, 0] > 180
