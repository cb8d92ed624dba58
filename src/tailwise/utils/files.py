"""Atomic file writes, and the encoding of JSON and CSV output."""

import csv
import io
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tailwise.utils.errors import InputError
from tailwise.utils.limits import MAX_SETTINGS_BYTES

PARTIAL_SUFFIX = ".tailwise-partial"


def get_cache_directory() -> Path:
    """Return TAILWISE_CACHE_DIR, or else the user's cache directory for Tailwise. It may not exist yet."""
    import platformdirs

    return Path(os.environ.get("TAILWISE_CACHE_DIR") or platformdirs.user_cache_dir("tailwise"))


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_settings_size(path: Path) -> None:
    """Raise `InputError` if a settings file is larger than `MAX_SETTINGS_BYTES`."""
    if path.is_file() and (size := path.stat().st_size) > MAX_SETTINGS_BYTES:
        raise InputError(f"{path} has {size:,} bytes, past the limit of {MAX_SETTINGS_BYTES >> 20} MB.")


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` atomically."""
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically, with UTF-8 text."""
    write_bytes(path, encode_text(text))


def encode_text(text: str) -> bytes:
    """Encode as UTF-8. Surrogates, which undecodable file names contain, are escaped."""
    return text.encode("utf-8", "backslashreplace")


def encode_json(value: Any) -> bytes:
    """Encode as indented, standard JSON."""
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def encode_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """Encode as UTF-8 CSV, with formulas escaped."""
    write_csv_rows(buffer := io.StringIO(), rows)
    return encode_text(buffer.getvalue())


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Stream rows to a UTF-8 CSV file, which replaces `path` atomically."""
    with (
        atomic_path(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        write_csv_rows(file, rows)


def write_csv_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows to an open file as CSV, with formulas escaped."""
    csv.writer(file, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Signed numbers stay as they are."""
    if not isinstance(cell, str) or not cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell
    return cell if re.fullmatch(r"[+-](\d+\.?\d*|\.\d+)(e[+-]?\d+)?", cell) else "'" + cell
