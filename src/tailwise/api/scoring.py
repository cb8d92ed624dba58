"""Running a classifier over labelled images, and scoring the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from tailwise.api.evaluation import Evaluation
from tailwise.artifacts.evaluator import Evaluator
from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.data import findings as kinds
from tailwise.data.dataset import UNREADABLE
from tailwise.data.labels import normalize_number
from tailwise.data.near_duplicates.fingerprints import Fingerprints, compute_pixel_digests
from tailwise.data.near_duplicates.graph import find_connected_components, link_equal_values
from tailwise.data.samples import ImageSet, Sample, get_natural_sort_key
from tailwise.inference.predictor import Predictor
from tailwise.utils.errors import InputError, format_truncated_list
from tailwise.utils.terminal import track_progress

_BATCH_SIZE = 64


def compute_grouped_outputs(
    predictor: Predictor, image_set: ImageSet, fingerprints: Fingerprints | None
) -> tuple[StoredOutputs, np.ndarray, np.ndarray, list[str]]:
    """Return `compute_outputs` with groups, and before its errors the mask of the outputs that match `fingerprints`."""
    check_classes_overlap(image_set.classes, predictor.manifest.classes)
    digests: list[int] = []
    overlap_flags: list[bool] = []
    has_boxes = predictor.manifest.preprocessing.box_margin is not None  # Unrelated crops can look alike.

    def inspect_pixels(pixels: np.ndarray) -> None:
        digests.extend(compute_pixel_digests(pixels, np.arange(len(pixels))).tolist())
        overlap_flags.extend(fingerprints.match_images(pixels, has_boxes) if fingerprints else [False] * len(pixels))

    outputs, indices, unreadable = compute_outputs(predictor, image_set.samples, inspect_pixels)
    group_names = [image_set.samples[index].group for index in indices]
    groups = find_connected_components(len(indices), link_equal_values(digests), link_equal_values(group_names))
    return replace(outputs, groups=groups), indices, np.array(overlap_flags), unreadable


def evaluate_image_set(predictor: Predictor, image_set: ImageSet, fingerprints: Fingerprints | None) -> Evaluation:
    """Score every sample, and count those that match the training images' `fingerprints`, if the run has any."""
    outputs, indices, is_overlap, unreadable = compute_grouped_outputs(predictor, image_set, fingerprints)
    unseen_scores = (
        Evaluator(predictor.manifest, outputs.select_images(~is_overlap)).compute_scores() if is_overlap.any() else None
    )
    findings = {
        **image_set.findings,
        UNREADABLE: unreadable,
        kinds.UNKNOWN_CLASSES: outputs.unknown_classes,
        kinds.TRAINING_IMAGES: [image_set.samples[index].name for index in indices[is_overlap]],
    }
    return Evaluation(
        Evaluator(predictor.manifest, outputs).compute_scores() or {},
        overlap_images=int(is_overlap.sum()) if fingerprints else None,
        without_overlap=unseen_scores,
        findings={kind: names for kind, names in findings.items() if names},
    )


def compute_outputs(
    predictor: Predictor, samples: Sequence[Sample], inspect_pixels: Callable[[np.ndarray], None] | None = None
) -> tuple[StoredOutputs, np.ndarray, list[str]]:
    """Return the outputs of the readable samples, each its own group, their indices, and the errors of the others.

    `inspect_pixels` is called with each batch of decoded images, in order.
    """
    indices, logits, novelty, errors = [], [], [], []
    with track_progress("Evaluating", len(samples)) as advance_progress:
        for batch in batched(enumerate(predictor.iter_results(sample.source for sample in samples)), _BATCH_SIZE):
            readable = {index: result for index, result in batch if not result.error}
            errors += [f"{samples[index].name} ({result.error})" for index, result in batch if result.error]
            indices += list(readable)
            logits += [result.logits for result in readable.values()]
            novelty += [result.novelty for result in readable.values()]
            if inspect_pixels and readable:
                inspect_pixels(np.stack([result.pixels for result in readable.values()]))
            advance_progress(len(batch))
    if not indices:
        raise InputError(f"None of the images can be read: {format_truncated_list(errors)}.")
    samples = [samples[index] for index in indices]
    labels, unknown_classes = encode_samples(predictor.manifest, samples)
    outputs = StoredOutputs(
        logits=np.stack(logits),
        labels=labels,
        groups=np.arange(len(samples)),
        novelty=np.array(novelty, np.float32),
        names=[sample.name for sample in samples],
        unknown_classes=unknown_classes,
    )
    return outputs, np.array(indices), errors


def encode_samples(manifest: Manifest, samples: Sequence[Sample]) -> tuple[np.ndarray, list[str]]:
    """Return the targets of `samples`, and their classes that the model lacks, which follow its own in the targets."""
    labels = sorted({label for sample in samples for label in sample.labels}, key=get_natural_sort_key)
    uncertain_labels = {label for sample in samples for label in sample.uncertain_labels}
    class_by_label = match_class_names([*labels, *uncertain_labels], manifest.classes)
    unknown_classes = [label for label in labels if label not in class_by_label]
    targets = manifest.get_task().encode_targets(samples, manifest.classes + unknown_classes, class_by_label)
    return targets, unknown_classes


def check_classes_overlap(labels: list[str], classes: list[str]) -> None:
    """Raise `InputError` if none of the data's `labels` is one of the model's `classes`."""
    if labels and not match_class_names(labels, classes):
        labels_text, classes_text = format_truncated_list(labels), format_truncated_list(classes)
        raise InputError(f"The data's classes ({labels_text}) are not the model's ({classes_text}).")


def match_class_names(labels: list[str], classes: list[str]) -> dict[str, str]:
    """Map each label to the class of that name, or else to the only one that differs in case, or as 1.0 from 1."""
    exact_names, classes_by_key = set(classes), dict[str, list[str]]()
    for name in classes:
        classes_by_key.setdefault(normalize_number(name).casefold(), []).append(name)
    matches = {
        label: [label] if label in exact_names else classes_by_key.get(normalize_number(label).casefold(), [])
        for label in labels
    }
    return {label: names[0] for label, names in matches.items() if len(names) == 1}
