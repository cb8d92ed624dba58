"""From image sources to probabilities and labels, with ONNX Runtime alone.

The float32 graph on fully decoded pixels defines the result, and the export computes exactly that. Two approximations
are tried first: the int8 graph, and reduced-scale JPEG decoding. An image is recomputed exactly if their error could
change its label, or move a probability by more than 0.1.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import load

from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.run_directory import GRAPH, HEATMAP_EXTENSIONS, INT8_GRAPH, REFERENCES
from tailwise.data.decoding import batch_sources, decode_images
from tailwise.evaluation.novelty import compute_novelty, l2_normalize
from tailwise.inference.heatmaps import compute_occlusion_heatmaps
from tailwise.models.runtime import OnnxSession
from tailwise.utils.parallel import map_in_threads

_MIN_FP32_FALLBACK_MARGIN = 0.6
"""In log odds."""
_MAX_ERROR_TO_RMS_RATIO = 4
_MAX_PROBABILITY_ERROR = 0.1
_CPU_BATCH_PIXELS = 50_000
GPU_BATCH_PIXELS = 3_000_000


class ImageResult(NamedTuple):
    """One image's result. With an `error`, the other fields are placeholders."""

    labels: tuple[str, ...] = ()
    confidence: float = 0.0
    probabilities: np.ndarray = np.empty(0)
    logits: np.ndarray = np.empty(0)
    """The graph's outputs, before calibration."""
    novelty: float = 0.0
    review_reason: str = "unreadable"
    pixels: np.ndarray = np.empty(0)
    """As `train` decodes them."""
    embedding: np.ndarray = np.empty(0)
    heatmaps: np.ndarray | None = None
    """(classes, rows, columns), if requested."""
    error: str = ""


