"""Scores describe new images: leaks are removed or stated, and unknown classes count as errors."""

import io
import json

import numpy as np
import pytest
from helpers import (
    FAST_CNN_OPTIONS,
    LENET_OPTIONS,
    find_real_set,
    load_digit_images,
    load_digit_pairs,
    save_image,
    write_digit_directories,
)
from PIL import Image, ImageOps
from related_images import create_augmented_copies, create_shots, create_video, crop_sources, repeat_sources

import tailwise
from tailwise.data import findings as kinds

FROZEN = {"mode": "frozen", "image_size": 42}
DINOV2 = "vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("create_copies", "source_count", "options"),
    [
        (create_augmented_copies, 80, FROZEN),
        (create_shots, 60, FROZEN),
        pytest.param(lambda image, generator: create_video(image, generator, 20), 20, FROZEN, marks=pytest.mark.slow),
        (create_shots, 60, FAST_CNN_OPTIONS | {"image_size": 20, "validation_share": 0.5}),
    ],
    ids=["augmented", "shots", "video", "shots from scratch"],
)
def test_random_labels_for_each_source_are_estimated_at_chance(
    create_copies, source_count, options, download_weights, tmp_path
):
    download_weights(DINOV2)
    images, sources = repeat_sources(crop_sources()[:source_count], create_copies)
    labels = np.random.default_rng(0).permutation(source_count)[sources] % 2
    classifier = tailwise.train((images, labels), tmp_path, **options)
    scores = classifier.metrics["validation"]
    assert scores["balanced_accuracy"] < 0.67 and scores["balanced_accuracy_interval"][0] <= 0.5
    assert options != FROZEN or np.mean(classifier.predict(images[:60]) == labels[:60].astype(str)) > 0.75


def test_augmented_copies_do_not_raise_the_estimate_for_similar_classes(download_weights, tmp_path):
    download_weights(DINOV2)
    paths = [sorted((find_real_set("clothing") / "train" / name).iterdir())[:50] for name in ("Shirt", "Longsleeve")]
    originals = [Image.open(path).convert("RGB").resize((56, 56)) for path in (*paths[0], *paths[1])]
    images, sources = repeat_sources(originals, create_augmented_copies)
    plain, augmented = (
        tailwise.train(data, tmp_path / name, mode="frozen", image_size=56).metrics["validation"]["balanced_accuracy"]
        for name, data in (("plain", (originals, np.arange(100) // 50)), ("augmented", (images, sources // 50)))
    )
    assert augmented < plain + 0.03


def test_a_class_that_is_only_in_validation_counts_as_errors(tmp_path, run_cli):
    write_digit_directories(tmp_path / "data" / "train", {"a": (0, 40), "b": (1, 40)})
    write_digit_directories(tmp_path / "data" / "val", {"a": (0, 10), "b": (1, 10), "c": (2, 10)}, skip=100)
    assert "count as mistakes: c" in run_cli("inspect", tmp_path / "data").out
    classifier = tailwise.train(tmp_path / "data", tmp_path / "run", **FAST_CNN_OPTIONS)
    scores = classifier.metrics["validation"]
    assert scores["unknown_classes"] == ["c"] and scores["classes"]["c"]["recall"] == 0
    assert scores["balanced_accuracy"] == pytest.approx(classifier.evaluate(tmp_path / "data").balanced_accuracy)
    assert "counted as errors: c" in (tmp_path / "run" / "report.html").read_text("utf-8")
    assert run_cli("decide", tmp_path / "run", "--normal", "a", "--max-missed", 0.2).status == 0
    assert tailwise.decide(classifier, goal="f1").metrics["validation"]["classes"]["c"]["support"] == 10


def recompress_image(image):
    image.resize((60, 60)).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return Image.open(buffer)


@pytest.mark.parametrize("split", ["validation", "test"])
@pytest.mark.parametrize("copy_image", [Image.Image.copy, recompress_image, ImageOps.mirror])
def test_leaked_images_are_left_out_and_counted(split, copy_image, tmp_path):
    images, labels = crop_sources()[:80], np.arange(80) % 2
    held_out = ([*map(copy_image, images[:10]), *images[60:]], labels[:30])
    classifier = tailwise.train({"train": (images[:60], labels[:60]), split: held_out}, tmp_path, **LENET_OPTIONS)
    assert (classifier.metrics[split]["images"], classifier.metrics[split]["leaked_images"]) == (20, 10)
    assert "10 leaked images are left out" in (tmp_path / "report.html").read_text("utf-8")
    assert classifier.evaluate(held_out).overlap_images == 10


def test_training_images_are_held_out_if_every_validation_image_leaks(tmp_path):
    pairs = load_digit_pairs(40, 30)
    metrics = tailwise.train(dict.fromkeys(("train", "validation", "test"), pairs), tmp_path, **LENET_OPTIONS).metrics
    assert "training images" in metrics["held_out_by"] and metrics["validation"]["leaked_images"] == 70
    assert metrics["test"] is None and "no test score: all 70" in (tmp_path / "report.html").read_text("utf-8")


def test_groups_shared_with_a_separate_test_table_are_found(tmp_path):
    images, labels = load_digit_pairs(30, 30)
    rows = [f"{save_image(tmp_path / f'{index}.png', images[index]).name},{labels[index]}" for index in range(60)]
    train_rows = [f"{row},p{index // 6}" for index, row in enumerate(rows) if index % 3]
    test_rows = [f"{row},{'p' if index % 2 else 'q'}{index // 6}" for index, row in enumerate(rows) if not index % 3]
    for name, lines in (("train", train_rows), ("test", test_rows)):
        (tmp_path / f"{name}.csv").write_text("\n".join(["image,label,patient", *lines]))
    options = {"test": tmp_path / "test.csv", "group": "patient"}
    metrics = tailwise.train(tmp_path / "train.csv", tmp_path / "run", **options, **LENET_OPTIONS).metrics
    assert len(metrics["findings"][kinds.LEAKED_GROUPS]) == 10
    assert (metrics["test"]["images"], metrics["test"]["leaked_images"]) == (10, 10)


def test_evaluate_states_its_overlap_with_the_training_images(cnn_classifier, digits, run_cli):
    result = run_cli("evaluate", cnn_classifier.directory.path, digits / "train")
    assert "Overlap: 205 of these 205 images" in result.out
    scores = json.loads(run_cli("evaluate", cnn_classifier.directory.path, digits / "train", "--json").out)
    assert (scores["overlap_images"], scores["without_overlap"]) == (205, None)
    mixed = cnn_classifier.evaluate(
        (np.concatenate([load_digit_images(3, 5), load_digit_images(3, 20, 150)]), ["three"] * 25)
    )
    assert (mixed.overlap_images, mixed.without_overlap["images"]) == (5, 20)


def test_one_image_classes_take_few_images_of_other_classes(download_weights, tmp_path):
    download_weights(DINOV2)
    images = np.concatenate([load_digit_images(digit, count) for digit, count in ((1, 110), (3, 110), (8, 1), (9, 1))])
    classifier = tailwise.train((images, np.repeat(list("abcd"), (110, 110, 1, 1))), tmp_path, **FROZEN)
    labels = classifier.predict(np.concatenate([load_digit_images(digit, 70, 110) for digit in (1, 3)]))
    assert labels.count("c") + labels.count("d") <= 4
