"""Applying corrections to the samples of a data source."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tailwise.api.scoring import encode_samples, match_class_names
from tailwise.artifacts.evaluator import ValidationEvaluator
from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.config.reader import ReaderOptions
from tailwise.curation.corrections import (
    EXCLUDE,
    LABEL_SEPARATOR,
    NO_LABEL,
    Correction,
    ImageKey,
    compute_image_key,
    split_image_name,
)
from tailwise.data.boxes import create_box_sample, group_boxes_by_image
from tailwise.data.inputs import iter_prediction_inputs
from tailwise.data.labels import normalize_number
from tailwise.data.samples import NO_LABEL as UNLABELLED_IMAGES
from tailwise.data.samples import UNLISTED_IMAGES, ImageSet, Sample, get_image_source
from tailwise.tasks.registry import TASKS
from tailwise.utils.errors import InputError, format_truncated_list


@dataclass
class CorrectionEffects:
    """What corrections changed. Samples are identified by their names."""

    added_names: set[str] = field(default_factory=set)
    original_samples: dict[str, Sample] = field(default_factory=dict)
    """Of the samples that were relabelled, as the data source gives them."""
    excluded_count: int = 0
    new_classes: list[str] = field(default_factory=list)

    def find_added_samples(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the mask of the `samples` that were added."""
        return np.array([sample.name in self.added_names for sample in samples], bool)

    def describe_estimate(self, manifest: Manifest, validation: StoredOutputs, samples: Sequence[Sample]) -> list[str]:
        """Return notes on how the corrections affect the estimate. `samples` are those of `validation`."""
        notes = []
        if self.added_names:
            notes.append(
                f"Added images: {len(self.added_names):,}. They are trained on, but are no random sample, so the "
                "estimate and the class mix leave them out."
            )
        if relabelled_count := sum(sample.name in self.original_samples for sample in samples):
            originals = [self.original_samples.get(sample.name, sample) for sample in samples]
            labels, unknown_classes = encode_samples(manifest, originals)
            outputs = replace(validation, labels=labels, unknown_classes=unknown_classes)
            scores, name = ValidationEvaluator(manifest, outputs).compute_scores() or {}, manifest.get_task().score_name
            notes.append(
                f"Relabelled held-out images: {relabelled_count:,}. The estimate assumes that the new labels are "
                f"right. Against the old ones, {name.replace('_', ' ')} is {scores.get(name) or 0:.1%}."
            )
        if self.excluded_count:
            notes.append(f"Excluded images: {self.excluded_count:,}. The estimate does not cover images like them.")
        return notes

    def format_summary(self) -> str:
        """Return the counts as a sentence."""
        counts = f"{len(self.added_names):,} added, {len(self.original_samples):,} relabelled"
        new_classes = f" New classes: {format_truncated_list(self.new_classes, 25)}." * bool(self.new_classes)
        return f"Corrections: {counts}, {self.excluded_count:,} excluded.{new_classes}"


