"""Workbooks (xlsx, xls and ods) as rows of text, with numbers as the spreadsheet displays them."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tailwise.data.labels import format_cell
from tailwise.data.tables.table import Rows, check_cell_count, check_file_size
from tailwise.utils.errors import InputError
from tailwise.utils.limits import MAX_TABLE_BYTES

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MAX_UNPACKED_BYTES = 3 * MAX_TABLE_BYTES
_XLSX_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]{0,200}?\br=["']([A-Za-z]{1,7})(\d{1,10})["'][^>]{0,200}(?<!/)>""")
_XLSX_PADDED_STYLE = re.compile(rb'formatCode="0[0.]+"|numFmtId="2"')
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


def read_workbook(path: Path) -> dict[str, Rows]:
    """Return the rows of each sheet, by sheet name. A cell merged over several rows is repeated in each."""
    check_file_size(path)
    try:
        if not zipfile.is_zipfile(path):
            return _read_with_calamine(path)
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks past the limit of {_MAX_UNPACKED_BYTES >> 20} MB.")
            return _read_ods(path, archive) if "content.xml" in archive.namelist() else _read_xlsx(path, archive)
    except InputError:
        raise
    except Exception as error:  # The ZIP, XML and workbook parsers raise many types on a damaged file.
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from error


def _read_with_calamine(path: Path) -> dict[str, Rows]:
    from python_calamine import CalamineWorkbook

    sheets = {}
    with CalamineWorkbook.from_path(path) as workbook:
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            rows = [[format_cell(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)]
            if path.suffix.lower() != ".xls":
                _apply_number_formats(path, name, rows)
            for (top, column), (bottom, _) in sheet.merged_cell_ranges:
                for row in rows[top + 1 : bottom + 1]:
                    row[column : column + 1] = rows[top][column : column + 1]
            sheets[name] = rows
    return sheets


def _read_xlsx(path: Path, archive: zipfile.ZipFile) -> dict[str, Rows]:
    # calamine allocates the whole rectangle up to the farthest cell, so its area is checked first.
    cell_count = 0
    for name in archive.namelist():
        width = height = 0
        for letters, row_number in map(re.Match.groups, _XLSX_CELL.finditer(archive.read(name))):
            column_number = sum((letter - 64) * 26**power for power, letter in enumerate(letters.upper()[::-1]))
            width, height = max(width, column_number), max(height, int(row_number))
        check_cell_count(path, cell_count := cell_count + width * height)
    return _read_with_calamine(path)


def _apply_number_formats(path: Path, sheet_name: str, rows: Rows) -> None:
    """Restore the zeros of formats such as `000` and `0.00`, which calamine does not expose."""
    with zipfile.ZipFile(path) as archive:
        if "xl/styles.xml" not in archive.namelist() or not _XLSX_PADDED_STYLE.search(archive.read("xl/styles.xml")):
            return
    import openpyxl

    with path.open("rb") as file:
        sheet = openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet_name]
        sheet.reset_dimensions()
        for row, cells in zip(rows, sheet.iter_rows(), strict=False):
            for column, cell in enumerate(cells[: len(row)]):
                if type(cell.value) in (int, float) and re.fullmatch(r"0{1,30}(\.0{1,30})?", cell.number_format):
                    decimal_count = len(cell.number_format.partition(".")[2])
                    text = f"{cell.value:0{len(cell.number_format)}.{decimal_count}f}"
                    row[column] = _choose_number_text(cell.value, text)


def _choose_number_text(value: float, displayed_text: str) -> str:
    """Return `displayed_text` if it spells exactly `value`, otherwise the value's own text."""
    is_exact = re.fullmatch(r"[0-9]+(\.[0-9]+)?", displayed_text) and float(displayed_text) == value
    return displayed_text if is_exact else format_cell(value)


def _read_ods(path: Path, archive: zipfile.ZipFile) -> dict[str, Rows]:
    """Stream content.xml, so that repeated empty rows and columns are counted before they are allocated."""
    sheets: dict[str, Rows] = {}
    rows: Rows = []
    merges: list[tuple[int, int, int]] = []
    row_index = width = previous_cell_count = 0
    with archive.open("content.xml") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag == f"{_ODS_TABLE}table-row":
                repeat_count, row = _get_ods_count(element, "number-rows-repeated"), list[str]()
                for column, count, text, row_span in _iter_ods_cells(element):
                    width = max(width, column + count)
                    check_cell_count(path, previous_cell_count + width * (row_index + repeat_count))
                    row += [""] * (column - len(row)) + [text] * count
                    merges += [(row_index, column, row_span)] * (row_span > 1)
                if row:
                    rows += [[]] * (row_index - len(rows)) + [row] * repeat_count
                row_index += repeat_count
                element.clear()
            elif element.tag == f"{_ODS_TABLE}table":
                rows = [row + [""] * (width - len(row)) for row in rows]
                for top, column, row_span in merges:
                    for row in rows[top + 1 : top + row_span]:
                        row[column] = rows[top][column]
                sheets[element.get(f"{_ODS_TABLE}name", "")] = rows
                previous_cell_count += width * len(rows)
                rows, merges, row_index, width = [], [], 0, 0
    return sheets


def _iter_ods_cells(row: Any) -> Iterator[tuple[int, int, str, int]]:
    """Yield (column, repeat count, text, row span) for each non-empty cell of a row element."""
    column = 0
    for cell in row:
        for space in cell.iterfind(".//{*}s"):
            space.text = " "
        text = format_cell("\n".join("".join(paragraph.itertext()) for paragraph in cell.iterfind("{*}p")))
        if (value := cell.get(f"{_ODS_OFFICE}value")) is not None:
            text = _choose_number_text(float(value), text)
        count = _get_ods_count(cell, "number-columns-repeated")
        if text := text or format_cell(cell.get(f"{_ODS_OFFICE}string-value")):
            yield column, count, text, _get_ods_count(cell, "number-rows-spanned")
        column += count


def _get_ods_count(element: Any, attribute: str) -> int:
    return max(1, int(element.get(_ODS_TABLE + attribute, 1)))
