"""A label table as JSON Lines: one object per image or box."""

import json
from pathlib import Path

from tailwise.data.readers.base import ReadRequest, is_file_with_suffix
from tailwise.data.samples import ImageSet
from tailwise.data.tables.conversion import convert_tables
from tailwise.data.tables.delimited import read_text
from tailwise.data.tables.file_index import FileIndex
from tailwise.data.tables.table import Table, create_table
from tailwise.utils.errors import InputError


def can_read(request: ReadRequest) -> bool:
    """Return whether the source is a JSON Lines file."""
    return is_file_with_suffix(request.data, ".jsonl", ".ndjson")


def read_samples(request: ReadRequest) -> ImageSet:
    """Read the table, and find its images in and below its directory."""
    index = FileIndex(request.get_image_directory(request.data.parent))
    return convert_tables([(read_json_lines(request.data, request.options.encoding), index)], request)


def read_json_lines(path: Path, encoding: str | None) -> Table:
    """Parse a JSON Lines file as a table whose columns are the objects' keys."""
    records = []
    for number, line in enumerate(read_text(path, encoding or "utf-8").text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError(f"got a {type(record).__name__}")
        except (ValueError, RecursionError) as error:
            raise InputError(f"Line {number} of {path} must be a JSON object: {error}.") from error
        records.append((f"line {number}", record))
    return create_table(str(path), records)
