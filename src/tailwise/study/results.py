"""The results of a study's runs, and their storage in runs.csv and in one JSON file per run."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from tailwise.study.search import ArmKind
from tailwise.utils.errors import InputError
from tailwise.utils.files import encode_csv, write_bytes
from tailwise.utils.outputs import write_protected
from tailwise.utils.validation import validate_as

ROWS_FILE_NAME = "runs.csv"


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The measurements of one run. docs/study-files.md describes each field."""

    key: str
    """A digest of everything that determines the run: data, model, method, recipe, α and seed."""
    device: str
    seconds: float
    diverged: bool
    test_raw: float
    test_prior_removed: float
    test_raw_blocks: list[float]
    test_prior_removed_blocks: list[float]
    test_recall_by_size: list[float]
    validation_loss: float | None = None
    validation_balanced_accuracy: float | None = None
    train_accuracy: float | None = None
    tau_norm: float | None = None
    steps: int = 0
    validation_curve: list[float] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    gradient: list[float] = field(default_factory=list)
    plain_loss: list[float] = field(default_factory=list)
    plain_gradient: list[float] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class RunDescription:
    """The position of one run in a study's design. docs/study-files.md describes each field."""

    data: str
    task: str
    imbalance: str
    model: str
    optimizer: str
    head: str
    arm: str
    arm_kind: ArmKind
    method: str
    alpha: float
    learning_rate: float
    head_rate: float
    seed: int
    trial: bool
    chosen: bool
    bracketed: bool
    train_images: int
    class_sizes: list[float]


@dataclass(frozen=True, kw_only=True)
class RunRow(RunResult, RunDescription):
    """One row of runs.csv."""


def save_result(result: RunResult, run_directory: Path) -> None:
    """Write the JSON file of a finished run, so that a kill cannot lose it."""
    path = run_directory / f"{result.key}.json"
    (write_protected if path.exists() else write_bytes)(path, json.dumps(vars(result)).encode())


def load_results(rows_path: Path, run_directory: Path) -> dict[str, RunResult]:
    """Load the finished runs by key. An invalid row or file is skipped, so its run is repeated."""
    entries: list[Any] = []
    with suppress(OSError, UnicodeError, csv.Error):
        names = {item.name for item in fields(RunResult)}
        entries += ({name: row[name] for name in names & row.keys()} for row in _read_cells(rows_path))
    for path in run_directory.glob("*.json"):
        with suppress(OSError, ValueError):
            entries.append(json.loads(path.read_bytes()))
    results = {}
    for entry in entries:
        with suppress(InputError):
            result = validate_as(RunResult, entry)
            results[result.key] = result
    return results


def write_rows(path: Path, rows: list[RunRow]) -> None:
    """Write runs.csv. A list is one cell of space-separated numbers."""
    names = [item.name for item in fields(RunRow)]
    write_protected(path, encode_csv([names, *([_encode_cell(getattr(row, name)) for name in names] for row in rows)]))


def read_rows(path: Path) -> list[RunRow]:
    """Read runs.csv."""
    return [validate_as(RunRow, values, f"{path}, row {index}: ") for index, values in enumerate(_read_cells(path), 2)]


def _encode_cell(value: Any) -> Any:
    return " ".join(f"{number:g}" for number in value) if isinstance(value, list) else value


def _read_cells(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each row of runs.csv, with lists split and without empty scalars or unknown columns."""
    is_list = {item.name: get_origin(item.type) is list for item in fields(RunRow)}
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file, restval=""):
            cells = {name: cell for name, cell in row.items() if name in is_list and (cell or is_list[name])}
            yield {name: cell.split() if is_list[name] else cell for name, cell in cells.items()}
