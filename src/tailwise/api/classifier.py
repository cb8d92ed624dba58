"""A trained classifier, opened from its run directory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import load as load_tensors

from tailwise.api.evaluation import Evaluation
from tailwise.artifacts.manifest import Manifest, read_json_object, read_manifest
from tailwise.artifacts.run_directory import FINGERPRINTS, MANIFEST, METRICS, RunDirectory
from tailwise.config.options import build_config
from tailwise.config.reader import ReaderOptions
from tailwise.data.inputs import PredictionInput, iter_prediction_inputs
from tailwise.data.samples import Box, ImageSet
from tailwise.inference.predictor import ImageResult, Predictor
from tailwise.models.runtime import supports_device
from tailwise.utils.errors import InputError, check_choice

if TYPE_CHECKING:
    from tailwise.api.curating import Suggestion
    from tailwise.data.near_duplicates.fingerprints import Fingerprints


@dataclass(frozen=True)
class Prediction:
    """One row of `tailwise predict`. An unreadable image has an `error`, and no label."""

    path: str | None
    label: str | None
    """The class, or for a multi-label run `labels` joined by ";"."""
    confidence: float | None
    """The probability of `label`. For a multi-label run, that of the least certain decision for or against a label."""
    review: bool
    probabilities: np.ndarray
    """(classes,), in the order of `Classifier.classes`."""
    error: str
    novelty: float | None
    """Larger for an image that is less like any known class. Comparable only within one run."""
    review_reason: str
    fault_probability: float | None
    """With a normal class: the probability of any other class."""
    box: Box | None
    labels: tuple[str, ...]
    """The labels: one for a multiclass run, and any number for a multi-label run."""
    embedding: np.ndarray
    """(dimensions,), of unit length."""
    heatmaps: np.ndarray | None
    """(classes, rows, columns), if requested."""


class Classifier:
    """A trained classifier. `tailwise.train` and `tailwise.load` return one.

    `inputs` is one or many of: a path of a file, a directory or a box table; a PIL image; a uint8 array. The keyword
    `options` of the methods are the reader options of `tailwise.inspect`.
    """

    def __init__(self, run: str | Path, device: str = "cpu") -> None:
        self.directory, self._device = RunDirectory(run), device
        self.directory.check_has_model()
        self.manifest = read_manifest(self.directory.get_file_path(MANIFEST))
        self.directory.check_file_sizes(self.manifest.files)

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the probability columns."""
        return list(self.manifest.classes)

    @property
    def task(self) -> str:
        """The kind of target: "multiclass" or "multilabel"."""
        return self.manifest.task

    @property
    def alpha(self) -> float:
        """The α that the model was trained with."""
        return self.manifest.alpha

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json. Its key `validation` is the run's own estimate."""
        return read_json_object(self.directory.get_file_path(METRICS))

    def predict(self, inputs: Any, /, **options: Any) -> list[Any]:
        """Return each image's label under the stored decision rule. It need not be the most probable class.

        A multi-label run gives a list of labels for each image.
        """
        format_labels = self.manifest.get_task().format_labels
        return [format_labels(prediction.labels) for prediction in self._iter_readable_predictions(inputs, options)]

    def predict_proba(self, inputs: Any, /, **options: Any) -> np.ndarray:
        """Return calibrated probabilities, as (images, classes)."""
        rows = [prediction.probabilities for prediction in self._iter_readable_predictions(inputs, options)]
        return np.reshape(rows, (-1, len(self.classes)))

    def compute_heatmaps(self, inputs: Any, /, **options: Any) -> np.ndarray:
        """Return each class's evidence at each position, as (images, classes, rows, columns).

        The grid spans the whole image, or for a box its crop.
        """
        maps = [prediction.heatmaps for prediction in self._iter_readable_predictions(inputs, options, True)]
        return np.array(maps, np.float32) if maps else np.empty((0, len(self.classes), 0, 0), np.float32)

    def compute_embeddings(self, inputs: Any, /, **options: Any) -> np.ndarray:
        """Return the model's unit-length embeddings, as (images, dimensions)."""
        rows = [prediction.embedding for prediction in self._iter_readable_predictions(inputs, options)]
        return np.array(rows, np.float32) if rows else np.empty((0, 0), np.float32)

    def predictions(self, inputs: Any, /, *, with_heatmaps: bool = False, **options: Any) -> Iterator[Prediction]:
        """Yield a `Prediction` for each image as soon as it is ready. An unreadable image does not stop the rest."""
        reader_options = parse_reader_options(options)
        return self.predict_inputs(self.iter_inputs(inputs, reader_options), reader_options, with_heatmaps)

    def evaluate(self, data: Any, **options: Any) -> Evaluation:
        """Return scores on labelled `data`: on its test split, or else its validation split, or else all of it."""
        from tailwise.api.scoring import evaluate_image_set

        given = parse_reader_options(options)
        return evaluate_image_set(
            self.select_predictor(given), self.read_evaluation_split(data, given), self.fingerprints
        )

    def suggest_images(
        self, inputs: Any, /, count: int = 50, *, classes: str | Sequence[str] = (), **options: Any
    ) -> "list[Suggestion]":
        """Return the `count` unlabelled images whose labels would help most, the most useful first.

        With `classes`, return the likeliest members of those classes. Training images and near-duplicates of another
        suggestion are left out.
        """
        from tailwise.api.curating import suggest_images

        return suggest_images(self, inputs, count, classes, parse_reader_options(options))

    def summarize_batch(self, inputs: Any, /, **options: Any) -> dict[str, Any]:
        """Return the content of `predict --summary`: `image_count`, `classes`, `drift` and `unreadable_count`.

        `classes` maps each name to its `estimate`d count, with a 95% interval from `low` to `high`. `drift` has
        `detected`, `p_value` and `reason`. Memory does not grow with the number of images.
        """
        from tailwise.api.summarizing import summarize_batch

        return summarize_batch(self, inputs, parse_reader_options(options))

    def export(self, out: str | Path, *, review: bool = False) -> None:
        """Write one ONNX file, from uint8 RGB images of any size to `probabilities` and `label`.

        A multi-label run gives `labels`, a mask of 0 and 1. `review` adds the review mark as a third output. `out` must
        end in .onnx, and the only existing file that it may name is an earlier export.
        """
        from tailwise.api.exporting import export_classifier

        export_classifier(self, out, review)

    def read_evaluation_split(self, data: Any, options: ReaderOptions) -> ImageSet:
        """Read labelled `data` as the run's training data was read, and return the split that `evaluate` scores."""
        from tailwise.data.readers.registry import read_source

        if options.get_task() not in ("auto", self.task):
            raise InputError(f"The run is {self.task}, so its data cannot be read as {options.get_task()}.")
        options = replace(
            options,
            task=self.task,
            label_separator=options.label_separator or self.manifest.label_separator,
            merge={**self.manifest.merge, **options.merge},
            ignore=[*self.manifest.ignore, *options.ignore],
        )
        return read_source(data, options, self.classes, self.manifest.label_columns).select_evaluation_split()

    @cached_property
    def fingerprints(self) -> "Fingerprints | None":
        """What recognises the training images and their copies. A format 1 run has none."""
        from tailwise.data.near_duplicates.fingerprints import Fingerprints

        has_fingerprints = FINGERPRINTS in self.manifest.files
        return Fingerprints(**load_tensors(self.read_file(FINGERPRINTS))) if has_fingerprints else None

    def read_file(self, name: str) -> bytes:
        """Return a file of the run directory, verified against its checksum."""
        return self.directory.read_file(name, self.manifest.files)

    @cached_property
    def predictor(self) -> Predictor:
        """The run's graphs, loaded on first use."""
        return self._create_predictor(self.manifest)

    def select_predictor(self, options: ReaderOptions) -> Predictor:
        """Return the run's predictor, or one that reads other bands."""
        if (bands := options.parse_bands()) is None:
            return self.predictor
        manifest = replace(self.manifest, preprocessing=replace(self.manifest.preprocessing, bands=bands))
        return self._create_predictor(manifest)

    def iter_inputs(
        self, inputs: Any, options: ReaderOptions, skipped: list[str] | None = None
    ) -> Iterator[PredictionInput]:
        """Yield each image or box of `inputs`, and append the paths of files that are not images to `skipped`."""
        prefer_boxes = self.manifest.preprocessing.box_margin is not None
        return iter_prediction_inputs(inputs, options, skipped=skipped, prefer_boxes=prefer_boxes)

    def predict_inputs(
        self, items: Iterable[PredictionInput], options: ReaderOptions, with_heatmaps: bool = False
    ) -> Iterator[Prediction]:
        """Yield a `Prediction` for each item that `iter_inputs` gave."""
        items, queued_items = tee(items)
        sources = (item.source for item in queued_items)
        results = self.select_predictor(options).iter_results(sources, with_heatmaps=with_heatmaps)
        return map(self.create_prediction, items, results)

    def create_prediction(self, item: PredictionInput, result: ImageResult) -> Prediction:
        """Return the `Prediction` for an item, from the result that `predictor` gave."""
        normal_index, fault_probability = self.manifest.rule.normal_index, None
        if normal_index is not None and not result.error:
            fault_probability = float(np.delete(result.probabilities, normal_index).sum())
        return Prediction(
            path=item.path,
            label=None if result.error else ";".join(result.labels),
            confidence=None if result.error else result.confidence,
            review=bool(result.review_reason),
            probabilities=result.probabilities,
            error=result.error,
            novelty=None if result.error else result.novelty,
            review_reason=result.review_reason,
            fault_probability=fault_probability,
            box=item.box,
            labels=result.labels,
            embedding=result.embedding,
            heatmaps=result.heatmaps,
        )

    def _create_predictor(self, manifest: Manifest) -> Predictor:
        if supports_device(self._device):
            return Predictor(manifest, self.read_file, self._device)
        from tailwise.api.torch_predictor import TorchPredictor

        return TorchPredictor(manifest, self.read_file, self._device)

    def _iter_readable_predictions(
        self, inputs: Any, options: dict[str, Any], with_heatmaps: bool = False
    ) -> Iterator[Prediction]:
        for index, prediction in enumerate(self.predictions(inputs, with_heatmaps=with_heatmaps, **options)):
            if prediction.error:
                raise InputError(f"Cannot read {prediction.path or f'image {index}'}: {prediction.error}.")
            yield prediction

    def __reduce__(self) -> tuple[Any, ...]:
        return Classifier, (self.directory.path, self._device)

    def __repr__(self) -> str:
        return f"Classifier({str(self.directory.path)!r}, {len(self.classes)} classes, alpha={self.alpha:g})"

    def _repr_html_(self) -> str:
        from tailwise.report.page import render_notebook_html

        return render_notebook_html(self.metrics["validation"], self.manifest)


def load(run: str | Path, device: str = "cpu") -> Classifier:
    """Open the run directory `run`. It needs no network and no cache, and runs no code from the directory.

    `device` is "cpu", which needs no torch, or a GPU: "cuda", "cuda:1" or "mps".
    """
    return Classifier(run, device)


def parse_reader_options(options: dict[str, Any]) -> ReaderOptions:
    """Validate the keyword options of a method that reads images."""
    for name in options:
        check_choice("option", name, vars(ReaderOptions()))
    return build_config(ReaderOptions, options)
