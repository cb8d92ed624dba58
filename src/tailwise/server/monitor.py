"""The most recent images of a server, for its counts and its drift test."""

import threading
from collections import deque
from contextlib import closing
from typing import Any

import numpy as np

from tailwise.evaluation.drift import Drift
from tailwise.inference.predictor import ImageResult
from tailwise.inference.summary import Observations, ObservationStore, Summarizer
from tailwise.utils.terminal import log_warning

DRIFT_WINDOW_SIZE = 200
_MAX_WINDOW_SIZE = 10_000
_MAX_WINDOW_CELLS = 5_000_000
_MAX_BUFFERED_RESULTS = 8


class Monitor:
    """Keeps a window of observations. Any thread may call it."""

    def __init__(self, summarizer: Summarizer) -> None:
        self._summarizer, self._lock = summarizer, threading.RLock()
        self.max_window_size = min(_MAX_WINDOW_SIZE, _MAX_WINDOW_CELLS // len(summarizer.manifest.classes))
        self._rows: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=self.max_window_size)
        self._buffer: list[ImageResult] = []
        self._drift, self._untested_count = Drift(), 0

    def add_results(self, results: list[ImageResult]) -> None:
        """Add readable images. Drift is tested at least once for each `DRIFT_WINDOW_SIZE` of them."""
        with self._lock:
            self._buffer += results
            self._untested_count += len(results)
            if len(self._buffer) >= _MAX_BUFFERED_RESULTS:
                self._flush_buffer()
            if self._untested_count >= DRIFT_WINDOW_SIZE:
                self.detect_drift()

    def detect_drift(self) -> Drift:
        """Test the last `DRIFT_WINDOW_SIZE` images, and log a change of the result."""
        with self._lock:
            if self._untested_count:
                with closing(self._create_store(DRIFT_WINDOW_SIZE)) as store:
                    drift = self._summarizer.detect_drift(store)
                if drift.detected != self._drift.detected:
                    log_warning(f"Drift: {drift.reason}" if drift.detected else "The drift has ended.")
                self._drift, self._untested_count = drift, 0
            return self._drift

    def create_summary(self, image_count: int) -> dict[str, Any]:
        """Return the summary of the last `image_count` images."""
        with closing(self._create_store(image_count)) as store:
            return self._summarizer.create_summary(store)

    def _create_store(self, image_count: int) -> ObservationStore:
        with self._lock:
            self._flush_buffer()
            rows = list(self._rows)[-image_count:]
        return ObservationStore([Observations(*map(np.array, zip(*rows, strict=True)))] if rows else [])

    def _flush_buffer(self) -> None:
        if self._buffer:
            results, self._buffer = self._buffer, []
            self._rows.extend(zip(*self._summarizer.observe_results(results), strict=True))