class Predictor:
    """Runs a manifest's graphs. `read_file` returns the content of a file of the run directory."""

    def __init__(self, manifest: Manifest, read_file: Callable[[str], bytes], device: str = "cpu") -> None:
        self.manifest, self._read_file, self._device = manifest, read_file, device
        self._references = l2_normalize(load(read_file(REFERENCES))["references"])
        self._task, self._log_prior = manifest.get_task(), np.array(manifest.log_prior)
        self._has_int8 = INT8_GRAPH in manifest.files and device == "cpu"
        self._set_batch_size(_CPU_BATCH_PIXELS if device == "cpu" else GPU_BATCH_PIXELS)
        self.has_heatmap_graph = HEATMAP_EXTENSIONS[GRAPH] in manifest.files
        """False if heat maps are computed by occlusion, at 50 passes for each image."""
        self._sessions: dict[tuple[str, ...], OnnxSession] = {}
        self._lock = Lock()

    def iter_results(
        self, sources: Iterable[Any], precision: str = "auto", with_heatmaps: bool = False
    ) -> Iterator[ImageResult]:
        """Yield each source's result in order, computed on all cores. `precision` is auto, exact or fast."""
        predict_batch = partial(self.predict_batch, precision=precision, with_heatmaps=with_heatmaps)
        for results in map_in_threads(predict_batch, batch_sources(sources, self.batch_size)):
            yield from results

    def predict_batch(
        self, sources: Sequence[Any], precision: str = "auto", with_heatmaps: bool = False
    ) -> list[ImageResult]:
        """Return each source's result, computed on the calling thread. Several threads may call it at once."""
        images = decode_images(sources, self.manifest.preprocessing, exact=precision == "exact")
        results = [ImageResult(error=image.error) for image in images]
        readable = {index: image.pixels for index, image in enumerate(images) if image.pixels is not None}
        if not readable:
            return results
        indices, pixels = np.array(list(readable)), np.stack(list(readable.values()))
        uses_int8 = self._has_int8 and precision != "exact"
        logits, embeddings, *heatmaps = self._run_graph(pixels, uses_int8, with_heatmaps)
        is_reduced = np.array([images[index].is_approximate for index in indices])
        is_reduced &= self.manifest.preprocessing.decoder_version > 1  # A format 1 run keeps its labels.
        if precision == "auto" and (uses_int8 or is_reduced.any()):
            needs_fallback = (uses_int8 | is_reduced) & self._find_sensitive_rows(logits)
            if needs_fallback.any():
                exact_pixels, rows = pixels.copy(), np.flatnonzero(needs_fallback & is_reduced)
                reduced_sources = [sources[index] for index in indices[rows]]
                exact_images = decode_images(reduced_sources, self.manifest.preprocessing, exact=True)
                for row, image in zip(rows, exact_images, strict=True):
                    exact_pixels[row] = pixels[row] if image.pixels is None else image.pixels
                logits[needs_fallback] = self._run_graph(exact_pixels[needs_fallback], False, False)[0]
        probabilities, predicted, margins = self._decide_labels(logits)
        novelty = self.manifest.compute_novelty(compute_novelty(embeddings, self._references), logits)
        confidence = self._task.compute_confidence(probabilities, predicted)
        reasons = self.manifest.review.find_reasons(novelty, confidence, margins)
        labels = [self._task.decode_labels(target, self.manifest.classes) for target in predicted]
        for row in np.flatnonzero(self.manifest.find_unknown_images(novelty, predicted)):
            if self._task.has_exclusive_classes:
                labels[row], confidence[row] = (), 0
            labels[row] += (str(self.manifest.decision.unknown),)
        columns = (labels, confidence.tolist(), probabilities, logits, novelty.tolist(), reasons.tolist(), pixels)
        for index, *values in zip(indices, *columns, l2_normalize(embeddings), *heatmaps, strict=True):
            results[index] = ImageResult(*values)
        return results

    def _set_batch_size(self, pixel_count: int) -> None:
        height, width = self.manifest.preprocessing.size
        self.batch_size = pixel_count // (height * width) + 1
        """The number of images that one call of `predict_batch` should get."""

    def _run_graph(self, pixels: np.ndarray, uses_int8: bool, with_heatmaps: bool) -> list[np.ndarray]:
        """Return the logits, the embeddings, and if requested the heat maps."""
        name = INT8_GRAPH if uses_int8 else GRAPH
        uses_extension = with_heatmaps and self.has_heatmap_graph
        session = self._get_session(name, HEATMAP_EXTENSIONS[name]) if uses_extension else self._get_session(name)
        outputs = (session.run_per_image if uses_int8 else session.run_batch)(pixels)
        if with_heatmaps and not uses_extension:
            maps = [compute_occlusion_heatmaps(lambda batch: session.run_batch(batch)[0], image) for image in pixels]
            outputs.append(np.stack(maps))
        return [*outputs[:2], *map(self._task.center_logits, outputs[2:])]

    def _decide_labels(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the probabilities, labels and margins for the graph's `logits`."""
        calibrated = self.manifest.compute_calibrated_logits(logits)
        probabilities = self._task.compute_probabilities(calibrated, self._log_prior)
        return probabilities, *self._task.predict_labels(self.manifest.rule, calibrated, self._log_prior)

    def _find_sensitive_rows(self, logits: np.ndarray) -> np.ndarray:
        """Return the mask of the approximate `logits` whose error could change the label or a probability."""
        probabilities, _, margins = self._decide_labels(logits)
        max_error = min(_MAX_ERROR_TO_RMS_RATIO * self.manifest.fast_logit_error, 30)
        shifted_odds = [probabilities * np.exp(shift) for shift in (-max_error, max_error)]
        changes = np.abs([odds / (odds + 1 - probabilities + 1e-300) - probabilities for odds in shifted_odds])
        return (margins < max(max_error, _MIN_FP32_FALLBACK_MARGIN)) | (changes.max((0, 2)) > _MAX_PROBABILITY_ERROR)

    def _get_session(self, *names: str) -> OnnxSession:
        """Return the session of a graph, followed by any extension."""
        with self._lock:
            if names not in self._sessions:
                model, size = b"".join(map(self._read_file, names)), self.manifest.preprocessing.size
                self._sessions[names] = OnnxSession(model, size, self._device)
            return self._sessions[names]
