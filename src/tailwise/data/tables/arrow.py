"""Arrow tables with embedded images, in the Hugging Face Hub's layout."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import pyarrow as pa

from tailwise.data.indicators import RowLabels
from tailwise.data.labels import format_cell, normalize_number
from tailwise.data.readers.base import ReadRequest
from tailwise.data.samples import ImageSet, Sample
from tailwise.data.tables import columns
from tailwise.data.tables.label_columns import create_named_labels, find_indicator_columns, read_row_labels
from tailwise.data.tables.table import Table
from tailwise.utils.errors import InputError, format_truncated_list

BATCH_ROW_COUNT = 64

type BatchReader = Callable[[list[str]], Iterable[Any]]
"""Returns the record batches of the named columns."""


def find_image_columns(schema: pa.Schema) -> list[int]:
    """Return the indices of the columns of encoded images: binary, or a struct with a `bytes` field."""
    return [
        index
        for index, data_type in enumerate(schema.types)
        if pa.types.is_binary(data_type)
        or pa.types.is_large_binary(data_type)
        or (pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0)
    ]


def iter_arrow_samples(
    origin: Path, schema: pa.Schema, read_batches: BatchReader, split: str, request: ReadRequest, image_set: ImageSet
) -> Iterator[tuple[Sample, bytes]]:
    """Yield a sample and its image's content for each row, for `collect_samples`. Findings go to `image_set`."""
    header, image_columns = schema.names, find_image_columns(schema)
    if not image_columns:
        raise InputError(f"{origin} has no column of images. Its columns are {format_truncated_list(header, 30)}.")
    if name := request.options.image_column:
        image_column = columns.find_named_column(header, name, "--image-column")
        if image_column not in image_columns:
            raise InputError(f"--image-column: the column {name!r} of {origin} does not hold images.")
    else:
        image_column = columns.choose_column(origin, header, image_columns, "image")
    group_column = columns.find_group_column(header, request)
    box_columns, is_extent = columns.find_box_columns(header)
    labels: Iterable[RowLabels] = repeat(RowLabels())
    if request.is_labelled:
        candidates = [c for c in range(len(header)) if c not in {*image_columns, group_column, *box_columns}]
        labels = _read_labels(origin, schema, read_batches, candidates, request, image_set)
    rows = zip(_iter_rows(read_batches, header, [image_column, group_column, *box_columns]), labels, strict=False)
    first_names: dict[bytes, str] = {}
    for number, ((cell, group, *coordinates), row_labels) in enumerate(rows):
        content, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        name = f"{origin}#{number}" + (f" ({path})" if path else "")
        source = str(origin.parent / path) if path and not content else ""
        box = columns.parse_box([format_cell(value) for value in coordinates], is_extent) if coordinates else None
        if box:  # Each row repeats its image, and boxes are grouped by the image's name.
            name = first_names.setdefault(hashlib.sha256(content or os.fsencode(source)).digest(), name)
        sample = Sample(source, name, "", split, normalize_number(format_cell(group)), box)
        yield row_labels.apply_to(sample), content or b""


def _iter_rows(read_batches: BatchReader, header: list[str], selected: Sequence[int | None]) -> Iterator[tuple]:
    """Yield the cells of the `selected` columns in each row, with None where a column is None."""
    for batch in read_batches(list({header[column]: None for column in selected if column is not None})):
        yield from zip(
            *([None] * len(batch) if c is None else batch[header[c]].to_pylist() for c in selected), strict=True
        )


def _read_labels(
    origin: Path,
    schema: pa.Schema,
    read_batches: BatchReader,
    candidates: list[int],
    request: ReadRequest,
    image_set: ImageSet,
) -> list[RowLabels]:
    """Return the labels of each row: from the named columns, or else from the likeliest of `candidates`."""
    header, class_names = schema.names, _read_class_names(schema)

    def read_table(selected: list[int]) -> Table:
        rows = [list(map(format_cell, row)) for row in _iter_rows(read_batches, header, selected)]
        return Table(str(origin), [header[c] for c in selected], rows, [f"row {n}" for n in range(len(rows))])

    selected = [
        columns.find_named_column(header, name, "--label-column") for name in request.select_label_columns(header)
    ]
    candidates = [index for index in candidates if header[index] in class_names] or candidates
    if not selected and not any(columns.normalize_name(header[c]) in columns.LABEL_NAMES for c in candidates):
        scalar = [c for c in candidates if not pa.types.is_nested(schema[c].type) and header[c] not in class_names]
        indicators = find_indicator_columns(read_table(scalar), range(len(scalar)), request) if len(scalar) > 1 else []
        selected = [scalar[index] for index in indicators]
    is_single_indicator = request.options.task == "multilabel" and any(
        header[c] not in class_names and not pa.types.is_nested(schema[c].type) for c in selected
    )
    if len(selected) > 1 or is_single_indicator:
        return read_row_labels(read_table(selected), list(range(len(selected))), request, image_set)
    column = selected[0] if selected else columns.choose_column(origin, header, candidates, "label")
    item_type = getattr(schema[column].type, "value_type", schema[column].type)
    if pa.types.is_nested(item_type):
        raise InputError(f"The column {header[column]!r} of {origin} holds objects. Give names, or lists of names.")
    names = class_names.get(header[column])
    return [create_named_labels(value, names) for (value,) in _iter_rows(read_batches, header, [column])]


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column."""
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    try:
        features = json.loads(schema.metadata[b"huggingface"]).get("info", {}).get("features", {})
        # The class names of a list column are those of its items.
        features = {
            name: item[0] if isinstance(item, list) else item.get("feature", item) for name, item in features.items()
        }
        return {name: list(feature["names"]) for name, feature in features.items() if "names" in feature}
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"The class names in the `huggingface` metadata are damaged: {error}.") from error
