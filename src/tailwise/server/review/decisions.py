"""The reviewer's decisions, kept in a corrections file."""

import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tailwise.artifacts.run_directory import check_not_run_file
from tailwise.curation.corrections import Correction, ImageKey, read_corrections, write_corrections
from tailwise.utils.errors import InputError


class DecisionStore:
    """A corrections file that is rewritten atomically at each decision. A row with an empty label is a skipped image.

    The file is read again whenever another program has changed it, so that its edits are kept.
    """

    def __init__(self, path: Path) -> None:
        check_not_run_file(path)
        if path.suffix.lower() != ".csv":
            raise InputError(f"--corrections must end in .csv, got {path}.")
        self.path, self._lock = path.expanduser().absolute(), threading.Lock()
        self._rows: dict[ImageKey, Correction] = {}
        self._file_version: tuple[int, ...] | None = None
        self.get_labels()

    def get_labels(self) -> dict[ImageKey, str]:
        """Return the label of each image that has a row."""
        with self._lock:
            self._reload_if_changed()
            return {key: row.label for key, row in self._rows.items()}

    def save_decisions(self, corrections: Iterable[Correction], withdrawn_keys: Iterable[ImageKey]) -> None:
        """Add or replace rows and delete those of `withdrawn_keys`. The change is on disk when this returns."""
        with self._lock:
            self._reload_if_changed()
            rows = dict(self._rows)
            for row in corrections:
                rows[row.key] = replace(rows.get(row.key, row), label=row.label)
            for key in withdrawn_keys:
                rows.pop(key, None)
            write_corrections(self.path, rows.values())
            self._rows, self._file_version = rows, self._read_file_version()

    def _reload_if_changed(self) -> None:
        if (version := self._read_file_version()) != self._file_version:
            rows = read_corrections(self.path) if version else []
            rows.sort(key=lambda row: bool(row.label))  # A labelled row replaces an empty one of the same image.
            self._rows, self._file_version = {row.key: row for row in rows}, version

    def _read_file_version(self) -> tuple[int, ...] | None:
        status = self.path.stat() if self.path.exists() else None
        return (status.st_ino, status.st_size, status.st_mtime_ns) if status and status.st_size else None
