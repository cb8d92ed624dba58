"""Selection of a reader for a data source, and the processing that all readers share."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tailwise.config.reader import ReaderOptions
from tailwise.data.boxes import group_boxes_by_image
from tailwise.data.labels import normalize_number
from tailwise.data.readers import (
    coco,
    data_frame,
    directories,
    hub_dataset,
    hub_metadata,
    json_lines,
    label_studio,
    label_table,
    pairs,
    parquet,
    voc,
    yolo,
)
from tailwise.data.readers.base import Reader, ReadRequest
from tailwise.data.samples import SPLIT_ALIASES, UNLISTED_IMAGES, ImageSet, normalize_text
from tailwise.data.task_detection import finish_multilabel_set, mark_unlisted_labels, resolve_task
from tailwise.utils.errors import InputError, check_choice
from tailwise.utils.hub import download_dataset
from tailwise.utils.limits import MAX_CLASSES

IGNORED = "images of ignored labels, left out"

READERS: tuple[Reader, ...] = (
    *(hub_metadata, parquet, coco, voc, yolo, directories),
    *(label_studio, label_table, json_lines),
    *(hub_dataset, data_frame, pairs),
)
"""In order of precedence: the first whose `can_read` is true reads the source."""


def find_reader(request: ReadRequest) -> Reader | None:
    """Return the first reader that can read the source."""
    return next((reader for reader in READERS if reader.can_read(request)), None)


def read_source(
    data: Any, options: ReaderOptions, known_labels: Sequence[str] = (), run_label_columns: Sequence[str] = ()
) -> ImageSet:
    """Read a path, a Hub address, an object in memory, or a mapping of those by split name.

    `known_labels` are the classes of the model that the data will be scored with. Without them, each label in
    `options.merge` and `options.ignore` must occur in the data. `run_label_columns` are those that the model was
    trained from, if the user named any.
    """
    request = ReadRequest(data, options, run_label_columns=run_label_columns)
    return _resolve_labels(read_request(request), options, known_labels)


def read_with_test(data: Any, test: Any, options: ReaderOptions) -> ImageSet:
    """Read `data`. If `test` is not None, its evaluation split replaces the test split of `data`."""
    image_set = read_source(data, options)
    if test is None:
        return image_set
    options = replace(options, task=image_set.task)
    test_set = read_request(ReadRequest(test, options, name="test", is_test_set=True))
    test_set = _resolve_labels(test_set, options, image_set.classes).select_evaluation_split()
    image_set = image_set.select_splits("train", "validation")
    _extend_split(image_set, test_set, "test")
    return image_set


def read_request(request: ReadRequest) -> ImageSet:
    """Read a source with its reader, without resolving the task or applying `merge` and `ignore`."""
    data = request.data
    if isinstance(data, Mapping):
        image_set = ImageSet()
        for name, split_data in data.items():
            if name not in SPLIT_ALIASES:
                raise InputError(f"A split must be named train, validation or test, got {name!r}.")
            split = SPLIT_ALIASES[name]
            _extend_split(image_set, read_request(replace(request, data=split_data, name=split)), split)
    else:
        if isinstance(data, str | os.PathLike):
            request = replace(request, data=_resolve_path(os.fspath(data)))
        if (reader := find_reader(request)) is None:
            name = request.data if isinstance(request.data, Path) else f"A {type(data).__name__}"
            raise InputError(
                f"{name} is not a supported data source. Give a directory of class directories, a label table, "
                "an annotation file, Parquet, a data set or (images, labels)."
            )
        image_set = reader.read_samples(request)
        if any(sample.box for sample in image_set.samples):
            image_set.samples = group_boxes_by_image(image_set.samples)
    image_set.bands = request.options.parse_bands()
    return image_set


def _resolve_path(address: str) -> Path:
    path = download_dataset(address) if address.startswith("hf://") else Path(address).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    return path


def _extend_split(image_set: ImageSet, other: ImageSet, split: str) -> None:
    image_set.samples += [sample._replace(split=split) for sample in other.samples]
    image_set.merged_spellings += other.merged_spellings
    image_set.has_label_texts |= other.has_label_texts
    image_set.has_annotator_rows |= other.has_annotator_rows
    image_set.indicator_labels |= other.indicator_labels
    for kind, names in other.findings.items():
        image_set.findings[kind] += names
    # Two tables that share an image directory each report the images of the other as unlisted.
    listed = {sample.path for sample in image_set.samples}
    unlisted = dict.fromkeys(image_set.findings[UNLISTED_IMAGES])
    image_set.findings[UNLISTED_IMAGES] = [path for path in unlisted if path not in listed]


def _resolve_labels(image_set: ImageSet, options: ReaderOptions, known_labels: Sequence[str]) -> ImageSet:
    resolve_task(image_set, options, known_labels)
    labels = dict.fromkeys([*image_set.classes, *image_set.empty_classes, *image_set.indicator_labels])

    def resolve_label(text: str) -> str:
        label = normalize_text(text)
        return normalize_number(label) if label not in labels and normalize_number(label) in labels else label

    merge = {resolve_label(old): resolve_label(new) for old, new in options.merge.items()}
    ignore = set(map(resolve_label, options.ignore))
    for label in () if known_labels else (*merge, *ignore):
        check_choice("label", label, labels)
    if image_set.task == "multilabel":  # An image keeps its other labels.
        merge |= dict.fromkeys(ignore, "")
        image_set.samples = [sample.rename_labels(merge) for sample in image_set.samples]
        image_set.indicator_labels = {new: None for old in image_set.indicator_labels if (new := merge.get(old, old))}
        finish_multilabel_set(image_set)
        mark_unlisted_labels(image_set, known_labels)
    else:
        image_set.findings[IGNORED] += [sample.name for sample in image_set.samples if sample.label in ignore]
        image_set.samples = [sample.rename_labels(merge) for sample in image_set.samples if sample.label not in ignore]
    image_set.empty_classes = [name for name in image_set.empty_classes if name not in (*ignore, *merge)]
    if not image_set.samples:
        raise InputError("The data holds no labelled images.")
    if (class_count := len(image_set.classes)) > MAX_CLASSES:
        raise InputError(
            f"The data has {class_count:,} classes, and the limit is {MAX_CLASSES:,}. Check --label-column."
        )
    return image_set
