"""From a `Table` to samples."""

import math
from collections.abc import Iterable

from tailwise.data.boxes import create_box_sample, scale_relative_boxes
from tailwise.data.file_system import has_image_suffix
from tailwise.data.indicators import RowLabels
from tailwise.data.labels import merge_spellings, normalize_number
from tailwise.data.readers.base import ReadRequest
from tailwise.data.samples import NO_LABEL, SPLIT_ALIASES, UNLISTED_IMAGES, ImageSet, Sample
from tailwise.data.tables import columns
from tailwise.data.tables.file_index import DirectoryMatch, FileIndex, MatchMode, NameMatch, split_path
from tailwise.data.tables.label_columns import apply_presence_column, find_label_columns, read_row_labels
from tailwise.data.tables.matching import MAX_SAMPLED_ROWS, match_rows
from tailwise.data.tables.table import Table
from tailwise.utils.errors import InputError, format_truncated_list

MISSING_IMAGES = "rows whose image was not found, left out"
RELATIVE_BOXES = "tables whose coordinates are all at most 1, read as fractions of the image's size"
AMBIGUOUS_BOXES = "tables with x, y, width and height, not read as boxes (name the columns xmin, ymin, xmax, ymax)"
ASSUMED_ENCODING = "tables that are not Unicode, read as Windows-1252 (if accents are wrong, see --encoding)"
_TOTAL_CELLS = {"", "total", "totals", "sum", "summe", "gesamt", "count"}
_VALIDATION_FLAGS = {"true": "validation", "1": "validation", "false": "train", "0": "train"}


def convert_tables(tables: Iterable[tuple[Table, FileIndex]], request: ReadRequest) -> ImageSet:
    """Return the samples of all tables. Each table's images are looked up in its own index."""
    image_set, image_paths = ImageSet(has_label_texts=True), dict[str, None]()
    for table, index in tables:
        _add_table(image_set, table, index, request)
        image_paths |= dict.fromkeys(index.paths)
    listed = {sample.path for sample in image_set.samples}.union(image_set.findings[NO_LABEL])
    image_set.findings[UNLISTED_IMAGES] += [path for path in image_paths if path not in listed]
    merge_spellings(image_set)
    return image_set


def create_no_match_error(table_name: object, index: FileIndex) -> InputError:
    """Return the error for a table none of whose rows names an image."""
    return InputError(
        f"No row of {table_name} names any of the {len(index.paths):,} images below {index.root}. "
        "If the images are elsewhere, give their directory with --images."
    )


