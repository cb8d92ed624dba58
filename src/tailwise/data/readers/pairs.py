"""(image, label) pairs in memory: a tuple of two sequences, a PyTorch `Dataset`, or any iterable."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tailwise.data.indicators import RowLabels, are_indicator_vectors, convert_indicator_rows
from tailwise.data.labels import format_cell, list_items, merge_spellings
from tailwise.data.readers.base import ReadRequest
from tailwise.data.readers.embedded import collect_samples, serialize_image
from tailwise.data.samples import ImageSet, Sample
from tailwise.data.tables.label_columns import create_named_labels, read_row_labels
from tailwise.data.tables.table import Table
from tailwise.utils.errors import InputError


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is an iterable or indexable object."""
    return not isinstance(request.data, Path) and (isinstance(request.data, Iterable) or _is_indexable(request.data))


def read_samples(request: ReadRequest) -> ImageSet:
    """Read the pairs. With a `classes` attribute, integer labels are indices, and a negative one is no label.

    A label may also be a collection of names or indices, or a row of 0 and 1.
    """
    request.reject_column_options("the data is a sequence of (image, label) pairs")
    labels: list[Any] = []
    image_set = collect_samples(_iter_samples(request.data, request.name, labels), ImageSet())
    row_labels = _convert_labels(labels, request, image_set)
    image_set.samples = [row.apply_to(sample) for row, sample in zip(row_labels, image_set.samples, strict=True)]
    merge_spellings(image_set, ignore_case=False)
    return image_set


def _is_indexable(data: Any) -> bool:
    return hasattr(data, "__getitem__") and hasattr(data, "__len__")


def _iter_pairs(data: Any) -> Iterable[Any]:
    if isinstance(data, tuple) and len(data) == 2:
        labels = data[1].toarray() if hasattr(data[1], "toarray") else data[1]
        if len(data[0]) != len(labels):
            raise InputError(f"There are {len(data[0])} images but {len(labels)} labels.")
        rows = labels.astype(object).where(labels.notna(), None).to_numpy() if hasattr(labels, "iloc") else labels
        return zip(data[0], rows, strict=True)
    if hasattr(data, "samples"):  # The files of an ImageFolder, without its random transforms.
        return data.samples
    return (data[index] for index in range(len(data))) if _is_indexable(data) else data


def _iter_samples(data: Any, source_name: str, labels: list[Any]) -> Iterator[tuple[Sample, bytes]]:
    """Yield each sample without its label, which is appended to `labels`."""
    for number, pair in enumerate(_iter_pairs(data)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError("Each example must be a pair (image, label). Pass arrays as a tuple (images, labels).")
        image, label = pair
        path = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
        name = path or f"{source_name}#{number}"
        labels.append(label := label.tolist() if hasattr(label, "tolist") else label)
        if any(isinstance(item, dict) or list_items(item) is not None for item in list_items(label) or ()):
            raise InputError(f"The label of {name} is nested. Give a name, an index, or a flat list of them.")
        yield Sample(path, name, ""), b"" if path else serialize_image(image)


def _convert_labels(labels: list[Any], request: ReadRequest, image_set: ImageSet) -> list[RowLabels]:
    """Decide for all labels together whether they are rows of indicators: [0, 1] alone could be two indices."""
    data = parent = request.data
    names = [sample.name for sample in image_set.samples]
    rows = [list(map(format_cell, label)) if isinstance(label, list | tuple) else [] for label in labels]
    if isinstance(data, tuple) and hasattr(data[-1], "columns"):
        table = Table("the DataFrame of labels", list(map(format_cell, data[-1].columns)), rows, names)
        return read_row_labels(table, list(range(len(table.header))), request, image_set)
    while hasattr(parent, "dataset"):  # A Subset leaves the class names with its parent.
        parent = parent.dataset
    if (class_names := getattr(parent, "classes", None)) is None:
        return [RowLabels(format_cell(label)) for label in labels]
    if are_indicator_vectors(rows) and len(rows[0]) == len(class_names):
        return convert_indicator_rows(list(map(format_cell, class_names)), rows, names, image_set)
    for name, label in zip(names, labels, strict=True):
        for item in list_items(label) or [label]:
            if isinstance(item, int | float) and (item >= len(class_names) or item % 1 > 0):
                raise InputError(f"The label of {name} is {label}, but `classes` has only {len(class_names)} names.")
    return [create_named_labels(label, class_names) for label in labels]
