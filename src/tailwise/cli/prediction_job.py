"""One run of `predict`. Inputs, rows and heat maps are streamed, so memory does not grow with the image count."""

import glob
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import chain, islice, tee
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from tailwise.api.classifier import Classifier
from tailwise.api.summarizing import create_summarizer
from tailwise.artifacts.run_directory import check_not_run_file
from tailwise.cli.prediction_table import (
    PredictionTable,
    Row,
    RowIndex,
    count_unterminated_cells,
    format_cell,
    has_prediction_header,
    normalize_cell,
    read_complete_rows,
)
from tailwise.config.reader import ReaderOptions
from tailwise.data.decoding import batch_sources, decode_images
from tailwise.data.inputs import PredictionInput
from tailwise.inference.heatmap_files import write_heatmap_files
from tailwise.inference.predictor import ImageResult
from tailwise.inference.summary import BatchSummary
from tailwise.utils.errors import InputError, format_truncated_list
from tailwise.utils.files import encode_json, write_csv, write_csv_rows
from tailwise.utils.outputs import is_unedited_output, protected_path
from tailwise.utils.parallel import map_in_threads
from tailwise.utils.terminal import (
    escape_control_characters,
    log_message,
    log_warning,
    suppress_logging,
    track_progress,
)

_MAX_CACHED_INPUTS = 50_000
"""More inputs than this are listed a second time, instead of being kept in memory."""
_VERIFIED_ROW_COUNT = 16
"""The number of earlier rows that --resume recomputes, both among those marked for review and among the others."""
_PROBABILITY_TOLERANCE = 0.02
_DIGEST_LENGTH = 8
_MAX_LOGGED_PATHS = 5


