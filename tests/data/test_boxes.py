"""Boxes: their crops, their errors, and the particulars of each annotation format."""

import json

import numpy as np
import pytest
from data.data_helpers import get_findings, load_dataset, measure_error, read_samples
from data.source_writers import BOX_WRITERS, BOXES, encode_image, write_csv, write_file
from helpers import load_digit_images, load_photo, save_image
from PIL import Image, PngImagePlugin

import tailwise
from tailwise.config.reader import ReaderOptions
from tailwise.data.decoding import batch_sources, decode_images
from tailwise.data.inputs import iter_prediction_inputs
from tailwise.data.samples import Box, ImageRegion

HEADER = ["image", "label", "xmin", "ymin", "xmax", "ymax"]
IMAGES = load_digit_images(0, 2).repeat(4, 1).repeat(4, 2)


@pytest.fixture
def root(tmp_path):
    save_image(tmp_path / "a.png", load_photo())
    save_image(tmp_path / "b.png", load_photo().rotate(180))
    return tmp_path


def test_a_crop_is_the_square_around_the_upright_box_with_its_margin(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = str(save_image(tmp_path / "a.png", load_photo().transpose(Image.Transpose.ROTATE_90), exif=exif))
    pixels = np.asarray(load_photo())
    assert measure_error(ImageRegion(path, Box(40, 25, 60, 35)), pixels[15:45, 35:65], box_margin=0.25) == 0
    assert measure_error(ImageRegion(path, Box(-5, 0, 20, 20)), pixels[:25, :25], box_margin=0.25) == 0
    assert measure_error(path, pixels, box_margin=0.25) == 0


def test_invalid_boxes_are_reported_by_row(root):
    boxes = [
        (1, 1, 9, 9),
        (5, 5, 5, 9),
        (9, 9, 1, 1),
        (100, 0, 120, 9),
        ("", "", "", ""),
        (1, 1, "x", 9),
        ("1,5", 1, 9, 9),
    ]
    table = write_csv(root / "boxes.csv", [HEADER, *(["a.png", "x", *box] for box in boxes)])
    summary = tailwise.inspect(table)
    assert summary["classes"] == {"x": 2}
    for number, finding in zip(range(3, 8), get_findings(summary, "empty or outside"), strict=True):
        assert f"row {number}:" in finding


@pytest.mark.parametrize("cell", ["1200.25", "1200,25", "1,200.25", "1.200,25", "1\xa0200,25", "１２００．２５"])
def test_spellings_of_a_coordinate(root, cell):
    assert read_samples(write_csv(root / "t.csv", [HEADER, ["a.png", "x", 1, 1, cell, 9]]))[0].box.xmax == 1200.25


def test_prediction_needs_no_labels_and_keeps_every_row(root):
    rows = [["a.png", 1, 1, 9, 9], ["gone.png", 1, 1, 9, 9], ["b.png", 5, 5, 5, 5]]
    table = write_csv(root / "boxes.csv", [["file", "x1", "y1", "x2", "y2"], *rows])
    inputs = list(iter_prediction_inputs(table, ReaderOptions()))
    assert [(item.path, *item.box) for item in inputs] == [(str(root / name), *box) for name, *box in rows]
    preprocessing = load_dataset(([load_photo()], ["x"])).preprocessing
    assert [bool(image.error) for image in decode_images([item.source for item in inputs], preprocessing)] == [
        False,
        True,
        True,
    ]


def test_an_image_is_decoded_once_for_all_its_boxes(root, monkeypatch):
    rows = [[name, "x", left, 3, left + 9, 13] for left in range(20) for name in ("a.png", "b.png")]
    table, decoded_sizes = write_csv(root / "boxes.csv", [HEADER, *rows]), []
    load_end = PngImagePlugin.PngImageFile.load_end
    monkeypatch.setattr(
        PngImagePlugin.PngImageFile, "load_end", lambda image: (decoded_sizes.append(image.size), load_end(image))
    )
    dataset = load_dataset(table)
    assert len(decoded_sizes) == 2 and len({header.digest for header in dataset.headers}) == 40
    for batch in batch_sources((item.source for item in iter_prediction_inputs(table, ReaderOptions())), 3):
        decode_images(batch, dataset.preprocessing)
    assert len(decoded_sizes) == 4


def test_boxes_of_one_image_share_the_group_that_any_of_them_names(root):
    rows = [
        [*HEADER, "board"],
        ["a.png", "x", 1, 1, 9, 9, ""],
        ["b.png", "x", 1, 1, 9, 9, 7],
        ["a.png", "y", 2, 2, 9, 9, 7],
    ]
    assert [sample.group for sample in read_samples(write_csv(root / "t.csv", rows), group="board")] == ["7"] * 3
    rows[1][-1] = 8
    with pytest.raises(tailwise.InputError, match=r"a\.png.*--group"):
        read_samples(write_csv(root / "t.csv", rows), group="board")


def test_relative_coordinates_are_scaled_and_ambiguous_columns_are_reported(root):
    table = write_csv(root / "t.csv", [HEADER, ["a.png", "x", 0.25, 0.5, 0.5, 1]])
    assert read_samples(table)[0].box == (24, 32, 48, 64)
    assert get_findings(tailwise.inspect(table), "fractions")
    write_csv(table, [["image", "label", "x", "y", "w", "h"], ["a.png", "x", 1, 1, 9, 9]])
    assert get_findings(tailwise.inspect(table), "not read as boxes")


def test_parquet_rows_with_coordinates_are_boxes(tmp_path):
    import pandas as pd

    rows = [[encode_image(image), "x", *box] for box in BOXES for image in IMAGES]
    pd.DataFrame(rows, columns=HEADER).to_parquet(tmp_path / "boxes.parquet")
    expected = load_dataset(BOX_WRITERS["box table"](tmp_path / "table", IMAGES, ["x", "x"]))
    np.testing.assert_array_equal(load_dataset(tmp_path / "boxes.parquet").pixels, expected.pixels)


def test_coco_files_per_split_with_crowds(tmp_path):
    for split, image in zip(("train", "valid"), IMAGES, strict=True):
        save_image(tmp_path / split / "a.png", image)
        annotations = [{"id": n, "image_id": 0, "category_id": 1, "bbox": [1, 2, 9, 9], "iscrowd": n} for n in (0, 1)]
        content = {
            "images": [{"id": 0, "file_name": "a.png"}],
            "categories": [{"id": 1, "name": "x"}],
            "annotations": annotations,
        }
        write_file(tmp_path / split / "_annotations.coco.json", json.dumps(content))
    summary = tailwise.inspect(tmp_path)
    assert summary["parts"] == {"train": {"x": 1}, "validation": {"x": 1}}
    assert len(get_findings(summary, "crowd")) == 2


def test_yolo_in_roboflow_layout_with_polygons(tmp_path):
    for split, image in zip(("train", "valid"), IMAGES, strict=True):
        save_image(tmp_path / split / "images" / "a.png", image)
        write_file(tmp_path / split / "labels" / "a.txt", "1 0.25 0.5 0.75 0.25 0.5 1\r\n\r\n0 0.5 0.5 0.5 0.5 0.93")
    config = write_file(
        tmp_path / "data.yaml", "train: ../train/images\nval: ../valid/images\nnames:\n  0: no\n  1: 007"
    )
    expected = [("007", (8, 8, 24, 32)), ("no", (8, 8, 24, 24))]
    for source in (tmp_path, config):
        samples = read_samples(source)
        assert [(sample.label, sample.box) for sample in samples] == expected * 2
        assert [sample.split for sample in samples] == ["train"] * 2 + ["validation"] * 2
    for line, message in (("2 .5 .5 .1 .1", "class index 2"), ("0 9 9 20 20", "pixels"), ("0 .5", "class x y")):
        write_file(tmp_path / "train" / "labels" / "a.txt", line)
        with pytest.raises(tailwise.InputError, match=message):
            read_samples(config)


def test_a_yolo_config_cannot_name_a_directory_outside_its_data_set(tmp_path):
    BOX_WRITERS["yolo"](tmp_path / "other", IMAGES, ["x", "x"])
    config = write_file(
        tmp_path / "config" / "data.yaml", f"path: {tmp_path / 'other'}\ntrain: images/train\nnames: [x]"
    )
    with pytest.raises(tailwise.InputError, match="--images"):
        read_samples(config)
    assert len(read_samples(config, images=str(tmp_path / "other"))) == 4


def test_yolo_label_files_beside_their_images(root):
    write_file(root / "a.txt", "1 0.5 0.5 0.5 0.5")
    write_file(root / "classes.txt", "cat\ndog\n")
    summary = tailwise.inspect(root)
    assert summary["classes"] == {"dog": 1} and get_findings(summary, "no boxes") == [str(root / "b.png")]
    assert [item.box for item in iter_prediction_inputs(root, ReaderOptions())] == [None, None]


def test_voc_split_lists_renamed_images_and_segmentation_masks(tmp_path):
    directory = BOX_WRITERS["voc"](tmp_path, IMAGES, ["x", "y"])
    write_file(tmp_path / "ImageSets" / "Main" / "val.txt", "img00001\n")
    save_image(tmp_path / "SegmentationClass" / "img00000.png", 0 * IMAGES[0])
    stale = directory / "img00000.xml"
    stale.write_text(stale.read_text().replace("img00000.png", "img00001.png"))
    samples = read_samples(tmp_path)[:: len(BOXES)]
    assert [(sample.path, sample.split) for sample in samples] == [
        (str(tmp_path / "JPEGImages" / "img00000.png"), "train"),
        (str(tmp_path / "JPEGImages" / "img00001.png"), "validation"),
    ]


def test_annotation_files_in_class_directories_do_not_replace_the_classes(tmp_path):
    for label, image in zip("xy", IMAGES, strict=True):
        save_image(tmp_path / label / "a.png", image)
        write_file(tmp_path / label / "a.txt", "0 0.5 0.5 0.5 0.5")
    write_file(tmp_path / "coco.json", '{"images": [], "annotations": []}')
    assert tailwise.inspect(tmp_path)["classes"] == {"x": 1, "y": 1}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.xml", "a.yaml", "a.ods"])
def test_annotation_files_past_their_size_limit_are_refused(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(257 * 2**20)
    with pytest.raises(tailwise.InputError, match="limit"):
        read_samples(tmp_path / name)
