"""Table files (delimited text and workbooks): finding the sheet and the header."""

from collections.abc import Callable
from pathlib import Path

from tailwise.config.reader import ReaderOptions
from tailwise.data.file_system import has_image_suffix
from tailwise.data.samples import SPLIT_ALIASES
from tailwise.data.tables.columns import IMAGE_NAMES, LABEL_NAMES, normalize_name
from tailwise.data.tables.conversion import create_no_match_error
from tailwise.data.tables.delimited import TEXT_SUFFIXES, parse_delimited, read_text
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.spreadsheets import WORKBOOK_SUFFIXES, read_workbook
from tailwise.data.tables.table import Rows, Table, check_cell_count
from tailwise.utils.errors import InputError, format_truncated_list

TABLE_SUFFIXES = TEXT_SUFFIXES + WORKBOOK_SUFFIXES


def read_sheets(path: Path, is_key_cell: Callable[[str], object], encoding: str | None) -> tuple[dict[str, Rows], bool]:
    """Return the rows of each sheet by name, and whether the text encoding was assumed."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return read_workbook(path), False
    text, is_encoding_assumed = read_text(path, encoding)
    return {"": parse_delimited(path, text, is_key_cell)}, is_encoding_assumed


def read_table_file(path: Path, index: FileIndex, options: ReaderOptions) -> list[Table]:
    """Return the one sheet that names images in `index`, or one table per split if the sheets are named so."""
    sheets, is_encoding_assumed = read_sheets(
        path, lambda cell: has_image_suffix(cell) or index.is_file_reference(cell), options.encoding
    )
    first_rows = {name: row for name, rows in sheets.items() if (row := _find_first_data_row(rows, index)) is not None}
    if not first_rows:
        contents = [[row for row in rows if any(row)] for rows in sheets.values()]
        if any(len(rows) > 1 or any(map(has_image_suffix, rows[0])) for rows in contents if rows):
            raise create_no_match_error(path, index)
        raise InputError(
            f"{path} is empty: it has {'a header but no rows of data' if any(contents[:1]) else 'no rows'}."
        )
    if len(first_rows) > 1 and not all(name.lower() in SPLIT_ALIASES for name in first_rows):
        raise InputError(
            f"Several sheets of {path} name images: {format_truncated_list(first_rows)}. Save one as a separate file."
        )
    tables = []
    for name, first_row in first_rows.items():
        tables.append(table := _create_table(str(path), sheets[name], first_row, options))
        table.split = SPLIT_ALIASES[name.lower()] if len(first_rows) > 1 else "train"
        table.is_encoding_assumed = is_encoding_assumed
    return tables


def _find_first_data_row(rows: Rows, index: FileIndex) -> int | None:
    return next((row_index for row_index, row in enumerate(rows) if any(map(index.is_file_reference, row))), None)


def _create_table(name: str, rows: Rows, first_row: int, options: ReaderOptions) -> Table:
    start, header = _find_header(rows, first_row, options)
    table, width = Table(name, header, [], []), len(header)
    check_cell_count(name, width * len(rows))
    for number, row in enumerate(rows[start:], start + 1):
        if any(row[width:]):
            raise InputError(
                f"Row {number} of {name} has more cells than the header: {format_truncated_list(row, 12)}. "
                "Put quotes around a value that contains the separator."
            )
        if any(row) and row != header:
            table.rows.append(row[:width] + [""] * (width - len(row)))
            table.locations.append(f"row {number}")
    return table


def _find_header(rows: Rows, first_row: int, options: ReaderOptions) -> tuple[int, list[str]]:
    """Return the index of the first row of data, and the column names. There may be title rows, or no header."""
    candidates = [
        i for i in range(first_row) if sum(map(bool, rows[i])) > 1 and not any(map(has_image_suffix, rows[i]))
    ]
    if not candidates:
        start = next(i for i in range(first_row + 1) if i == first_row or any(map(has_image_suffix, rows[i])))
        return start, [str(column + 1) for column in range(len(rows[first_row]))]
    names = (
        IMAGE_NAMES
        | LABEL_NAMES
        | {normalize_name(name) for name in (options.image_column, *options.list_label_columns()) if name}
    )
    with_known_name = [i for i in candidates if names.intersection(map(normalize_name, rows[i]))]
    # Without a known name, the absence of digits distinguishes a header from a row whose image is missing.
    without_digits = [i for i in candidates if not any(char.isdigit() for cell in rows[i] for char in cell)]
    header_index = (with_known_name or without_digits or candidates)[-1]
    return header_index + 1, rows[header_index]