@dataclass
class _PathCounter:
    """A count of paths, and the first few of them."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add_paths(self, paths: list[str]) -> None:
        self.count += len(paths)
        self.examples += paths[: _MAX_LOGGED_PATHS - len(self.examples)]

    def log_paths(self, description: str) -> None:
        if self.count:
            remainder = f" and {self.count - len(self.examples)} more" * (self.count > len(self.examples))
            log_message(f"{self.count:,} {description}: {', '.join(self.examples)}{remainder}.")


@dataclass(kw_only=True)
class PredictionJob:
    """The arguments of `predict`, and its counters."""

    classifier: Classifier
    paths: list[Path]
    options: ReaderOptions
    output_path: Path | None
    heatmap_directory: Path | None
    summary_path: Path | None
    overwrite: bool
    resume: bool

    def __post_init__(self) -> None:
        self._is_workbook = bool(self.output_path and self.output_path.suffix.lower() == ".xlsx")
        self._predictor = self.classifier.select_predictor(self.options)
        self._skipped, self._unreadable = _PathCounter(), _PathCounter()
        self._input_count = self._review_count = 0
        self._cached_inputs: list[PredictionInput] = []
        self._summary: BatchSummary | None = None

    def write_outputs(self) -> None:
        """Predict every input, and write CSV to standard output, or CSV or a workbook to `output_path`."""
        self._check_arguments()
        if self.summary_path is None:
            self._write_table()
            return
        self._summary = BatchSummary(create_summarizer(self.classifier))
        with closing(self._summary):
            self._write_table()
            summary = self._summary.create_summary()
        with protected_path(self.summary_path, overwrite=self.overwrite) as path:
            path.write_bytes(encode_json(summary))
        if summary["drift"]["detected"]:
            log_warning(f"Drift: {summary['drift']['reason']} Labels and counts may be wrong.")

    def _write_table(self) -> None:
        if self.output_path is None:
            self._write_standard_output()
        elif self._is_workbook:
            from tailwise.data.workbook import MAX_WORKBOOK_ROWS, write_workbook

            with protected_path(self.output_path, overwrite=self.overwrite) as path, closing(RowIndex()) as index:
                table = self._scan_inputs(index)
                if self._input_count >= MAX_WORKBOOK_ROWS:
                    raise InputError(f"--out must be a .csv file for {self._input_count:,} rows, past the xlsx limit.")
                write_workbook(path, self._iter_rows(table, index))
        else:
            with _lock_output(self.output_path):
                self._write_csv_file(self.output_path)
        log_message(f"{self._input_count:,} images, {self._review_count:,} marked for review.")
        self._unreadable.log_paths("could not be read")
        self._skipped.log_paths("files are not images, and were skipped")

    def _check_arguments(self) -> None:
        if missing := [path for path in self.paths if not path.exists()]:
            raise InputError(f"{format_truncated_list(missing)} does not exist.")
        if self.resume and (self.output_path is None or self._is_workbook):
            raise InputError(f"--resume needs --out FILE.csv, got {self.output_path or 'no --out'}.")
        if directory := self.heatmap_directory:
            if directory.exists() and not directory.is_dir():
                raise InputError(f"--heatmaps must name a directory, but {directory} is a file.")
            if parents := [path for path in self.paths if directory.resolve().is_relative_to(path.resolve())]:
                raise InputError(
                    f"--heatmaps {directory} is inside the input {parents[0]}, so its pictures would be read as "
                    "images. Choose a directory outside it."
                )
        if self.output_path:
            is_replaceable = is_unedited_output if self._is_workbook else has_prediction_header
            self._check_output_path("--out", self.output_path, is_replaceable)
        if self.summary_path:
            if self.output_path and self.output_path.resolve() == self.summary_path.resolve():
                raise InputError(f"--out and --summary must differ, got {self.output_path} for both.")
            self._check_output_path("--summary", self.summary_path, _is_summary_file)

    def _check_output_path(self, option: str, path: Path, is_replaceable: Callable[[Path], bool]) -> None:
        check_not_run_file(path)
        if path.exists() and not path.is_file():
            raise InputError(f"{option} {path} exists and is not a regular file. Choose another path.")
        if not self.overwrite and path.exists() and path.stat().st_size and not is_replaceable(path):
            raise InputError(
                f"{option} {path} exists, and holds edits or something other than an earlier output. Choose another "
                "name, or add --overwrite."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path.parent).close()  # An unwritable directory fails now, not after the work.

    def _write_standard_output(self) -> None:
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        with suppress_logging(sys.stdout.isatty()), closing(RowIndex()) as index:
            rows = self._iter_rows(self._scan_inputs(index), index)
            write_csv_rows(sys.stdout, ([escape_control_characters(format_cell(cell)) for cell in row] for row in rows))

    def _write_csv_file(self, output_path: Path) -> None:
        """Append rows to a partial file, which a killed run leaves behind, and rename it when it is complete."""
        target_path = output_path.resolve()
        digest = hashlib.sha256(encode_json(asdict(self._predictor.manifest))).hexdigest()[:_DIGEST_LENGTH]
        partial_path = target_path.with_name(f"{target_path.name}.{digest}.partial")
        pattern = f"{glob.escape(target_path.name)}.{'[0-9a-f]' * _DIGEST_LENGTH}.partial"
        stale_paths = set(target_path.parent.glob(pattern)) - {partial_path}
        if self.resume and stale_paths and not partial_path.exists():
            raise InputError(
                f"--resume: {min(stale_paths)} was written with another model or decision rule. Omit --resume."
            )
        if not self.resume and partial_path.exists():
            log_message(f"Starting again. With --resume, the rows of {partial_path} would have been kept.")
        earlier_path = next((path for path in (partial_path, target_path) if self.resume and path.exists()), None)
        earlier_time = earlier_path and earlier_path.stat().st_mtime_ns
        with closing(RowIndex(read_complete_rows(earlier_path) if earlier_path else ())) as index:
            rows = self._iter_rows(self._scan_inputs(index), index)
            header = next(rows)
            write_csv(partial_path, read_complete_rows(earlier_path) if earlier_path and index.header else [header])
            for path in stale_paths:
                path.unlink()
            with partial_path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace", newline="") as file:
                write_csv_rows(file, (map(format_cell, row) for row in rows))
        has_earlier_rows = earlier_path == target_path and target_path.stat().st_mtime_ns == earlier_time
        # A whole last row that only lacks its line break was predicted again, and may have held an edit.
        has_earlier_rows = has_earlier_rows and count_unterminated_cells(target_path) < len(header)
        with protected_path(output_path, overwrite=self.overwrite or has_earlier_rows) as temporary_path:
            partial_path.replace(temporary_path)

    def _iter_inputs(self, skipped_counter: _PathCounter) -> Iterator[PredictionInput]:
        skipped: list[str] = []
        for item in self.classifier.iter_inputs(self.paths, self.options, skipped):
            skipped_counter.add_paths(skipped)
            skipped.clear()
            yield item
        skipped_counter.add_paths(skipped)

    def _scan_inputs(self, index: RowIndex) -> PredictionTable:
        """Count the inputs, check that the rows of `index` belong to them, and return their table."""
        has_boxes = False
        samples: dict[bool, list[tuple[PredictionInput, Row]]] = {False: [], True: []}
        for item in self._iter_inputs(self._skipped):
            self._input_count += 1
            has_boxes |= item.box is not None
            if self._input_count <= _MAX_CACHED_INPUTS:
                self._cached_inputs.append(item)
            if row := index.claim_row(item):
                is_review, error = row.get("review") == "true", row.get("error", "")
                self._count_row(str(item.path), is_review, error)
                if not error and len(samples[is_review]) < _VERIFIED_ROW_COUNT:
                    samples[is_review].append((item, row))
        if not self._input_count:
            raise InputError(f"There are no images in {format_truncated_list(self.paths)}.")
        table = PredictionTable(self.classifier.manifest, has_boxes)
        if index.header:
            self._verify_earlier_rows(table, index, list(chain(*samples.values())))
            log_message(f"Resuming after {index.row_count:,} rows.")
            if self._summary:
                self._summarize_earlier_rows(self._summary, table, index)
        return table

    def _verify_earlier_rows(
        self, table: PredictionTable, index: RowIndex, samples: list[tuple[PredictionInput, Row]]
    ) -> None:
        prefix, advice = f"--resume: the earlier output for {self.output_path} has", "Choose another --out."
        if [*map(normalize_cell, table.header)] != index.header:
            raise InputError(f"{prefix} other columns than this run writes. {advice}")
        if unclaimed := index.find_unclaimed_row():
            raise InputError(f"{prefix} a row for {unclaimed['path']}, which is not among the inputs. {advice}")
        predictions = self.classifier.predict_inputs([item for item, _ in samples], self.options)
        for prediction, (_, row) in zip(predictions, samples, strict=True):
            is_equal = normalize_cell(prediction.label) == normalize_cell(row[table.label_column])
            is_equal &= prediction.review_reason == row["review_reason"]
            probabilities = table.parse_result(row).probabilities
            if not is_equal or np.abs(prediction.probabilities - probabilities).max() > _PROBABILITY_TOLERANCE:
                raise InputError(
                    f"{prefix} another result for {row['path']} than this run gives: the row, the image, the model "
                    f"or the decision rule has changed. {advice}"
                )

    def _iter_claimed_inputs(self, index: RowIndex) -> Iterator[tuple[PredictionInput, Row | None]]:
        """Yield each input with its row in `index`, if it has one."""
        index.reset_claims()
        is_cached = self._input_count <= _MAX_CACHED_INPUTS
        for item in self._cached_inputs if is_cached else self._iter_inputs(_PathCounter()):
            yield item, index.claim_row(item)

    def _summarize_earlier_rows(self, summary: BatchSummary, table: PredictionTable, index: RowIndex) -> None:
        """Add the rows of `index` to `summary`. Their images are decoded again, for their statistics."""

        def restore_results(pairs: list[tuple[PredictionInput, Row]]) -> list[ImageResult]:
            images = decode_images([item.source for item, _ in pairs], self._predictor.manifest.preprocessing)
            return [
                ImageResult(error=row["error"] or image.error)
                if row["error"] or image.pixels is None
                else table.parse_result(row)._replace(pixels=image.pixels)
                for (_, row), image in zip(pairs, images, strict=True)
            ]

        pairs = ((item, row) for item, row in self._iter_claimed_inputs(index) if row)
        batches = batch_sources(pairs, self._predictor.batch_size, lambda pair: pair[0].source)
        for result in chain.from_iterable(map_in_threads(restore_results, batches)):
            summary.add_result(result)

    def _iter_results(self, items: Iterable[PredictionInput]) -> Iterator[tuple[PredictionInput, ImageResult]]:
        """Yield each item with its result, after its heat maps have been written."""
        items, queued_items = tee(items)
        directory, manifest = self.heatmap_directory, self._predictor.manifest
        results = self._predictor.iter_results((item.source for item in queued_items), with_heatmaps=bool(directory))
        pairs = zip(items, results, strict=True)
        if directory is None:
            return pairs

        def write_files(pair: tuple[PredictionInput, ImageResult]) -> tuple[PredictionInput, ImageResult]:
            write_heatmap_files(directory, manifest, *pair)
            return pair

        return map_in_threads(write_files, pairs)

    def _iter_rows(self, table: PredictionTable, index: RowIndex) -> Iterator[list[Any]]:
        """Yield the header, and one row of typed cells for each input that has no row in `index`."""
        pairs = self._iter_results(item for item, row in self._iter_claimed_inputs(index) if not row)
        first_pairs = list(islice(pairs, 1))  # Before the header: a model that fails to load leaves no output.
        with track_progress("Predicting", self._input_count, index.row_count) as advance_progress:
            yield table.header
            for item, result in chain(first_pairs, pairs):
                prediction = self.classifier.create_prediction(item, result)
                yield table.create_row(prediction)
                self._count_row(str(item.path), prediction.review, prediction.error)
                if self._summary:
                    self._summary.add_result(result)
                advance_progress(1)

    def _count_row(self, path: str, is_review: bool, error: str) -> None:
        self._review_count += is_review
        self._unreadable.add_paths([path] * bool(error))


def _is_summary_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(64).lstrip(b"{ \r\n\t").startswith(b'"image_count"')


@contextmanager
def _lock_output(path: Path) -> Iterator[None]:
    """Hold a lock, so that two processes never append to one partial file."""
    from filelock import FileLock, Timeout

    lock_path = path.resolve().with_name(f".{path.resolve().name}.tailwise-lock")
    try:
        with FileLock(lock_path, timeout=0):
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot delete an open file.
                    lock_path.unlink()
    except Timeout as error:
        raise InputError(f"Another Tailwise process is writing to --out {path}.") from error
