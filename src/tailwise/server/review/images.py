"""The images of the review page, and what one run says about each."""

import hashlib
import io
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tailwise.api.classifier import Classifier
from tailwise.api.correcting import find_image_sources
from tailwise.api.deciding import read_stored_outputs
from tailwise.api.record import read_record
from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.run_directory import TRAINING_OUTPUTS, VALIDATION_OUTPUTS
from tailwise.config.reader import ReaderOptions
from tailwise.curation.corrections import LABEL_SEPARATOR, NO_LABEL, ImageKey, compute_image_key
from tailwise.curation.label_errors import rank_label_errors
from tailwise.data.samples import Box, ImageRegion
from tailwise.inference.heatmap_files import decode_preview
from tailwise.inference.heatmaps import overlay_heatmap
from tailwise.inference.predictor import ImageResult

THUMBNAIL_SIDES, LARGE_SIDES = (1, 256), (1, 1400)
"""The range of a picture's longer side, in pixels. The browser enlarges a small image."""
_OVERLAY_SIDES = (448, 1400)
_NEIGHBOR_COUNT = 6
_CACHED_RESULT_COUNT = 32


@dataclass(frozen=True, slots=True, eq=False)
class ReviewImage:
    """One image or box that the page may show."""

    key: ImageKey
    path: str
    """Absolute, as the corrections file gives it."""
    box: Box | None
    source: Any
    """An input of `decode_images`, or None if the image is no longer available."""
    suggested_label: str
    reason: str
    label: str | None = None
    """The label that the run was trained with, or None for an unlabelled image."""
    row: int | None = None
    """In the run's stored outputs."""

    @property
    def identifier(self) -> str:
        """The name of the image in requests. It is the same in every session, and reveals no path."""
        return hashlib.sha256(ascii(self.key).encode()).hexdigest()[:16]


class RunImages:
    """A run's labelled images, and its outputs for any `ReviewImage`."""

    def __init__(self, classifier: Classifier, options: ReaderOptions) -> None:
        self.classifier, self._predictor = classifier, classifier.select_predictor(options)
        self.has_training_outputs = TRAINING_OUTPUTS in classifier.manifest.files
        stored = read_stored_outputs(classifier, TRAINING_OUTPUTS if self.has_training_outputs else VALIDATION_OUTPUTS)
        assert stored is not None
        self._evaluator, self._stored = Evaluator(classifier.manifest, stored), stored
        self._embeddings = stored.embeddings.astype(np.float32)
        indices, probabilities = rank_label_errors(self._evaluator)
        reasons = {row: f"label error: {value:.0%} likely" for row, value in zip(indices, probabilities, strict=True)}
        self.labelled = self._list_labelled_images(reasons)
        self.label_errors = [self.labelled[row] for row in indices]
        self._compute_result = lru_cache(_CACHED_RESULT_COUNT)(self._predict_image)

    def describe_image(self, image: ReviewImage) -> dict[str, Any]:
        """Return the class probabilities and the nearest training images. A labelled image's are out of fold."""
        probabilities, embedding = np.empty(0), np.empty(0)
        if (row := self._get_row(image)) is not None:
            probabilities = self._evaluator.probabilities[row]
            embedding = self._embeddings[row] if len(self._embeddings) else embedding
        if not embedding.any() and not (result := self._compute_result(image)).error:
            probabilities, embedding = probabilities if row is not None else result.probabilities, result.embedding
        neighbors = []
        if len(self._embeddings) and self._embeddings.shape[1] == len(embedding):
            similarities = self._embeddings @ embedding
            nearest = (-similarities).argsort()[: _NEIGHBOR_COUNT + 1]
            neighbors = [self.labelled[index] for index in nearest if index != row and similarities[index]]
        return {
            "probabilities": list(zip(self.classifier.classes, probabilities.tolist(), strict=False)),
            "neighbors": [
                {"id": neighbor.identifier, "label": neighbor.label, "path": neighbor.path}
                for neighbor in neighbors[:_NEIGHBOR_COUNT]
            ],
        }

    def render_picture(self, image: ReviewImage, side_range: tuple[int, int]) -> bytes | None:
        """Return a JPEG of the image. If it cannot be read, return the run's thumbnail of it, or else None."""
        if picture := self._decode_picture(image, side_range):
            return _encode_jpeg(picture)
        row, thumbnails = self._get_row(image), self._stored.thumbnails
        return None if row is None or not thumbnails else thumbnails[row] or None

    def render_heatmap(self, image: ReviewImage, class_name: str) -> bytes | None:
        """Return a JPEG of the image under one class's heat map, or None if there is no such image or class."""
        classes, picture = self.classifier.classes, self._decode_picture(image, _OVERLAY_SIDES)
        if not picture or class_name not in classes or (maps := self._compute_result(image, True).heatmaps) is None:
            return None
        return _encode_jpeg(overlay_heatmap(picture, maps[classes.index(class_name)]))

    def _get_row(self, image: ReviewImage) -> int | None:
        """Return the image's row in this run. An image that an earlier run listed has none."""
        is_own = image.row is not None and image.row < len(self.labelled) and self.labelled[image.row] is image
        return image.row if is_own else None

    def _decode_picture(self, image: ReviewImage, side_range: tuple[int, int]) -> Image.Image | None:
        return image.source and decode_preview(image.source, self._predictor.manifest.preprocessing, side_range)

    def _predict_image(self, image: ReviewImage, with_heatmaps: bool = False) -> ImageResult:
        if image.source is None:
            return ImageResult(error="not found")
        return self._predictor.predict_batch([image.source], "fast", with_heatmaps)[0]

    def _list_labelled_images(self, reasons: dict[int, str]) -> list[ReviewImage]:
        evaluator, stored, record = self._evaluator, self._stored, read_record(self.classifier)
        paths = [str(Path(record.resolve_path(name)).absolute()) for name in stored.names]
        sources, images = find_image_sources(set(paths)), []
        predicted = evaluator.decisions[0]  # Without the label of `decide --unknown`, which is no class.

        def format_label(target: np.ndarray) -> str:
            return LABEL_SEPARATOR.join(evaluator.task.decode_labels(target, evaluator.classes)) or NO_LABEL

        for row, path in enumerate(paths):
            box, source, label = stored.get_box(row), sources.get(path), format_label(stored.labels[row])
            images.append(
                ReviewImage(
                    key=compute_image_key(path, box),
                    path=path,
                    box=box,
                    source=ImageRegion(source, box) if source and box else source,
                    suggested_label=format_label(predicted[row]) if row in reasons else label,
                    reason=reasons.get(row, ""),
                    label=label,
                    row=row,
                )
            )
        return images


def _encode_jpeg(picture: Image.Image) -> bytes:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return buffer.getvalue()
