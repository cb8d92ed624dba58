"""The table that `predict` writes, and the index by which --resume finds an earlier run's rows."""

import csv
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.api.classifier import Prediction
from tailwise.artifacts.manifest import Manifest
from tailwise.data.inputs import PredictionInput
from tailwise.data.samples import Box
from tailwise.inference.predictor import ImageResult
from tailwise.utils.errors import InputError
from tailwise.utils.files import encode_text

_LEADING_COLUMNS = {"label": ["path", "label", "confidence", "review"], "labels": ["path", "labels", "review"]}
"""By the task's `label_field`."""
_MAX_ROW_BYTES = 2**20

type Row = dict[str, str]


class PredictionTable:
    """The columns for one run's predictions."""

    def __init__(self, manifest: Manifest, has_boxes: bool) -> None:
        self.label_column = manifest.get_task().label_field
        self.probability_columns = [f"p_{name}" for name in manifest.classes]
        self.header = [*_LEADING_COLUMNS[self.label_column], *self.probability_columns]
        self.header += ["error", "novelty", "review_reason"]
        self.header += ["fault_probability"] * (manifest.rule.normal_index is not None) + [*Box._fields] * has_boxes

    def create_row(self, prediction: Prediction) -> list[Any]:
        """Return the typed cells of a prediction, in the order of `header`."""
        cells = vars(prediction) | {self.label_column: prediction.label}
        cells.update(zip(self.probability_columns, prediction.probabilities.tolist(), strict=False))
        cells.update(zip(Box._fields, prediction.box or (), strict=False))
        return [cells.get(name) for name in self.header]

    def parse_result(self, row: Row) -> ImageResult:
        """Return the probabilities and the novelty of a row that was read back."""
        try:
            probabilities = np.array([float(row[normalize_cell(name)]) for name in self.probability_columns])
            return ImageResult(probabilities=probabilities, novelty=float(row["novelty"]))
        except ValueError as error:
            raise InputError(f"--resume cannot read the row for {row['path']}: {error}.") from error


def format_cell(cell: Any) -> str:
    """Convert a cell to CSV text: a float to six significant digits, a boolean to lower case, None to nothing."""
    if isinstance(cell, float):
        return f"{cell:.6g}"
    return "" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def normalize_cell(cell: Any) -> str:
    """Return text that is equal for a cell and for what is read back from its CSV file."""
    return encode_text(format_cell(cell)).decode().lstrip("'")


def has_prediction_header(path: Path) -> bool:
    """Return whether the CSV file at `path` starts with the columns of `predict`."""
    with suppress(csv.Error), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header = next(csv.reader(file), [])
        return any(header[: len(columns)] == columns for columns in _LEADING_COLUMNS.values())
    return False


def read_complete_rows(path: Path) -> Iterator[list[str]]:
    """Yield the header and the rows of a CSV file, without a last row that was cut off."""
    with path.open(encoding="utf-8-sig", errors="backslashreplace", newline="\n") as file:
        reader, column_count = csv.reader(line for line in file if line.endswith("\n")), 0
        try:
            for row in reader:
                column_count = column_count or len(row)
                if len(row) == column_count:
                    yield row
                elif next(reader, None) is not None:
                    raise csv.Error(f"the row before it has {len(row)} cells instead of {column_count}")
        except csv.Error as error:
            raise InputError(f"--resume cannot read line {reader.line_num} of {path}: {error}.") from error


def count_unterminated_cells(path: Path) -> int:
    """Return an upper bound on the number of cells after the last line break of a CSV file."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MAX_ROW_BYTES))
        return file.read().rpartition(b"\n")[2].count(b",") + 1


class RowIndex:
    """An earlier run's rows by path and box, in a temporary database so that memory does not grow with them."""

    def __init__(self, rows: Iterable[Sequence[str]] = ()) -> None:
        """`rows` starts with the header."""
        rows = iter(rows)
        self.header = list(next(rows, []))
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE rows (key TEXT, cells TEXT, is_claimed INT)")
        records = map(self._create_record, rows)
        self.row_count = self._database.executemany("INSERT INTO rows VALUES (?, ?, 0)", records).rowcount
        self._database.execute("CREATE INDEX rows_by_key ON rows (key, is_claimed)")

    def claim_row(self, item: PredictionInput) -> Row | None:
        """Return a row for `item` that no earlier call returned, or None."""
        if not self.row_count:
            return None
        query = "SELECT rowid, cells FROM rows WHERE key = ? AND is_claimed = 0 LIMIT 1"
        if not (record := self._database.execute(query, [_create_key(item.path, *item.box or ())]).fetchone()):
            return None
        self._database.execute("UPDATE rows SET is_claimed = 1 WHERE rowid = ?", [record[0]])
        return self._parse_row(record[1])

    def find_unclaimed_row(self) -> Row | None:
        """Return a row that `claim_row` has not returned, or None."""
        record = self._database.execute("SELECT cells FROM rows WHERE is_claimed = 0 LIMIT 1").fetchone()
        return record and self._parse_row(record[0])

    def reset_claims(self) -> None:
        """Make every row available to `claim_row` again."""
        self._database.execute("UPDATE rows SET is_claimed = 0")

    def close(self) -> None:
        """Delete the database."""
        self._database.close()

    def _create_record(self, cells: Sequence[str]) -> tuple[str, str]:
        box = cells[-len(Box._fields) :] if self.header[-1] == Box._fields[-1] else ()
        return _create_key(cells[0], *filter(None, box)), json.dumps(cells)

    def _parse_row(self, text: str) -> Row:
        return dict(zip(self.header, json.loads(text), strict=True))


def _create_key(*cells: Any) -> str:
    return json.dumps([*map(normalize_cell, cells)])
