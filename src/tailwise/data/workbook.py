"""Writing rows as an xlsx workbook."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tailwise.utils.errors import InputError

MAX_WORKBOOK_ROWS = 1_048_576
MAX_WORKBOOK_COLUMNS = 16_384


def write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows` to `path` as one sheet, in constant memory. A string is never parsed as a formula or number."""
    import xlsxwriter

    options = {"constant_memory": True, "nan_inf_to_errors": True}
    with path.open("wb") as file, xlsxwriter.Workbook(file, options) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        for row_index, row in enumerate(rows):
            if row_index >= MAX_WORKBOOK_ROWS or len(row) > MAX_WORKBOOK_COLUMNS:
                raise InputError(
                    f"The output would exceed the xlsx limit of {MAX_WORKBOOK_ROWS:,} rows and "
                    f"{MAX_WORKBOOK_COLUMNS:,} columns. Write a .csv file instead."
                )
            for column_index, cell in enumerate(row):
                if not isinstance(cell, str):
                    sheet.write(row_index, column_index, cell)
                elif cell:
                    sheet.write_string(row_index, column_index, cell.encode(errors="backslashreplace").decode())
