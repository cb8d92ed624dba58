"""Which image file a table's row is matched to."""

import json
import sys
from pathlib import Path

import pytest
from data.data_helpers import get_findings, read_samples
from data.source_writers import write_csv, write_file

import tailwise
from tailwise.config.reader import ReaderOptions
from tailwise.data.readers.registry import read_source


def match_cells(root, files, cells, header=("image",)):
    """Return the matched paths relative to `root`, and the findings."""
    for name in files:
        write_file(root / name, b"")
    rows = [[*header, "label"], *([*cell.split("|"), "x"] for cell in cells)]
    image_set = read_source(write_csv(root / "labels.csv", rows), ReaderOptions())
    paths = [Path(sample.path).relative_to(root).as_posix() for sample in image_set.samples]
    return paths, {"findings": image_set.findings}


@pytest.mark.parametrize(
    ("other_files", "absent"),
    [
        (["masks/c.png"], "c.jpg"),
        (["c.png"], "c.jpg"),
        (["7.jpg"], "007.jpg"),
        (["007.jpg"], "7.jpg"),
        (["masks/c.jpg"], "c.jpg"),
        (["small/a.jpg", "small/b.jpg", "small/c.jpg"], "c.jpg"),
        (["cam2/c.jpg"], "cam1/c.jpg"),
        (["c.jpg"], "cam1/c.jpg"),
    ],
)
def test_an_absent_image_is_not_replaced_by_a_similar_name(tmp_path, other_files, absent):
    paths, summary = match_cells(tmp_path, ["a.jpg", "b.jpg", *other_files], ["a.jpg", "b.jpg", absent])
    assert paths == ["a.jpg", "b.jpg"]
    assert get_findings(summary, "not found") == [f"row 4 ({absent})"]


@pytest.mark.parametrize(
    ("files", "cells"),
    [
        (["a.png", "b.png"], ["a.jpg", "b.jpg"]),
        (["007.jpg", "100.jpg", "101.jpg"], ["7", "100", "101.0"]),
        (["7.jpg", "8.jpg"], ["007.jpg", "008.jpg"]),
        (["new/a.jpg", "new/b.jpg"], ["old/a.jpg", "old/b.jpg"]),
    ],
)
def test_a_looser_match_that_the_whole_table_needs_is_reported(tmp_path, files, cells):
    paths, summary = match_cells(tmp_path, files, cells)
    assert paths == files and get_findings(summary, "whole table needs")


@pytest.mark.parametrize(
    ("file", "cell"),
    [
        ("a.jpg", "/data/upload/1/8f3a2c1d-a.jpg"),
        ("8f3a2c1d-a.jpg", "/data/upload/1/8f3a2c1d-a.jpg"),
        ("day 1/my photo (2).jpg", "/data/upload/12/8f3a2c1d-my_photo_2.jpg"),
        ("day 1/a.jpg", "/data/local-files/?d=shots/day%201/a.jpg"),
        ("a.jpg", "s3://bucket/shots/a.jpg"),
    ],
)
def test_label_studio_addresses(tmp_path, file, cell):
    assert match_cells(tmp_path, [file, "other.jpg"], [cell])[0] == [file]
    export = write_file(tmp_path / "min.json", json.dumps([{"image": cell, "id": 1, "choice": "x", "annotator": 1}]))
    assert [(sample.path, sample.label) for sample in read_samples(export)] == [(str(tmp_path / file), "x")]


def test_two_uploads_of_one_name_are_not_matched_to_one_file(tmp_path):
    with pytest.raises(tailwise.InputError, match="both match"):
        match_cells(tmp_path, ["a.jpg"], [f"/data/upload/1/{digit * 8}-a.jpg" for digit in "12"])


def test_one_name_in_two_directories_needs_a_column_that_names_the_directory(tmp_path):
    files = ["cam1/IMG_1.JPG", "cam2/IMG_1.JPG", "cam1/IMG_2.JPG"]
    with pytest.raises(tailwise.InputError, match=r"cam1.*cam2"):
        match_cells(tmp_path, files, ["IMG_1.JPG"])
    cells = [name.replace("/", "|") for name in (*files, "cam2/IMG_2.JPG")]
    paths, summary = match_cells(tmp_path, files, cells, ("camera", "image"))
    assert paths == files and get_findings(summary, "not found") == ["row 5 (IMG_2.JPG)"]


def count_function_calls(function, *arguments):
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize("template", ["p{0}|scan.bmp", "p{0}|C:/old/p{0}/scan.bmp"])
def test_work_is_linear_when_every_file_has_one_name(tmp_path, template):
    call_counts = []
    for count in (100, 400):
        root, files = tmp_path / str(count), [f"p{index}/scan.bmp" for index in range(count)]
        assert match_cells(root, files, map(template.format, range(count)), ("patient", "image"))[0] == files
        call_counts.append(count_function_calls(read_samples, root / "labels.csv"))
    assert call_counts[1] < 5 * call_counts[0]
