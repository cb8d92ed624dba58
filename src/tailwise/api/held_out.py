"""From a training result to the stored outputs of images that the model, or its fold, was not trained on."""

from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from tailwise.api.correcting import CorrectionEffects
from tailwise.api.scoring import compute_outputs, encode_samples
from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.curation.label_errors import compute_label_error_scores, rank_label_errors
from tailwise.data import cache
from tailwise.data.audit import AuditedDataset
from tailwise.data.samples import Sample
from tailwise.evaluation.image_statistics import compute_image_statistics
from tailwise.inference.predictor import Predictor
from tailwise.report.gallery import SHOWN_MISTAKE_COUNT, create_thumbnails, encode_thumbnail, select_heatmap_keys
from tailwise.training.examples import Examples
from tailwise.training.result import TrainingResult

_MAX_OCCLUDED_IMAGES = 8
"""A heat map by occlusion takes 50 passes."""


def collect_validation_outputs(
    predictor: Predictor, result: TrainingResult, dataset: AuditedDataset, effects: CorrectionEffects
) -> tuple[StoredOutputs, np.ndarray]:
    """Return the held-out outputs that are scored, and their sample indices.

    Leaked images are removed, and so are those that corrections added. Validation images of classes that the trainer
    never saw are included, as errors.
    """
    examples, is_validation = result.validation_examples, dataset.select_split_mask("validation")
    indices, manifest = get_sample_indices(dataset, examples), predictor.manifest
    leaked_count = int(dataset.is_leaked[indices].sum() + dataset.is_leaked[is_validation].sum())
    is_scorable = ~dataset.is_leaked & ~effects.find_added_samples(dataset.samples)
    novelty = manifest.compute_novelty(result.validation_novelty, result.validation_logits)
    columns = [column[is_scorable[indices]] for column in (result.validation_logits, examples.groups, novelty, indices)]
    known_classes = set(manifest.classes)
    is_unseen = is_validation & is_scorable & [not known_classes >= {*sample.labels} for sample in dataset.samples]
    is_unseen[indices] = False
    if is_unseen.any():
        unseen, readable, _ = compute_outputs(predictor, list(compress(dataset.samples, is_unseen)))
        unseen_indices = np.flatnonzero(is_unseen)[readable]
        unseen_groups = dataset.groups[unseen_indices] + examples.groups.max(initial=0) + 1
        unseen_columns = (unseen.logits, unseen_groups, unseen.novelty, unseen_indices)
        columns = [np.concatenate(pair) for pair in zip(columns, unseen_columns, strict=True)]
    logits, groups, novelty, indices = columns
    samples = [dataset.samples[index] for index in indices]
    labels, unknown_classes = encode_samples(manifest, samples)
    outputs = StoredOutputs(
        logits=logits,
        labels=labels,
        groups=groups,
        novelty=novelty,
        **list_locations(samples),
        **_load_image_statistics(dataset, dataset.pixel_indices[indices]),
        unknown_classes=unknown_classes,
        leaked_count=leaked_count,
    )
    return outputs, indices


def attach_report_images(
    predictor: Predictor, evaluator: Evaluator, dataset: AuditedDataset, sample_indices: np.ndarray
) -> StoredOutputs:
    """Return the evaluator's outputs with the thumbnails and heat maps that the report shows."""
    thumbnails = create_thumbnails(evaluator, dataset.pixels, dataset.pixel_indices[sample_indices])
    outputs, keys = replace(evaluator.stored, thumbnails=thumbnails), select_heatmap_keys(evaluator)
    rows = list(dict.fromkeys(keys[:, 0].tolist()))[: None if predictor.has_heatmap_graph else _MAX_OCCLUDED_IMAGES]
    results = predictor.iter_results([dataset.samples[index].source for index in sample_indices[rows]], "fast", True)
    maps = {row: result.heatmaps for row, result in zip(rows, results, strict=True) if result.heatmaps is not None}
    if not maps:
        return outputs
    keys = keys[np.isin(keys[:, 0], list(maps))]
    return replace(outputs, heatmap_keys=keys, heatmaps=np.array([maps[row][index] for row, index in keys], np.float16))


def collect_training_outputs(
    manifest: Manifest,
    result: TrainingResult,
    dataset: AuditedDataset,
    training: Examples,
    validation: StoredOutputs,
    validation_indices: np.ndarray,
) -> StoredOutputs:
    """Return the outputs and label error scores of every image of the training and validation splits."""
    indices = np.union1d(training_indices := get_sample_indices(dataset, training), validation_indices)
    samples, is_training = [dataset.samples[index] for index in indices], np.isin(indices, training_indices)
    logits = np.full((len(indices), len(manifest.classes)), np.nan, np.float32)
    embeddings = np.zeros((len(indices), result.training_embeddings.shape[1]), np.float16)
    if len(result.training_logits):
        logits[is_training], embeddings[is_training] = result.training_logits, result.training_embeddings
    groups, held_out_rows = dataset.groups[indices], np.searchsorted(indices, validation_indices)
    logits[held_out_rows], groups[held_out_rows] = validation.logits, validation.groups + groups.max() + 1
    labels, unknown_classes = encode_samples(manifest, samples)
    is_scored, scores = np.isfinite(logits).all(1), np.full(len(indices), np.nan)
    # A network that was trained on a wrong label has learned it, so its embedding would hide the error.
    has_embedding = is_training & (manifest.settings["mode"] == "frozen")
    for mask, vectors in ((is_scored & has_embedding, embeddings), (is_scored & ~has_embedding, None)):
        calibrated = manifest.compute_calibrated_logits(logits[mask])
        scores[mask] = compute_label_error_scores(
            manifest.get_task(), calibrated, labels[mask], groups[mask], None if vectors is None else vectors[mask]
        )
    outputs = StoredOutputs(
        logits=np.nan_to_num(logits),
        labels=labels,
        groups=groups,
        novelty=np.zeros(len(indices), np.float32),
        **list_locations(samples),
        embeddings=embeddings,
        label_error_scores=scores,
        unknown_classes=unknown_classes,
    )
    thumbnails = [b""] * len(indices)
    for row in rank_label_errors(Evaluator(manifest, outputs))[0][:SHOWN_MISTAKE_COUNT]:
        thumbnails[row] = encode_thumbnail(dataset.pixels[dataset.pixel_indices[indices[row]]])
    return replace(outputs, thumbnails=thumbnails)


def _load_image_statistics(dataset: AuditedDataset, rows: np.ndarray) -> dict[str, Any]:
    key = "image statistics", dataset.pixels_key, rows.tobytes()
    return cache.load_or_compute(key, lambda: {"image_statistics": compute_image_statistics(dataset.pixels, rows)})


def list_locations(samples: list[Sample]) -> dict[str, Any]:
    """Return the fields `names` and `boxes` of `StoredOutputs`."""
    boxes = [sample.box or (np.nan,) * 4 for sample in samples] if any(sample.box for sample in samples) else []
    names = [sample.path or sample.image_name for sample in samples]
    return {"names": names, "boxes": np.array(boxes, float).reshape(-1, 4)}


def get_sample_indices(dataset: AuditedDataset, examples: Examples) -> np.ndarray:
    """Return the index in `dataset.samples` of each example."""
    return np.searchsorted(dataset.pixel_indices, examples.row_indices)
