"""What every reader must do: give the same samples and pixels, in every command."""

from collections import Counter

import numpy as np
import pytest
from data.data_helpers import iter_mutations, load_dataset, read_samples
from data.source_writers import BOX_WRITERS, BOXES, IMAGE_WRITERS
from helpers import load_digit_pairs, run_python
from PIL import Image

import tailwise
from tailwise.config.reader import ReaderOptions
from tailwise.data.decoding import decode_images
from tailwise.data.inputs import iter_prediction_inputs
from tailwise.data.readers.base import ReadRequest
from tailwise.data.readers.registry import READERS, find_reader

IMAGES = load_digit_pairs(6, 4)[0].repeat(4, 1).repeat(5, 2)
LABELS = ["no"] * 6 + ["yes"] * 4
TRAIN_OPTIONS = {"model": "lenet", "epochs": 1, "alpha": 2}


def create_hub_dataset(root, images, labels):
    import datasets

    return datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images)), "label": labels})


def create_data_frame(root, images, labels):
    import pandas as pd

    frame = pd.read_csv(IMAGE_WRITERS["csv"](root, images, labels))
    return frame.assign(image=[root / "images" / name for name in frame["image"]])


def create_image_frame(root, images, labels):
    import pandas as pd

    return pd.DataFrame({"image": list(map(Image.fromarray, images)), "label": labels})


MEMORY_WRITERS = {"pairs": lambda root, images, labels: (images, labels), "hub dataset": create_hub_dataset}
WRITERS = {
    **IMAGE_WRITERS,
    **BOX_WRITERS,
    **MEMORY_WRITERS,
    "data frame": create_data_frame,
    "image frame": create_image_frame,
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp("source"), IMAGES, LABELS) for name, write in WRITERS.items()}


def get_reference_name(name):
    return "box table" if name in BOX_WRITERS else "png"


def test_every_reader_is_covered(sources):
    assert {find_reader(ReadRequest(source, ReaderOptions())) for source in sources.values()} == set(READERS)


@pytest.mark.parametrize("name", WRITERS)
def test_samples_and_pixels_equal_those_of_the_reference_format(sources, name):
    dataset, expected = load_dataset(sources[name]), load_dataset(sources[get_reference_name(name)])
    assert not dataset.findings
    assert [(sample.label, sample.box) for sample in dataset.samples] == [(s.label, s.box) for s in expected.samples]
    assert len({sample.name for sample in dataset.samples}) == len(dataset.samples)
    np.testing.assert_array_equal(dataset.pixels, expected.pixels)
    if name in BOX_WRITERS:
        assert [sample.box for sample in dataset.samples] == BOXES * len(IMAGES)
        assert set(Counter(sample.group for sample in dataset.samples).values()) == {len(BOXES)}
    else:
        np.testing.assert_array_equal(dataset.pixels[..., 0], IMAGES)


@pytest.mark.parametrize("name", WRITERS)
def test_merge_and_ignore_apply(sources, name):
    assert {sample.label for sample in read_samples(sources[name], merge={"no": "other"}, ignore=["yes"])} == {"other"}


@pytest.mark.parametrize("name", WRITERS)
def test_an_unknown_group_column_is_refused(sources, name):
    with pytest.raises(tailwise.InputError, match=r"--group.*patient"):
        read_samples(sources[name], group="patient")


@pytest.mark.parametrize("name", [name for name in WRITERS if name not in MEMORY_WRITERS])
def test_prediction_decodes_the_pixels_of_training(sources, name):
    dataset = load_dataset(sources[name])
    inputs = list(iter_prediction_inputs(sources[name], ReaderOptions(), prefer_boxes=name in BOX_WRITERS))
    assert [item.box for item in inputs] == [sample.box for sample in dataset.samples]
    decoded = decode_images([item.source for item in inputs], dataset.preprocessing)
    np.testing.assert_array_equal([image.pixels for image in decoded], dataset.pixels)


@pytest.fixture(scope="module")
def classifiers(sources, tmp_path_factory):
    """One run per distinct preprocessing. Formats with equal pixels would train equal models."""
    names = ("png", "tiff, 12-bit colour", "dicom", "yolo")
    return {name: tailwise.train(sources[name], tmp_path_factory.mktemp("run"), **TRAIN_OPTIONS) for name in names}


@pytest.mark.parametrize("name", WRITERS)
def test_inspect_evaluate_and_predict_agree_with_the_reference_format(sources, classifiers, name):
    source, reference = sources[name], sources[get_reference_name(name)]
    run_name = "yolo" if name in BOX_WRITERS else "tiff, 12-bit colour" if "12-bit" in name else "png"
    classifier = classifiers.get(name, classifiers[run_name])
    assert tailwise.inspect(source)["classes"] == tailwise.inspect(reference)["classes"]
    assert classifier.evaluate(source).balanced_accuracy == classifier.evaluate(reference).balanced_accuracy
    probabilities = classifier.predict_proba(IMAGES if name in MEMORY_WRITERS else source)
    np.testing.assert_allclose(probabilities, classifier.predict_proba(reference), atol=1e-5)


@pytest.mark.parametrize("name", [name for name in (*IMAGE_WRITERS, *BOX_WRITERS) if "directory" not in name][5:])
def test_a_corrupted_source_gives_samples_or_an_input_error(tmp_path, name):
    source = WRITERS[name](tmp_path, IMAGES[5:7], LABELS[5:7])
    for path in {path.suffix: path for path in sorted(tmp_path.rglob("*.*")) if path.suffix != ".png"}.values():
        original, error_count = path.read_bytes(), 0
        for content in iter_mutations(original, 60, keep_length=path.suffix in (".xlsx", ".ods", ".parquet")):
            path.write_bytes(content)
            try:
                assert read_samples(source)
            except tailwise.InputError:
                error_count += 1
        assert error_count
        path.write_bytes(original)


def test_reading_plain_images_imports_no_format_library(sources):
    script = (
        "import sys; from tailwise.data import inputs, decoding; from tailwise.config.reader import ReaderOptions\n"
        "sources = [item.source for item in inputs.iter_prediction_inputs(sys.argv[1], ReaderOptions())]\n"
        "decoding.decode_images(sources, decoding.Preprocessing(size=(8, 8), ranges={}, decoder_version=2))\n"
        "print(*sys.modules)"
    )
    libraries = {"pyarrow", "pandas", "tifffile", "pydicom", "imagecodecs", "openpyxl", "chardet", "yaml", "torch"}
    assert not libraries & set(run_python("-c", script, sources["png"]).split())
