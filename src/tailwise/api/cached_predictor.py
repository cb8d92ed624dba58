"""Scoring images from cached features while a frozen run is saved, so that a retrain pays only for new images."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from tailwise.artifacts.manifest import Manifest
from tailwise.data.decoding import batch_sources
from tailwise.inference.predictor import ImageResult, Predictor
from tailwise.models.description import ProbeDescription
from tailwise.models.devices import DistributedContext
from tailwise.models.probe import load_probe
from tailwise.models.weights import find_pretrained
from tailwise.training.inputs import RuntimeOptions
from tailwise.training.linear_probe.features import FeatureExtractor
from tailwise.training.result import TrainingResult

_MAX_BATCH_SIZE = 64
_BATCH_PIXELS = 8_000_000
_MIN_CACHED_MARGIN = 0.05
"""In log odds. Cached features are float16, so a closer decision is left to the graph."""


def create_predictor(manifest: Manifest, read_file: Callable[[str], bytes], result: TrainingResult | None) -> Predictor:
    """Return a predictor for the model of `result`, which uses the feature cache if that is a linear probe."""
    if result and isinstance(result.model, ProbeDescription):
        return _CachedFeaturePredictor(manifest, read_file, result)
    return Predictor(manifest, read_file)


class _CachedFeaturePredictor(Predictor):
    """Gives the labels of `Predictor` for a linear probe, with the backbone's pass read from the cache if possible."""

    def __init__(self, manifest: Manifest, read_file: Callable[[str], bytes], result: TrainingResult) -> None:
        super().__init__(manifest, read_file)
        assert isinstance(result.model, ProbeDescription)
        backbone, self._head = load_probe(result.model, result.weights)
        self._embedding_columns = backbone.embedding_columns
        pretrained, context = find_pretrained(result.settings["model"]), DistributedContext("cpu", join_job=False)

        def create_extractor(is_exact: bool) -> FeatureExtractor:
            runtime = RuntimeOptions(context=context, exact_features=is_exact)
            return FeatureExtractor(backbone, pretrained, runtime, self._head.patch_head is not None)

        self._get_extractor = cache(create_extractor)

    def iter_results(
        self, sources: Iterable[Any], precision: str = "auto", with_heatmaps: bool = False
    ) -> Iterator[ImageResult]:
        """Yield each source's result in order. Batches run one at a time, since the backbone uses all cores."""
        if with_heatmaps:
            return super().iter_results(sources, precision, with_heatmaps)
        batches = batch_sources(
            sources, min(_MAX_BATCH_SIZE, _BATCH_PIXELS // math.prod(self.manifest.preprocessing.size) + 2)
        )
        return chain.from_iterable(self.predict_batch(batch, precision) for batch in batches)

    def _run_graph(self, pixels: np.ndarray, uses_int8: bool, with_heatmaps: bool) -> list[np.ndarray]:
        if with_heatmaps:
            return super()._run_graph(pixels, uses_int8, with_heatmaps)
        features = self._get_extractor(not uses_int8).load_or_compute(pixels)
        logits = self._head.compute_logits(features)
        if not uses_int8 and (is_close := self._decide_labels(logits)[2] < _MIN_CACHED_MARGIN).any():
            logits[is_close] = super()._run_graph(pixels[is_close], False, False)[0]
        return [logits, features[:, self._embedding_columns]]
