"""The in-memory form that every label table and annotation file is converted to."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailwise.data.labels import format_cell, list_items
from tailwise.utils.errors import InputError
from tailwise.utils.limits import MAX_TABLE_BYTES, MAX_TABLE_CELLS

MAX_JSON_BYTES = 256 * 2**20
MAX_HEADER_BYTES = 2**16
"""How much of a file's start is searched to identify its format."""
BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")

Rows = list[list[str]]


@dataclass
class Table:
    """Named columns of text, with one row per image or box."""

    name: str
    """Identifies the table in messages."""
    header: list[str]
    rows: Rows
    """Each as long as `header`."""
    locations: list[str]
    """The position of each row in its file, such as "row 5"."""
    split: str = "train"
    """Of all rows, unless the table has a split column."""
    image_column: str | None = None
    """Set if the format defines it, like `label_column`."""
    label_column: str | None = None
    nested_columns: set[str] = field(default_factory=set)
    """Columns that held objects or nested lists."""
    unlabelled_locations: set[str] = field(default_factory=set)
    """The rows that nobody has annotated, which are no negatives."""
    is_encoding_assumed: bool = False

    def get_values(self, column: int) -> set[str]:
        """Return the distinct non-empty cells of a column."""
        return {row[column] for row in self.rows} - {""}


def create_table(name: str, records: Iterable[tuple[str, Mapping[str, Any]]], **fields: Any) -> Table:
    """Build a table from (location, record) pairs. The header is the union of the records' keys."""
    pairs = list(records)
    header = list({key: None for _, record in pairs for key in record})
    check_cell_count(name, len(header) * len(pairs))
    nested = {key for _, record in pairs for key, value in record.items() if _holds_objects(value)}
    rows = [[format_cell(record.get(key)) for key in header] for _, record in pairs]
    return Table(name, header, rows, [location for location, _ in pairs], nested_columns=nested, **fields)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, dict) or any(isinstance(item, list | dict) for item in list_items(value) or ())


def check_cell_count(name: object, cell_count: int) -> None:
    """Raise `InputError` if the table `name` has more than `MAX_TABLE_CELLS` cells."""
    if cell_count > MAX_TABLE_CELLS:
        raise InputError(
            f"{name} is past the limit of {MAX_TABLE_CELLS:,} cells for a table. Remove unused columns and stray cells."
        )


def check_file_size(path: Path, limit: int = MAX_TABLE_BYTES) -> None:
    """Raise `InputError` if the file is larger than `limit` bytes."""
    if path.stat().st_size > limit:
        raise InputError(f"{path} is past the limit of {limit >> 20} MB for its format.")


def read_json(path: Path) -> Any:
    """Parse a JSON file of at most `MAX_JSON_BYTES`."""
    check_file_size(path, MAX_JSON_BYTES)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from error
