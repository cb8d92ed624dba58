"""Scores of stored outputs under a manifest's probabilities and decision rule."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.outputs import StoredOutputs
from tailwise.config.decision import DecisionConfig
from tailwise.evaluation.intervals import estimate_proportions
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.evaluation.review import fit_review_rule
from tailwise.tasks.base import Task
from tailwise.utils.errors import InputError

_CROSS_FITTING_FOLD_COUNT = 5


@dataclass
class Evaluator:
    """Scores images that steered no choice, such as a test split."""

    manifest: Manifest
    stored: StoredOutputs

    @cached_property
    def outputs(self) -> CalibratedOutputs:
        """The stored outputs after calibration."""
        return CalibratedOutputs(
            logits=self.manifest.compute_calibrated_logits(self.stored.logits),
            labels=self.stored.labels,
            groups=self.stored.groups,
            novelty=self.stored.novelty,
            train_counts=np.array(self.manifest.counts),
            log_prior=np.array(self.manifest.log_prior),
            logit_error=self.manifest.validation_logit_error,
        )

    @cached_property
    def classes(self) -> list[str]:
        """The model's classes, followed by those that only these images have, and a label for unknown images."""
        classes, unknown = self.manifest.classes + self.stored.unknown_classes, self.manifest.decision.unknown
        return (
            [*classes, unknown] if unknown and unknown not in classes and self.task.has_exclusive_classes else classes
        )

    @cached_property
    def task(self) -> Task:
        """The manifest's task."""
        return self.manifest.get_task()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """(images, classes), for the manifest's class mix."""
        return self.task.compute_probabilities(self.outputs.logits, self.outputs.log_prior)

    @cached_property
    def decisions(self) -> tuple[np.ndarray, np.ndarray]:
        """The labels and margins under the manifest's rule."""
        return self.task.predict_labels(self.manifest.rule, self.outputs.logits, self.outputs.log_prior)

    @cached_property
    def predicted(self) -> np.ndarray:
        """The labels that are scored."""
        predicted, unknown = self._predict_known_classes(), self.manifest.decision.unknown
        if not (unknown and self.task.has_exclusive_classes):
            return predicted
        is_unknown = self.manifest.find_unknown_images(self.outputs.novelty, predicted)
        return np.where(is_unknown, self.classes.index(unknown), predicted)

    def _predict_known_classes(self) -> np.ndarray:
        return self.decisions[0]

    @cached_property
    def weights(self) -> np.ndarray:
        """Each target's weight in the scores."""
        return np.ones(self.stored.labels.shape)

    @cached_property
    def image_weights(self) -> np.ndarray:
        """The mean of each image's `weights`."""
        return self.weights.mean(tuple(range(1, self.weights.ndim)))

    def get_confidence(self, labels: np.ndarray) -> np.ndarray:
        """Return each image's confidence in its row of `labels`. A class that the model lacks has the probability 0."""
        extra_count = (len(self.classes) - len(self.manifest.classes)) * self.task.has_exclusive_classes
        return self.task.compute_confidence(np.pad(self.probabilities, ((0, 0), (0, extra_count))), labels)

    def compute_scores(self) -> dict[str, Any] | None:
        """Return the scores in the form of `evaluate --json`, or None if there are no images."""
        outputs, manifest, (labels, margins) = self.outputs, self.manifest, self.decisions
        if not len(labels):
            return None
        is_marked = manifest.review.find_reasons(outputs.novelty, self.get_confidence(labels), margins) != ""
        keys = np.zeros(len(labels), np.int64)
        shares, intervals = estimate_proportions(keys, is_marked, self.image_weights, outputs.groups, 1)
        return {
            "task": self.task.name,
            **self.task.compute_metrics(outputs, manifest.rule, self.predicted, self.classes, self.weights),
            "review_share": float(shares[0]),
            "review_share_interval": intervals[0].tolist(),
            "unknown_classes": self.stored.unknown_classes,
            "leaked_images": self.stored.leaked_count,
        }


class ValidationEvaluator(Evaluator):
    """Scores the held-out images that the rule was fitted on, weighted to the expected class mix."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Importance weights for the manifest's class mix."""
        return self.task.compute_weights(self.outputs)

    def _predict_known_classes(self) -> np.ndarray:
        """Return each image's label under a rule fitted without it: a threshold overrates the images that set it."""
        predicted, outputs, config = self.decisions[0].copy(), self.outputs, self.manifest.decision
        folds = np.unique(outputs.groups, return_inverse=True)[1] % _CROSS_FITTING_FOLD_COUNT
        for fold in np.unique(folds) if config.has_limits or config.goal == "f1" else ():
            mask = folds == fold
            # The fit fails where the fold holds all of a class. Then the limit is reported as unsupported.
            with suppress(InputError):
                rule = self.task.fit_decision_rule(config, self.manifest.classes, outputs.select_images(~mask))
                predicted[mask] = self.task.predict_labels(rule, outputs.logits[mask], outputs.log_prior)[0]
        return predicted

    def summarize_limits(self) -> list[dict[str, Any]]:
        """Return what the held-out images support for each requested limit."""
        config, classes = self.manifest.decision, self.manifest.classes
        return self.task.summarize_limits(config, classes, self.outputs, self.decisions[0], self.predicted)


def apply_decision_config(manifest: Manifest, config: DecisionConfig, validation: StoredOutputs) -> Manifest:
    """Return `manifest` with the class prior, decision rule and review rule that `config` asks for."""
    task = manifest.get_task()
    log_prior = task.compute_log_prior(config.prior, manifest.classes, np.array(manifest.frequencies))
    manifest = replace(manifest, decision=config, log_prior=log_prior.tolist())
    rule = task.fit_decision_rule(config, manifest.classes, Evaluator(manifest, validation).outputs)
    evaluator = ValidationEvaluator(replace(manifest, rule=rule), validation)
    labels, margins = evaluator.decisions
    # Images of unknown classes are what the mark is for, so they do not count as ordinary ones.
    is_ordinary = task.select_known_images(validation.labels, len(manifest.classes))
    values = (validation.novelty, evaluator.get_confidence(labels), margins, evaluator.image_weights)
    review = fit_review_rule(config.review_share, *(array[is_ordinary] for array in values))
    return replace(evaluator.manifest, review=review)
