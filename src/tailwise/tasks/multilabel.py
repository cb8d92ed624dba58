"""The task in which an image has any number of labels."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.data.samples import Sample
from tailwise.evaluation.calibration import Calibration
from tailwise.evaluation.decision_rule import DecisionRule
from tailwise.evaluation.multilabel.calibration import (
    compute_log_odds,
    compute_sigmoid,
    estimate_frequencies,
    fit_label_calibration,
    fit_label_stacking_weights,
)
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.utils.errors import InputError, format_truncated_list


class MultilabelTask:
    """Each label is a binary problem under a sigmoid. See `Task` for each method's contract.

    Targets are int8 (images, classes): 1, 0, or −1 for an uncertain entry, which counts in no loss and no score.
    A calibrated logit is the log likelihood ratio of its label.
    """

    name = "multilabel"
    loss_name = "binary_cross_entropy"
    score_name = "mean_average_precision"
    label_field = "labels"
    default_goal = "f1"
    min_validated_count = 3
    has_exclusive_classes = False

    def encode_targets(
        self, samples: Sequence[Sample], classes: Sequence[str], aliases: Mapping[str, str] | None = None
    ) -> np.ndarray:
        """Return the matrix of targets. A label that is not among `classes` is dropped."""
        indices, aliases = {name: index for index, name in enumerate(classes)}, aliases or {}
        targets = np.zeros((len(samples), len(classes)), np.int8)
        for row, sample in zip(targets, samples, strict=True):
            for value, labels in ((-1, sample.uncertain_labels), (1, sample.labels)):
                row[[indices[name] for label in labels if (name := aliases.get(label, label)) in indices]] = value
        return targets

    def decode_labels(self, target: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
        """Return the names of the positive entries."""
        return tuple(classes[index] for index in np.flatnonzero(target == 1).tolist())

    def format_labels(self, names: Sequence[str]) -> list[str]:
        """Return a list, which may be empty."""
        return list(names)

    def expand_targets(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return the targets, cut or padded with negatives to `class_count` columns."""
        return np.pad(targets[:, :class_count], ((0, 0), (0, max(0, class_count - targets.shape[1]))))

    def count_classes(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Count the positive entries."""
        return (targets[:, :class_count] == 1).sum(0)

    def compute_frequencies(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return each label's fraction of positives among its certain entries, strictly between 0 and 1."""
        return estimate_frequencies(targets[:, :class_count])

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return each image's rarest label, or the number of labels for an image with none."""
        order = self.count_classes(targets, targets.shape[1]).argsort(kind="stable")
        is_positive = (targets == 1)[:, order]
        return np.where(is_positive.any(1), order[is_positive.argmax(1)], targets.shape[1])

    def compute_sampling_weights(self, targets: np.ndarray, class_count: int, power: float) -> np.ndarray:
        """Return ones: drawing an image raises all of its labels, so the loss weights the positives instead."""
        return np.ones(len(targets))

    def can_encode(self, sample: Sample, classes: Collection[str]) -> bool:
        """Return True: other labels are dropped."""
        return True

    def assign_labels(self, sample: Sample, labels: Sequence[str]) -> Sample:
        """Keep the uncertain labels that `labels` does not name."""
        return sample.replace_labels(labels, sample.uncertain_labels)

    def select_known_images(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Check the columns past `class_count`."""
        return (targets[:, class_count:] != 1).all(1)

    def select_classes(self, targets: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keep every image."""
        return np.arange(len(targets)), targets[:, classes]

    def compute_validation_score(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """Return the mean average precision over the labels that have a positive."""
        from tailwise.evaluation.multilabel.metrics import compute_average_precisions

        values = compute_average_precisions(targets, logits)
        return 0.0 if np.isnan(values).all() else float(np.nanmean(values))

    def compute_score_error(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """Treat each average precision as a proportion of the label's positives."""
        from tailwise.evaluation.intervals import compute_mean_standard_error
        from tailwise.evaluation.multilabel.metrics import compute_average_precisions

        counts = self.count_classes(targets, logits.shape[1])
        return compute_mean_standard_error(compute_average_precisions(targets, logits) * counts, counts)

    def compute_log_losses(self, targets: np.ndarray, logits: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
        """Return the binary cross-entropy, as a weighted mean over the labels."""
        log_odds = logits + compute_log_odds(np.log(estimate_frequencies(targets)))
        losses = np.logaddexp(0, np.where(targets == 1, -log_odds, log_odds)) * (targets >= 0)
        # A label's summed loss grows about as its size does.
        weights = np.maximum(class_counts, 1) ** -0.5
        return losses @ (weights / weights.sum())

    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        class_counts: np.ndarray,
        expected_residual_prior: float,
        frequencies: np.ndarray | None = None,
    ) -> Calibration:
        """Fit a scale and a bias for each label."""
        frequencies = estimate_frequencies(targets) if frequencies is None else frequencies
        return fit_label_calibration(logits, targets, frequencies, expected_residual_prior)

    def fit_stacking_weights(
        self, member_logits: list[np.ndarray], targets: np.ndarray, class_counts: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Minimise the binary cross-entropy, with weights that all labels share."""
        return fit_label_stacking_weights(member_logits, targets)

    def compute_prior_logits(self, log_prior: np.ndarray) -> np.ndarray:
        """Return each label's prior log odds."""
        return compute_log_odds(log_prior)

    def compute_log_prior(
        self, prior: str | Mapping[str, float], classes: Sequence[str], train_frequencies: np.ndarray
    ) -> np.ndarray:
        """Take each value as the fraction of images with that label. "uniform" is one half for every label."""
        if isinstance(prior, str):
            return np.log(train_frequencies if prior == "train" else np.full(len(classes), 0.5))
        return np.log([prior[name] for name in classes])

    def compute_probabilities(self, logits: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """Return sigmoid(logits + prior log odds)."""
        return compute_sigmoid(logits + compute_log_odds(log_prior))

    def compute_weights(self, outputs: CalibratedOutputs) -> np.ndarray:
        """Return one weight for each image and label. Uncertain entries and unknown labels keep the weight 1."""
        weights = np.ones(outputs.labels.shape)
        for index in range(len(outputs.log_prior)):
            weights[outputs.labels[:, index] >= 0, index] = outputs.select_label(index).weights
        return weights

    def check_decision_config(self, config: DecisionConfig, classes: Sequence[str]) -> None:
        """Refuse a normal class, and a prior that is no fraction."""
        if config.normal or config.max_missed is not None or config.max_false_alarms is not None:
            raise InputError(
                "--normal, --max-missed and --max-false-alarms need one class for each image, and this run is "
                "multi-label. Use --min-recall LABEL=0.95 for each label that must not be missed."
            )
        config.check_values(classes)
        shares = {} if isinstance(config.prior, str) else config.prior
        if invalid := [f"{name}={share:g}" for name, share in shares.items() if not 0 < share < 1]:
            raise InputError(
                "A multi-label prior gives the fraction of images with each label, in (0, 1), got "
                f"{format_truncated_list(invalid)}."
            )

    def fit_decision_rule(
        self, config: DecisionConfig, classes: Sequence[str], outputs: CalibratedOutputs
    ) -> DecisionRule:
        """Fit one threshold for each label. Its negation is the label's offset."""
        from tailwise.evaluation.multilabel.thresholds import fit_thresholds

        return DecisionRule(offsets=(-fit_thresholds(config, classes, outputs)).tolist())

    def predict_labels(
        self, rule: DecisionRule, logits: np.ndarray, log_prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return 1 where logit + offset is positive, and the smallest absolute value of that sum."""
        excess = logits + np.array(rule.offsets)
        return (excess > 0).view(np.int8), np.abs(excess).min(1)

    def compute_confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the minimum of p over the predicted labels and of 1 − p over the others."""
        return np.where(predicted == 1, probabilities, 1 - probabilities).min(1)

    def compute_uncertainty(self, probabilities: np.ndarray) -> np.ndarray:
        """Compare presence with absence, for the label whose probability is nearest to one half."""
        return 1 - np.abs(2 * probabilities - 1).min(1)

    def center_logits(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, since every term has an effect."""
        return values

    def split_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the outcomes absent and present for each label."""
        return np.stack([1 - probabilities, probabilities], -1)

    def join_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the outcome present."""
        return probabilities[..., 1]

    def split_problems(self, logits: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return one binary problem for each label."""
        return [(np.outer(values, [0, 1]), targets[:, index].astype(int)) for index, values in enumerate(logits.T)]

    def compute_log_odds_errors(self, approximate: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """Return the error in the largest logit."""
        return np.take_along_axis(approximate - exact, exact.argmax(1)[:, None], 1)[:, 0]

    def compute_metrics(
        self,
        outputs: CalibratedOutputs,
        rule: DecisionRule,
        predicted: np.ndarray,
        classes: Sequence[str],
        weights: np.ndarray,
    ) -> dict[str, Any]:
        """Return mean average precision, macro and micro F1, calibration error and the per-label metrics."""
        from tailwise.evaluation.multilabel.metrics import compute_multilabel_metrics

        predicted = self.expand_targets(predicted, len(classes))
        return compute_multilabel_metrics(outputs, -np.array(rule.offsets), predicted, classes, weights)

    def summarize_limits(
        self,
        config: DecisionConfig,
        classes: Sequence[str],
        outputs: CalibratedOutputs,
        predicted: np.ndarray,
        cross_fitted: np.ndarray,
    ) -> list[dict[str, Any]]:
        """Summarise each minimum recall on its label's binary problem."""
        from tailwise.evaluation.limits import list_error_limits

        summaries = []
        for limit in list_error_limits(config, classes):
            entries = outputs.labels[:, limit.class_index] >= 0, limit.class_index
            binary_outputs, binary_limit = outputs.select_label(limit.class_index), replace(limit, class_index=1)
            summaries.append(binary_limit.summarize_support(binary_outputs, predicted[entries], cross_fitted[entries]))
        return summaries
