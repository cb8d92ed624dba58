"""CSV and other delimited text."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tailwise.data.labels import format_cell
from tailwise.data.tables.table import Rows, check_cell_count, check_file_size
from tailwise.utils.errors import InputError
from tailwise.utils.limits import MAX_TABLE_BYTES

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS_ENCODINGS = (*(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))), "gb18030", "big5")
_END_MARKER = "\uffff"


class DecodedText(NamedTuple):
    """The text of a file."""

    text: str
    is_encoding_assumed: bool = False
    """True if the file is not Unicode, and was read as Windows-1252 without the `encoding` option."""


def read_text(path: Path, encoding: str | None) -> DecodedText:
    """Decode a file as `encoding`, or else as Unicode or Windows-1252. Any other detected encoding is refused."""
    import chardet

    check_file_size(path)
    content = path.read_bytes()
    candidates = _UNICODE_ENCODINGS + _WINDOWS_ENCODINGS
    name = encoding or str(
        chardet.detect(content, max_bytes=len(content) or 1, include_encodings=candidates)["encoding"]
    )
    advice = "Give its encoding with --encoding, or save it as UTF-8 or xlsx."
    try:
        text = content.decode(name).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} cannot be read as text ({error}). {advice}") from error
    if encoding or name.lower() in _UNICODE_ENCODINGS:
        return DecodedText(text)
    # A few class names are too little text to tell code pages apart reliably, so the user decides.
    western_text = content.decode("cp1252", "replace")
    if text != western_text:
        word, western_word = (
            re.findall(r"\w{0,20}[^\0-\x7f][^\s,;|]{0,20}|$", each)[0] for each in (text, western_text)
        )
        raise InputError(
            f"The encoding of {path} is ambiguous: it has {word!r} with --encoding {name}, and {western_word!r} "
            f"with --encoding cp1252. {advice}"
        )
    return DecodedText(text, is_encoding_assumed=True)


def parse_delimited(path: Path, text: str, is_key_cell: Callable[[str], object]) -> Rows:
    """Split `text` into rows, with the separator that isolates a cell satisfying `is_key_cell` in the most rows."""

    def score_separator(separator: str) -> tuple[int, int]:
        rows = [row for row in islice(_iter_rows(text[:200_000], separator), 300) if len(row) > 1]
        return sum(any(map(is_key_cell, row)) for row in rows), len(rows)

    previous_limit = csv.field_size_limit(MAX_TABLE_BYTES)
    try:
        separator = max(",;\t| ", key=score_separator)
        check_cell_count(path, text.count(separator) + text.count("\n"))
        *rows, last_row = _iter_rows(f"{text}\n{_END_MARKER}", separator)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from error
    finally:
        csv.field_size_limit(previous_limit)
    if last_row != [_END_MARKER]:
        raise InputError(f"Row {len(rows) + 1} of {path} opens a quote that is never closed.")
    return rows


def _iter_rows(text: str, separator: str) -> Iterator[list[str]]:
    for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True):
        yield [format_cell(cell) for cell in row]
