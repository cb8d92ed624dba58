"""`compare`: two runs on the same images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tailwise.api.classifier import Classifier, parse_reader_options
from tailwise.api.deciding import read_stored_outputs
from tailwise.api.record import read_record
from tailwise.api.scoring import compute_grouped_outputs
from tailwise.artifacts.evaluator import Evaluator, ValidationEvaluator
from tailwise.artifacts.run_directory import TEST_OUTPUTS, VALIDATION_OUTPUTS
from tailwise.curation.corrections import LABEL_SEPARATOR
from tailwise.data.dataset import UNREADABLE
from tailwise.evaluation.comparison import PairedOutputs, compare_outputs
from tailwise.utils.errors import InputError


class _ScoredRows(NamedTuple):
    evaluator: Evaluator
    indices: np.ndarray
    """The rows of the evaluator's images that are compared, in the common order."""


def compare(
    first: str | Path | Classifier, second: str | Path | Classifier, data: Any, **options: Any
) -> dict[str, Any]:
    """Score two runs on the same labelled `data`, and return what `compare --json` prints.

    Each difference is `second` minus `first`, with its paired 95% interval. Images that either run was trained on
    are left out, unless no others remain. `options` are the reader options of `tailwise.inspect`.
    """
    classifiers = [run if isinstance(run, Classifier) else Classifier(run) for run in (first, second)]
    (task, other_task), given = (classifier.task for classifier in classifiers), parse_reader_options(options)
    if task != other_task:
        raise InputError(f"The runs must have the same task, got {task} and {other_task}.")
    merge = {**classifiers[0].manifest.merge, **classifiers[1].manifest.merge, **given.merge}
    ignore = [*classifiers[0].manifest.ignore, *given.ignore]
    image_set = classifiers[1].read_evaluation_split(data, replace(given, merge=merge, ignore=ignore))
    evaluators, readable, overlapping, unreadable = [], [], set[int](), list[str]()
    for classifier in classifiers:
        predictor = classifier.select_predictor(given)
        outputs, indices, is_overlap, errors = compute_grouped_outputs(predictor, image_set, classifier.fingerprints)
        evaluators.append(Evaluator(classifier.manifest, outputs))
        readable.append(indices)
        overlapping.update(indices[is_overlap].tolist())
        unreadable += errors
    common = np.intersect1d(readable[0], readable[1])
    unseen = np.setdiff1d(common, list(overlapping))
    scored = unseen if len(unseen) else common
    rows = [
        _ScoredRows(each, np.searchsorted(indices, scored)) for each, indices in zip(evaluators, readable, strict=True)
    ]
    findings = {**image_set.findings, UNREADABLE: list(dict.fromkeys(unreadable))}
    return {
        "runs": [str(classifier.directory.path) for classifier in classifiers],
        **_compare_rows(rows, merge),
        "overlap_images": len(common) - len(unseen),
        "includes_overlap": not len(unseen),
        "findings": {kind: names for kind, names in findings.items() if names},
    }


def compare_stored_outputs(first: Classifier, second: Classifier) -> dict[str, Any] | None:
    """Compare two runs on their common test images, or else held-out images, under the labels of `second`.

    The result names those images under "split". It is None if the runs have none in common.
    """
    splits = {"test": (TEST_OUTPUTS, Evaluator), "held-out": (VALIDATION_OUTPUTS, ValidationEvaluator)}
    for split, (file_name, evaluator_type) in splits.items():
        evaluators = [
            evaluator_type(classifier.manifest, stored)
            for classifier in (first, second)
            if (stored := read_stored_outputs(classifier, file_name))
        ]
        if len(evaluators) == 2:
            first_keys, second_keys = (
                ["\n".join(key) for key in read_record(classifier).list_image_keys(evaluator.stored)]
                for classifier, evaluator in zip((first, second), evaluators, strict=True)
            )
            common, *indices = np.intersect1d(first_keys, second_keys, return_indices=True)
            if len(common):
                return {"split": split, **_compare_rows(list(map(_ScoredRows, evaluators, indices)), {})}
    return None


def describe_comparison(comparison: Mapping[str, Any], subject: str = "The second run") -> str:
    """Return the sentence that says whether the second run, named as `subject`, is better."""
    points, (low, high) = abs(comparison["difference"]) * 100, comparison["interval"]
    interval = f"95% interval: {100 * low:+.1f} to {100 * high:+.1f}"
    if comparison["within_noise"]:
        return f"The difference of {points:.1f} points is within noise ({interval}). Neither run is shown to be better."
    direction = "better" if comparison["difference"] > 0 else "worse"
    return f"{subject} is {direction} by {points:.1f} points ({interval})."


def _compare_rows(rows: Sequence[_ScoredRows], merge: Mapping[str, str]) -> dict[str, Any]:
    """Compare two evaluators by class name, under the labels of the second. `merge` renames their classes."""
    names = [[merge.get(name, name) for name in evaluator.classes] for evaluator, _ in rows]
    columns = {name: index for index, name in enumerate(dict.fromkeys(names[1] + names[0]))}
    reference, indices = rows[1]
    task, classes = reference.task, list(columns)
    predicted = np.zeros((2, len(indices), len(classes)), bool)
    probabilities, targets = np.zeros(predicted.shape), np.zeros(predicted.shape[1:], np.int8)
    for run_index, (evaluator, run_indices) in enumerate(rows):
        run_predicted = task.expand_targets(evaluator.predicted[run_indices], len(evaluator.classes)) == 1
        for index, name in enumerate(names[run_index]):
            predicted[run_index, :, columns[name]] |= run_predicted[:, index]
            if index < evaluator.probabilities.shape[1]:
                probabilities[run_index, :, columns[name]] += evaluator.probabilities[run_indices, index]
    given = task.expand_targets(reference.stored.labels[indices], len(reference.classes))
    for index, name in enumerate(names[1]):
        targets[:, columns[name]] |= given[:, index]
    outputs = PairedOutputs(targets, predicted, probabilities, reference.stored.groups[indices])
    result, error_counts = compare_outputs(outputs, classes, task.score_name), outputs.count_errors()
    score_name = next(iter(result["scores"]))

    def format_labels(row: np.ndarray) -> str:
        return LABEL_SEPARATOR.join(compress(classes, row == 1))

    changed = [
        {
            "path": reference.stored.names[indices[row]],
            "label": format_labels(targets[row]),
            "first": format_labels(predicted[0, row]),
            "second": format_labels(predicted[1, row]),
            "outcome": ("worse", "neither", "better")[np.sign(error_counts[0, row] - error_counts[1, row]) + 1],
        }
        for row in np.flatnonzero((predicted[0] != predicted[1]).any(1))
    ]
    headline = {"task": task.name, "images": len(indices), "score": score_name, **result["scores"][score_name]}
    return headline | result | {"changed": changed}