def apply_corrections(
    image_set: ImageSet, corrections: Sequence[Correction], options: ReaderOptions
) -> tuple[ImageSet, CorrectionEffects]:
    """Return the corrected data. A relabelled image stays in its split, and an added one joins the training split."""
    samples, effects = dict[int, Sample](enumerate(image_set.samples)), CorrectionEffects()
    indices_by_key: defaultdict[ImageKey, list[int]] = defaultdict(list)
    for index, sample in samples.items():
        key = compute_image_key(sample.path or sample.image_name, sample.box)
        for each in {key, (key[0], "")}:
            indices_by_key[each].append(index)
    labels_by_text = _parse_labels({row.label for row in corrections}, image_set, options)
    has_boxes, additions = any(sample.box for sample in image_set.samples), []
    for row in corrections:
        labels, indices = labels_by_text[row.label], indices_by_key.get(row.key, [])
        if row.box and not has_boxes:
            raise InputError(f"A correction of {row.path} has the box {row.box}, but the data has no boxes.")
        if labels is not None and len({image_set.samples[index].box for index in indices}) > 1:
            raise InputError(f"{row.path} has several boxes, so its correction needs xmin, ymin, xmax and ymax.")
        if labels is not None and not indices:
            additions.append((row, labels))
        for index in filter(samples.__contains__, indices):
            sample = image_set.samples[index]
            if labels is None:
                del samples[index]
            elif (corrected := TASKS[image_set.task].assign_labels(sample, labels)).labels != sample.labels:
                samples[index], effects.original_samples[sample.name] = corrected, sample
    effects.excluded_count, corrected_samples = len(image_set.samples) - len(samples), list(samples.values())
    sources = find_image_sources(row.path for row, _ in additions)
    if missing := [row.path for row, _ in additions if row.path not in sources]:
        raise InputError(
            f"Corrections name images that are not in the data and do not exist: {format_truncated_list(missing)}."
        )
    for row, labels in additions:
        sample = Sample(
            sources[row.path], row.path, "", group=normalize_number(row.other_cells.get(options.group or "", ""))
        )
        if siblings := indices_by_key.get((row.key[0], "")):  # A further box of a known image shares its split.
            sibling = image_set.samples[siblings[0]]
            sample = sample._replace(name=sibling.image_name, split=sibling.split, group=sibling.group)
        sample = TASKS[image_set.task].assign_labels(
            create_box_sample(sample, row.box, "") if row.box else sample, labels
        )
        corrected_samples.append(sample)
        effects.added_names.add(sample.name)
    if not corrected_samples:
        raise InputError("The corrections exclude every image.")
    result = replace(image_set, samples=group_boxes_by_image(corrected_samples) if has_boxes else corrected_samples)
    classes, added_keys = result.classes, {row.key for row, _ in additions}
    effects.new_classes = sorted(set(classes) - set(image_set.classes))
    result.empty_classes = [name for name in result.empty_classes if name not in classes]
    result.findings = result.findings.copy()
    for kind in {UNLISTED_IMAGES, UNLABELLED_IMAGES} & result.findings.keys():
        result.findings[kind] = [name for name in result.findings[kind] if compute_image_key(name) not in added_keys]
    return result, effects


def find_image_sources(names: Iterable[str]) -> dict[str, Any]:
    """Return the input of `decode_images` for each of `names` that is a file or a row of a Parquet file."""
    sources, embedded_names = {}, defaultdict(list)
    for name in names:
        file_path, row_suffix = split_image_name(name)
        if row_suffix and Path(file_path).is_file():
            embedded_names[file_path].append(name)
        # A table's cells are read with composed accents, and a file name may have decomposed ones.
        elif path := next((each for each in (name, unicodedata.normalize("NFD", name)) if Path(each).is_file()), None):
            sources[name] = path
    for file_path, row_names in embedded_names.items():
        items = iter_prediction_inputs(file_path, ReaderOptions())
        rows = {compute_image_key(str(item.path)): get_image_source(item.source) for item in items}
        sources |= {name: rows[key] for name in row_names if (key := compute_image_key(name)) in rows}
    return sources


def _parse_labels(texts: set[str], image_set: ImageSet, options: ReaderOptions) -> dict[str, list[str] | None]:
    """Map each cell to class names as the data spells them, or to None if it excludes the image."""
    is_exclusive, labels_by_text = TASKS[image_set.task].has_exclusive_classes, dict[str, list[str] | None]()
    if is_exclusive and NO_LABEL in texts:
        raise InputError(f"The label {NO_LABEL} needs multi-label data. To leave an image out, use {EXCLUDE}.")
    known_names = list({*image_set.classes, *image_set.empty_classes, *options.merge, *options.ignore})
    for text in sorted(texts):
        parts = text.replace(options.label_separator or LABEL_SEPARATOR, LABEL_SEPARATOR).split(LABEL_SEPARATOR)
        names = [text] if is_exclusive else [name for part in parts if (name := part.strip()) not in ("", NO_LABEL)]
        spellings = match_class_names(names, known_names)
        known_names += [name for name in names if name not in spellings]
        names = [spellings.get(name, name) for name in names]
        names = [options.merge.get(name, name) for name in names if name not in options.ignore]
        labels_by_text[text] = None if text == EXCLUDE or (is_exclusive and not names) else names
    return labels_by_text