def _add_table(image_set: ImageSet, table: Table, index: FileIndex, request: ReadRequest) -> None:
    if not table.rows:
        raise InputError(f"{table.name} is empty: it has no rows of data.")
    if table.is_encoding_assumed:
        image_set.findings[ASSUMED_ENCODING].append(table.name)
    box_columns, is_extent = columns.find_box_columns(table.header)
    group_column = columns.find_group_column(table.header, request)
    image_column = _find_image_column(table, index, request, box_columns)
    if request.is_labelled:
        _remove_total_row(table, index, image_column, image_set)
    excluded = {image_column, group_column, *box_columns}
    split_column = columns.find_split_column(table, excluded, request.options.list_label_columns())
    labels, label_columns = [RowLabels()] * len(table.rows), []
    if request.is_labelled:
        label_columns = find_label_columns(table, request, {*excluded, split_column})
        labels = read_row_labels(table, label_columns, request, image_set)
        labels = labels if box_columns else apply_presence_column(table, image_column, label_columns, labels)
    hint_columns = [c for c in range(len(table.header)) if c not in (image_column, *label_columns, *box_columns)]
    paths = match_rows(table, index, image_column, hint_columns, [row.label for row in labels], image_set)
    if not any(paths):
        raise create_no_match_error(table.name, index)
    boxes = [columns.parse_box([row[c] for c in box_columns], is_extent) for row in table.rows] if box_columns else []
    coordinates = [value for box in boxes for value in box if not math.isnan(value)]
    if 0 < max(coordinates, default=0) <= 1.001:
        image_set.findings[RELATIVE_BOXES].append(table.name)
        boxes = scale_relative_boxes(boxes, paths)
    names = set(map(columns.normalize_name, table.header))
    if not boxes and {"x", "y"} <= names and ({"w", "h"} <= names or {"width", "height"} <= names):
        image_set.findings[AMBIGUOUS_BOXES].append(table.name)

    for row_index, (row, location, path, row_labels) in enumerate(
        zip(table.rows, table.locations, paths, labels, strict=True)
    ):
        cell, label = row[image_column], row_labels.label
        is_array = label.startswith("[") and label.endswith("]")  # NumPy wraps long lines.
        if "\n" in cell or ("\n" in label and not is_array):
            raise InputError(
                f"In {table.name}, {location} has a line break in its image or label. Is a quote left open?"
            )
        if not request.is_labelled:
            sample = Sample(path := path or str(index.root.joinpath(*split_path(cell))), path, "")
        elif path is None:
            image_set.findings[MISSING_IMAGES].append(f"{location} ({cell})")
            continue
        elif not label and (
            boxes or location in table.unlabelled_locations or (split_column is not None and not row[split_column])
        ):
            image_set.findings[NO_LABEL].append(f"{location} ({cell})" if boxes else path)
            continue
        else:
            split = table.split if split_column is None else _parse_split(table, row_index, split_column)
            group = "" if group_column is None else normalize_number(row[group_column])
            sample = row_labels.apply_to(Sample(path, path, label, split, group))
        image_set.samples.append(create_box_sample(sample, boxes[row_index], location) if boxes else sample)


def _remove_total_row(table: Table, index: FileIndex, image_column: int, image_set: ImageSet) -> None:
    """Remove a last row of sums, which would hide that a column holds only 0 and 1."""
    cell = table.rows[-1][image_column]
    if len(table.rows) > 1 and cell.casefold().rstrip(":") in _TOTAL_CELLS and not index.is_file_reference(cell):
        table.rows.pop()
        image_set.findings[MISSING_IMAGES].append(f"{table.locations.pop()} ({cell})")


def _find_image_column(table: Table, index: FileIndex, request: ReadRequest, box_columns: list[int]) -> int:
    if name := request.options.image_column or table.image_column:
        return columns.find_named_column(table.header, name, "--image-column")
    rows = table.rows[:: len(table.rows) // MAX_SAMPLED_ROWS + 1]
    mode = MatchMode(NameMatch.NUMBER, DirectoryMatch.IGNORED)
    matches = {
        column: [index.find_files(row[column], mode)[:1] for row in rows]
        for column in range(len(table.header))
        if column not in box_columns
    }
    file_counts = {column: len({paths[0] for paths in lists if paths}) for column, lists in matches.items()}
    if not any(file_counts.values()):
        raise create_no_match_error(table.name, index)
    # A row number or a label can pass for a bare id, but never for a file name.
    named = [column for column in matches if file_counts[column] and any(has_image_suffix(row[column]) for row in rows)]
    best_count = max(file_counts[column] for column in named or matches)
    candidates = [column for column in named or matches if file_counts[column] > best_count / 2]
    if all(matches[column] == matches[candidates[0]] for column in candidates):
        return max(candidates, key=lambda column: sum(len(row[column]) for row in rows))
    return columns.choose_column(table.name, table.header, candidates, "image")


def _parse_split(table: Table, row_index: int, column: int) -> str:
    name, value = table.header[column], table.rows[row_index][column]
    splits = _VALIDATION_FLAGS if columns.normalize_name(name) == "isvalid" else SPLIT_ALIASES
    if value.lower() not in splits:
        raise InputError(
            f"In {table.name}, {table.locations[row_index]} has {value!r} in the column {name!r}. "
            f"Use one of {format_truncated_list(splits, 9)}."
        )
    return splits[value.lower()]
