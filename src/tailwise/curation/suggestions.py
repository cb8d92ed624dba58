"""Choosing the unlabelled images whose labels would help most.

Images are chosen one at a time. An image's value is its probability of each class, weighted by how rare the class is
and by how few labels it has, counting those expected from the images chosen so far. The value falls with the model's
certainty and with the similarity to a chosen image. Fixed shares of the list go to close calls and to novel images.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailwise.evaluation.novelty import l2_normalize
from tailwise.tasks.base import Task

RARE_CLASS, REQUESTED_CLASS, UNFAMILIAR_IMAGE, CLOSE_CALL = (
    "rare class",
    "requested class",
    "unfamiliar image",
    "close call",
)
_PRIOR_EXPONENT = 0.75
"""Between the class mix (1), under which rare classes are seldom probable, and equal classes (0)."""
_RARITY_STEEPNESS = 3
_MIN_RARE_PROBABILITY = 0.05
_CLOSE_CALL_SHARE = 0.06
_ORDINARY_NOVEL_SHARE = 0.025
_NOVEL_SHARE_RANGE = (0.03, 0.3)
_MAX_GREEDY_COUNT = 1000
"""Later images keep the order of their values at that point, so that time stays linear in the number of images."""
_MAX_SHORTLIST_SIZE = 4000


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """A model's outputs for unlabelled images. The arrays have one row for each image."""

    logits: np.ndarray
    """Calibrated, with the prior removed."""
    embeddings: np.ndarray
    novelty: np.ndarray
    groups: np.ndarray
    """Equal for near-duplicates, of which one is chosen."""


@dataclass(frozen=True, kw_only=True)
class LabelledSet:
    """What the choice needs to know of the images that the model was trained on."""

    task: Task
    class_counts: np.ndarray
    frequencies: np.ndarray
    """Of the classes among the images that were not chosen by a model."""
    held_out_novelty: np.ndarray


class RankedImage(NamedTuple):
    """A candidate's index, the reason for its rank, and the class that the reason concerns, if any."""

    image_index: int
    reason: str
    class_index: int | None = None


def iter_ranked_images(
    candidates: Candidates, labelled: LabelledSet, requested_classes: Sequence[int] = ()
) -> Iterator[RankedImage]:
    """Yield one image of each group, the most useful first. With `requested_classes`, their likeliest members."""
    if not len(candidates.logits):
        return
    ranker, seen_groups = _Ranker(candidates, labelled, requested_classes), set()
    for image in ranker.iter_images():
        if (group := candidates.groups[image.image_index]) not in seen_groups:
            seen_groups.add(group)
            yield image


class _Ranker:
    def __init__(self, candidates: Candidates, labelled: LabelledSet, requested_classes: Sequence[int]) -> None:
        task, logits, self._candidates = labelled.task, candidates.logits, candidates
        # The unlabelled images usually outnumber the labelled ones, so they show better which classes are rare.
        expected_mix = task.compute_probabilities(logits, np.log(labelled.frequencies)).mean(0)
        pool_weight = min(2.0, len(logits) / labelled.class_counts.sum())
        frequencies = (labelled.frequencies + pool_weight * expected_mix) / (1 + pool_weight)
        self._probabilities = task.compute_probabilities(logits, _PRIOR_EXPONENT * np.log(frequencies)).astype("f")
        self._uncertainty = task.compute_uncertainty(task.compute_probabilities(logits, np.log(frequencies) / 2))
        self._expected_counts = labelled.class_counts + 1.0
        self._is_hunt = bool(len(requested_classes))
        if self._is_hunt:
            self._class_weights = np.isin(np.arange(len(frequencies)), requested_classes).astype(float)
            self._image_weights, self._shares = np.ones(len(logits), np.float32), {}
        else:
            rare_frequency = np.quantile(frequencies, 1 / 3)
            self._class_weights = 1 / (1 + (frequencies / rare_frequency) ** _RARITY_STEEPNESS)
            self._image_weights = np.sqrt(self._uncertainty + 0.02).astype(np.float32)
            self._shares = {CLOSE_CALL: _CLOSE_CALL_SHARE, UNFAMILIAR_IMAGE: 0.0}
        self._is_rare = frequencies < np.median(frequencies)
        self._novelty_excess = np.zeros(len(logits))
        if len(labelled.held_out_novelty) and not self._is_hunt:
            threshold = np.quantile(labelled.held_out_novelty, 1 - _ORDINARY_NOVEL_SHARE)
            self._novelty_excess = np.maximum(candidates.novelty - threshold, 0)
            surplus = (self._novelty_excess > 0).mean() - _ORDINARY_NOVEL_SHARE
            self._shares[UNFAMILIAR_IMAGE] = float(np.clip(surplus, *_NOVEL_SHARE_RANGE))

    def iter_images(self) -> Iterator[RankedImage]:
        """Yield every candidate: those of a shortlist by greedy choice, and then the rest by their value."""
        candidates, everything = self._candidates, slice(None)
        rankings = [self._compute_values(everything), self._uncertainty, self._novelty_excess]
        rows = np.unique([(-values).argsort(kind="stable")[:_MAX_SHORTLIST_SIZE] for values in rankings])
        directions = l2_normalize(candidates.embeddings[rows] - candidates.embeddings.mean(0, dtype=np.float32))
        diversity, is_available = np.ones(len(rows), np.float32), np.ones(len(rows), bool)
        credits, fixed_values = (
            dict.fromkeys(self._shares, 0.5),
            {CLOSE_CALL: rankings[1], UNFAMILIAR_IMAGE: rankings[2]},
        )
        for _ in range(_MAX_GREEDY_COUNT):
            if not is_available.any():
                break
            credits = {reason: credit + self._shares[reason] for reason, credit in credits.items()}
            due = (
                name for name, credit in credits.items() if credit >= 1 and fixed_values[name][rows[is_available]].any()
            )
            reason = next(due, None)
            values = fixed_values[reason][rows] if reason else self._compute_values(rows)
            position = np.where(is_available, values * diversity, -1).argmax()
            index = int(rows[position])
            yield RankedImage(index, reason) if reason else self._explain_value(index)
            if reason:
                credits[reason] -= 1
            is_available &= candidates.groups[rows] != candidates.groups[index]
            if not self._is_hunt:  # Members of one class resemble each other.
                diversity = np.minimum(diversity, 1.001 - (directions @ directions[position]).clip(0, 1) ** 2)
            self._expected_counts += self._probabilities[index]
        yield from map(self._explain_value, (-self._compute_values(everything)).argsort(kind="stable").tolist())

    def _compute_values(self, rows: np.ndarray | slice) -> np.ndarray:
        class_values = (self._class_weights / self._expected_counts).astype(np.float32)
        return self._probabilities[rows] @ class_values * self._image_weights[rows]

    def _explain_value(self, index: int) -> RankedImage:
        probabilities = self._probabilities[index]
        class_index = int((probabilities * self._class_weights / self._expected_counts).argmax())
        if self._is_hunt:
            return RankedImage(index, REQUESTED_CLASS, class_index)
        is_plausible = self._is_rare[class_index] and probabilities[class_index] >= _MIN_RARE_PROBABILITY
        if not is_plausible and self._novelty_excess[index] > 0:
            return RankedImage(index, UNFAMILIAR_IMAGE)
        if not is_plausible and self._uncertainty[index] > 0.5:
            return RankedImage(index, CLOSE_CALL)
        return RankedImage(index, RARE_CLASS, class_index)
