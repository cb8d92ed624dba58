"""A table's label columns: one of names or lists, or several of 0 and 1, which are called indicator columns."""

from collections.abc import Collection, Sequence
from typing import Any

from tailwise.data.indicators import RowLabels, convert_indicator_rows, create_row_labels, parse_indicator
from tailwise.data.labels import format_cell, format_label, list_items
from tailwise.data.readers.base import ReadRequest
from tailwise.data.samples import ImageSet
from tailwise.data.tables.columns import LABEL_NAMES, choose_column, find_named_column, normalize_name
from tailwise.data.tables.table import Table
from tailwise.utils.errors import InputError

_IDENTIFIER_NAMES = {"id", "patient", "patientid", "subject", "subjectid", "group", "batch", "fold"}
_SPLIT_FLAG_NAMES = {"istrain", "istest", "isval"}
_PRESENCE_NAMES = {"confidence", "present", "positive", "value"}
_MAX_INVALID_CELL_FRACTION = 0.05
"""A column with no more invalid cells than this, or with one, is an indicator column with typing errors."""


def create_named_labels(value: Any, class_names: Sequence[object] | None) -> RowLabels:
    """Return the labels of a value or a list. With `class_names`, numbers are indices, and no name is ever split."""
    if class_names is None:
        return RowLabels(format_cell(value))
    items = list_items(value)
    labels = tuple(filter(None, (format_label(item, class_names) for item in ([value] if items is None else items))))
    return RowLabels(";".join(labels), None if items is None and not labels else labels)


def find_label_columns(table: Table, request: ReadRequest, excluded: Collection[int | None]) -> list[int]:
    """Return the indices of the columns that the options name, or else of those that look like labels."""
    if names := request.select_label_columns(table.header) or list(filter(None, [table.label_column])):
        return [find_named_column(table.header, name, "--label-column") for name in names]
    columns = [column for column in range(len(table.header)) if column not in excluded]
    values = {column: table.get_values(column) for column in columns}
    named = [column for column in columns if normalize_name(table.header[column]) in LABEL_NAMES]
    if indicators := find_indicator_columns(table, columns, request):
        return indicators
    if named and not any(values[column] for column in named):
        return named[:1]
    non_empty = [column for column in columns if values[column]]
    if not non_empty:
        raise InputError(f"{table.name} has no labels: every column but that of the images is empty or absent.")
    # A column without repeats is a row number or a note, unless its name says otherwise.
    repeating = [column for column in non_empty if len(values[column]) < len(table.rows) or column in named]
    column = choose_column(table.name, table.header, repeating or non_empty, "label")
    if normalize_name(table.header[column]) in _IDENTIFIER_NAMES:
        raise InputError(
            f"{table.name} has no label column. If {table.header[column]!r} is one, name it with --label-column."
        )
    return [column]


def find_indicator_columns(table: Table, columns: Sequence[int], request: ReadRequest) -> list[int]:
    """Return those of `columns` that hold one label each, or none if the table has its labels in one column."""
    names = {column: normalize_name(table.header[column]) for column in columns}
    is_multilabel = request.options.task == "multilabel"
    # In a sheet of ticks, the column of a label that no image has is empty.
    columns = [
        column
        for column in columns
        if names[column] not in _IDENTIFIER_NAMES | _SPLIT_FLAG_NAMES
        and (table.get_values(column) or (is_multilabel and table.header[column]))
    ]
    named = {column for column, name in names.items() if name in LABEL_NAMES}
    indicators = [column for column in columns if _is_indicator_column(table, column)]
    if not named <= set(indicators) or not all(map(table.get_values, named)):
        return []
    if named and not is_multilabel:
        is_one_hot = all(sum(parse_indicator(row[c]) == 1 for c in indicators) == 1 for row in table.rows)
        return indicators if is_one_hot and len(indicators) > 1 else []
    selected = [column for column in columns if column in indicators or _has_typing_errors(table, column)]
    has_other_labels = len(selected) < len(columns) and not any(map(table.get_values, indicators))
    return selected if indicators and len(selected) > 1 and not has_other_labels else []


def read_row_labels(table: Table, columns: list[int], request: ReadRequest, image_set: ImageSet) -> list[RowLabels]:
    """Return the labels of each row, and add the findings about them to `image_set`."""
    names = [table.header[column] for column in columns]
    indicators = [column for column in columns if _is_indicator_column(table, column)]
    if nested := table.nested_columns.intersection(names):
        raise InputError(f"The column {min(nested)!r} of {table.name} holds objects. Give names, or lists of names.")
    is_single_indicator = request.options.task == "multilabel" and normalize_name(names[0]) not in LABEL_NAMES
    if indicators == columns and (len(columns) > 1 or (is_single_indicator and table.get_values(columns[0]))):
        if len(set(names)) < len(names) or not all(names):
            raise InputError(f"Each column of 0 and 1 in {table.name} needs a name of its own, got {names}.")
        cell_rows = [[row[column] for column in columns] for row in table.rows]
        return convert_indicator_rows(names, cell_rows, table.locations, image_set)
    if not any(map(table.get_values, columns)):
        raise InputError(f"The label column {names[0]!r} of {table.name} is empty: no row has a value in it.")
    if len(columns) == 1:
        return [RowLabels(row[columns[0]]) for row in table.rows]
    if filled := [column for column in indicators if 1 in map(parse_indicator, table.get_values(column))]:
        other = next(column for column in columns if column not in indicators)
        row_index = next(i for i, row in enumerate(table.rows) if parse_indicator(row[other]) is None)
        raise InputError(
            f"In {table.name}, {table.locations[row_index]} has {table.rows[row_index][other]!r} in the label column "
            f"{table.header[other]!r}. Use 1, 0 or -1, as in the column {table.header[filled[0]]!r}."
        )
    label_sets = [tuple(dict.fromkeys(row[column] for column in columns if row[column])) for row in table.rows]
    return [RowLabels(";".join(labels), labels) for labels in label_sets]


def apply_presence_column(
    table: Table, image_column: int, label_columns: list[int], labels: list[RowLabels]
) -> list[RowLabels]:
    """Return `labels` without those that a column such as `present` denies, in a table of image, label and value."""
    columns = [
        column
        for column, name in enumerate(table.header)
        if normalize_name(name) in _PRESENCE_NAMES and table.get_values(column) and _is_indicator_column(table, column)
    ]
    if len(columns) != 1 or len(label_columns) != 1 or columns == label_columns:
        return labels
    pairs = {(row[image_column], row[label_columns[0]]) for row in table.rows}
    values = [parse_indicator(row[columns[0]]) for row in table.rows]
    if len(pairs) < len(table.rows) or len(pairs) < 1.5 * len(table.get_values(image_column)) or set(values) == {1}:
        return labels
    return [create_row_labels([row.label], [value]) for row, value in zip(labels, values, strict=True)]


def _is_indicator_column(table: Table, column: int) -> bool:
    return None not in map(parse_indicator, table.get_values(column))


def _has_typing_errors(table: Table, column: int) -> bool:
    values = [parse_indicator(row[column]) for row in table.rows]
    invalid_count = values.count(None)
    return invalid_count <= min(values.count(1), max(1, _MAX_INVALID_CELL_FRACTION * len(values)))
