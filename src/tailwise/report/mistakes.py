"""Misclassified images, the likeliest label error first: mistakes.csv, and the report's section on them."""

from typing import Any

import numpy as np

from tailwise.artifacts.evaluator import Evaluator
from tailwise.curation.label_errors import rank_label_errors
from tailwise.data.samples import Box
from tailwise.report.gallery import SHOWN_MISTAKE_COUNT, describe_image

_MAX_LABEL_TEXT_LENGTH = 160


def list_mistake_rows(labelled: Evaluator) -> list[tuple[Any, ...]]:
    """Return the header and rows of mistakes.csv."""
    stored, confidence = labelled.stored, labelled.get_confidence(labelled.predicted)
    return [("path", "label", "predicted", "confidence", *Box._fields * bool(len(stored.boxes)))] + [
        (
            stored.names[index],
            *(_join_labels(labelled, labels[index], ";") for labels in (stored.labels, labelled.predicted)),
            round(float(confidence[index]), 4),
            *(f"{value:.10g}" for value in stored.get_box(index) or ()),
        )
        for index in rank_label_errors(labelled)[0]
    ]


def list_label_error_records(labelled: Evaluator) -> list[dict[str, Any]]:
    """Return the likeliest label errors, for the page's script."""
    indices, probabilities = (values[:SHOWN_MISTAKE_COUNT] for values in rank_label_errors(labelled))
    return [
        {
            **describe_image(labelled.stored, index),
            "given": _join_labels(labelled, labelled.stored.labels[index], ", ")[:_MAX_LABEL_TEXT_LENGTH],
            "predicted": _join_labels(labelled, labelled.predicted[index], ", ")[:_MAX_LABEL_TEXT_LENGTH],
            "probability": round(float(probability), 3),
        }
        for index, probability in zip(indices, probabilities, strict=True)
    ]


def _join_labels(evaluator: Evaluator, target: np.ndarray, separator: str) -> str:
    return separator.join(evaluator.task.decode_labels(target, evaluator.classes))
