"""The summary of a batch of images: estimated class counts, and drift. Memory does not grow with the batch."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.evaluation.counts import HeldOutProblem, compute_count_intervals, fit_class_mix
from tailwise.evaluation.drift import Drift, DriftDetector
from tailwise.evaluation.image_statistics import STATISTICS, compute_image_statistics
from tailwise.inference.predictor import ImageResult

_CHUNK_BYTES = 2**21
_MAX_BUFFERED_PIXELS = 1_000_000
_MAX_BUFFERED_IMAGES = 256
_MAX_HELD_OUT_CELLS = 5_000_000
_MIN_PROBABILITY = 1e-6
"""Of a label's absence: `predict`'s CSV, which --resume reads, has no more digits."""


class Observations(NamedTuple):
    """What a summary needs of some images. Each array has one row for each image."""

    likelihoods: np.ndarray
    """float32 (images, problems, classes), as `tailwise.evaluation.counts` takes them."""
    scores: np.ndarray
    """(images, tests), from `DriftDetector.compute_scores`."""


class Summarizer:
    """Compares unlabelled images with a run's held-out outputs."""

    def __init__(self, manifest: Manifest, validation: StoredOutputs) -> None:
        self.manifest, self._task = manifest, manifest.get_task()
        class_count, self._log_prior = len(manifest.classes), np.array(manifest.log_prior)
        self._expected_mix = self._task.split_probabilities(np.exp(self._log_prior))
        rows = np.flatnonzero(self._task.select_known_images(validation.labels, class_count))
        rows = rows[:: len(rows) * class_count // _MAX_HELD_OUT_CELLS + 1]
        self._has_statistics = validation.image_statistics.shape == (len(validation.labels), len(STATISTICS))
        calibrated = manifest.compute_calibrated_logits(validation.logits[rows])
        self._likelihoods = self._compute_likelihoods(self._task.compute_probabilities(calibrated, self._log_prior))
        self._indicators = self._task.expand_targets(validation.labels[rows], class_count)
        self._groups = validation.groups[rows]
        statistics = [validation.image_statistics[rows]] if self._has_statistics else []
        features = self._stack_features(self._likelihoods, validation.novelty[rows], statistics)
        indicators = np.where(self._indicators < 0, manifest.frequencies, self._indicators)
        self._detector = DriftDetector(features, indicators, self._groups)

    def observe_results(self, results: list[ImageResult]) -> Observations:
        """Return the observations of readable images, from their `probabilities`, `novelty` and `pixels`."""
        likelihoods = self._compute_likelihoods(np.array([result.probabilities for result in results]))
        pixels = [np.stack([result.pixels for result in results])] if self._has_statistics else []
        novelty = np.array([result.novelty for result in results])
        features = self._stack_features(likelihoods, novelty, map(compute_image_statistics, pixels))
        return Observations(likelihoods, self._detector.compute_scores(features))

    def detect_drift(self, batch: "ObservationStore", counts: np.ndarray | None = None) -> Drift:
        """Test whether `batch` differs from the held-out images in more than its class mix, given by its `counts`."""
        if not batch.image_count:
            return Drift()
        counts = fit_class_mix(batch.read_chunks, self._expected_mix)[1] if counts is None else counts
        frequencies = self._task.join_probabilities(counts) / batch.image_count
        return self._detector.detect_drift(batch.image_count, batch.score_sums, frequencies)

    def create_summary(self, batch: "ObservationStore") -> dict[str, Any]:
        """Return the content of `predict --summary`."""
        mix, counts = fit_class_mix(batch.read_chunks, self._expected_mix)
        bounds = compute_count_intervals(batch.read_chunks, self._expected_mix, mix, counts, self._held_out_problems)
        rows = self._task.join_probabilities(np.array([counts.round(2), *bounds])).T.tolist()
        return {
            "image_count": batch.image_count,
            "classes": {
                name: {"estimate": estimate, "low": int(low), "high": int(high)}
                for name, (estimate, low, high) in zip(self.manifest.classes, rows, strict=True)
            },
            "drift": asdict(self.detect_drift(batch, counts)),
        }

    @cached_property
    def _held_out_problems(self) -> list[HeldOutProblem]:
        problems = []
        for likelihoods, indicators in zip(
            self._likelihoods.swapaxes(0, 1),
            self._task.split_probabilities(self._indicators).swapaxes(0, 1),
            strict=True,
        ):
            is_certain = (indicators >= 0).all(1)
            labels = indicators[is_certain].argmax(1)
            problems.append(HeldOutProblem(likelihoods[is_certain], labels, self._groups[is_certain]))
        return problems

    def _compute_likelihoods(self, probabilities: np.ndarray) -> np.ndarray:
        """Divide the expected class mix out of (images, classes) of probabilities."""
        ratios = self._task.split_probabilities(probabilities.clip(max=1 - _MIN_PROBABILITY)) / self._expected_mix
        return (ratios / ratios.sum(-1, keepdims=True)).clip(min=1e-12).astype(np.float32)

    def _stack_features(
        self, likelihoods: np.ndarray, novelty: np.ndarray, statistics: Iterable[np.ndarray]
    ) -> np.ndarray:
        """Return the columns of `DriftDetector`. The confidence is that of the least certain problem."""
        runner_ups = np.partition(likelihoods, -2)[..., -2]
        return np.column_stack([novelty, -runner_ups.max(1), *statistics])


class ObservationStore:
    """Observations of any number of images. Past 2 MB, their likelihoods go to a temporary file."""

    def __init__(self, observations: Iterable[Observations] = ()) -> None:
        self.image_count, self.score_sums = 0, np.zeros(1)
        self._file = tempfile.SpooledTemporaryFile(_CHUNK_BYTES)  # noqa: SIM115
        self._row_shape: tuple[int, ...] = ()
        for item in observations:
            self.add_observations(item)

    def add_observations(self, observations: Observations) -> None:
        """Append some images. Reading must not have started."""
        self._file.write(observations.likelihoods.tobytes())
        self._row_shape = observations.likelihoods.shape[1:]
        self.image_count += len(observations.scores)
        self.score_sums = self.score_sums + observations.scores.sum(0)

    def read_chunks(self) -> Iterator[np.ndarray]:
        """Yield all likelihoods, from the start."""
        row_bytes = 4 * int(np.prod(self._row_shape))
        self._file.seek(0)
        while content := self._file.read((_CHUNK_BYTES // row_bytes + 1) * row_bytes):
            yield np.frombuffer(content, np.float32).reshape(-1, *self._row_shape)

    def close(self) -> None:
        """Delete the temporary file."""
        self._file.close()


class BatchSummary:
    """Collects results one by one. Close it afterwards."""

    def __init__(self, summarizer: Summarizer) -> None:
        self._summarizer, self._store, self._unreadable_count = summarizer, ObservationStore(), 0
        height, width = summarizer.manifest.preprocessing.size
        self._buffer_size = min(_MAX_BUFFERED_PIXELS // (height * width) + 1, _MAX_BUFFERED_IMAGES)
        self._buffer: list[ImageResult] = []

    def add_result(self, result: ImageResult) -> None:
        """Add one image. An unreadable one is only counted."""
        self._unreadable_count += bool(result.error)
        self._buffer += [result] * (not result.error)
        if len(self._buffer) >= self._buffer_size:
            self._flush_buffer()

    def create_summary(self) -> dict[str, Any]:
        """Return the content of `predict --summary`."""
        self._flush_buffer()
        return self._summarizer.create_summary(self._store) | {"unreadable_count": self._unreadable_count}

    def close(self) -> None:
        """Delete the temporary file."""
        self._store.close()

    def _flush_buffer(self) -> None:
        if self._buffer:
            self._store.add_observations(self._summarizer.observe_results(self._buffer))
            self._buffer = []
