"""The task in which each image has exactly one class."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.data.samples import Sample
from tailwise.evaluation.calibration import (
    Calibration,
    compute_importance_weights,
    compute_log_frequencies,
    compute_log_prior,
    fit_calibration,
    fit_stacking_weights,
    log_softmax,
)
from tailwise.evaluation.decision_rule import DecisionRule
from tailwise.evaluation.outputs import CalibratedOutputs


class MulticlassTask:
    """Targets are int64 class indices, and the activation is a softmax. See `Task` for each method's contract.

    Metrics and rule fitting are imported on first use: they need SciPy, and `predict` does not.
    """

    name = "multiclass"
    loss_name = "cross_entropy"
    score_name = "balanced_accuracy"
    label_field = "label"
    default_goal = "balanced"
    min_validated_count = 1
    has_exclusive_classes = True

    def encode_targets(
        self, samples: Sequence[Sample], classes: Sequence[str], aliases: Mapping[str, str] | None = None
    ) -> np.ndarray:
        """Return each label's index in `classes`."""
        indices, aliases = {name: index for index, name in enumerate(classes)}, aliases or {}
        return np.array([indices[aliases.get(sample.label, sample.label)] for sample in samples], np.int64)

    def decode_labels(self, target: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
        """Return the one name."""
        return (classes[int(target)],)

    def format_labels(self, names: Sequence[str]) -> str:
        """Return the one name."""
        return names[0]

    def expand_targets(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return one-hot rows."""
        return (targets[:, None] == np.arange(class_count)).view(np.int8)

    def count_classes(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Count each class index."""
        return np.bincount(targets, minlength=class_count)[:class_count]

    def compute_frequencies(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return fractions that sum to 1."""
        counts = self.count_classes(targets, class_count)
        return counts / counts.sum()

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return the class indices."""
        return targets

    def compute_sampling_weights(self, targets: np.ndarray, class_count: int, power: float) -> np.ndarray:
        """Return the weight of each image's class."""
        counts = self.count_classes(targets, class_count)
        weights = np.maximum(counts, 1.0) ** (power - 1)
        return (weights * counts.sum() / (weights * counts).sum())[targets]

    def can_encode(self, sample: Sample, classes: Collection[str]) -> bool:
        """Require the sample's class."""
        return sample.label in classes

    def assign_labels(self, sample: Sample, labels: Sequence[str]) -> Sample:
        """Take the one label."""
        return sample._replace(label=labels[0], label_set=None)

    def select_known_images(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Compare each class index with `class_count`."""
        return targets < class_count

    def select_classes(self, targets: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keep the images of `classes`."""
        indices = np.flatnonzero(np.isin(targets, classes))
        return indices, classes.searchsorted(targets[indices])

    def compute_validation_score(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """Return the balanced accuracy of the largest logits."""
        from tailwise.evaluation.metrics import compute_balanced_accuracy

        return compute_balanced_accuracy(targets, logits.argmax(1))

    def compute_score_error(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """Return the binomial error of the mean recall."""
        from tailwise.evaluation.intervals import compute_mean_standard_error

        return compute_mean_standard_error(np.bincount(targets, targets == logits.argmax(1)), np.bincount(targets))

    def compute_log_losses(self, targets: np.ndarray, logits: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
        """Return the weighted cross-entropy."""
        class_mix = np.sqrt(class_counts)
        probabilities = self.compute_probabilities(logits, compute_log_frequencies(class_mix))
        losses = -np.log(np.maximum(probabilities[np.arange(len(targets)), targets], 1e-300))
        return losses * compute_importance_weights(targets, class_mix)

    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        class_counts: np.ndarray,
        expected_residual_prior: float,
        frequencies: np.ndarray | None = None,
    ) -> Calibration:
        """Fit a temperature and the residual prior. The frequencies follow from `class_counts`."""
        return fit_calibration(logits, targets, class_counts, expected_residual_prior)

    def fit_stacking_weights(
        self, member_logits: list[np.ndarray], targets: np.ndarray, class_counts: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Minimise the cross-entropy."""
        weights, _, loss = fit_stacking_weights(member_logits, targets, class_counts, 0)
        return weights, loss

    def compute_prior_logits(self, log_prior: np.ndarray) -> np.ndarray:
        """Return `log_prior` itself."""
        return log_prior

    def compute_log_prior(
        self, prior: str | Mapping[str, float], classes: Sequence[str], train_frequencies: np.ndarray
    ) -> np.ndarray:
        """Normalise the values, which may be shares or counts."""
        return compute_log_prior(prior, classes, train_frequencies)

    def compute_probabilities(self, logits: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """Return softmax(logits + log_prior)."""
        return np.exp(log_softmax(logits + log_prior))

    def compute_weights(self, outputs: CalibratedOutputs) -> np.ndarray:
        """Return one weight for each image."""
        return outputs.weights

    def check_decision_config(self, config: DecisionConfig, classes: Sequence[str]) -> None:
        """Accept every option."""
        config.check_values(classes)

    def fit_decision_rule(
        self, config: DecisionConfig, classes: Sequence[str], outputs: CalibratedOutputs
    ) -> DecisionRule:
        """Fit one offset for each class, and with `config.normal` a fault threshold."""
        from tailwise.evaluation.rule_fitting import fit_decision_rule

        return fit_decision_rule(config, classes, outputs)

    def predict_labels(
        self, rule: DecisionRule, logits: np.ndarray, log_prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return class indices."""
        return rule.predict_labels(logits, log_prior)

    def compute_confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the probability of the predicted class."""
        return probabilities[np.arange(len(predicted)), predicted]

    def compute_uncertainty(self, probabilities: np.ndarray) -> np.ndarray:
        """Compare the two most probable classes."""
        return 1 - np.diff(np.partition(probabilities, -2, axis=1)[:, -2:], axis=1)[:, 0]

    def center_logits(self, values: np.ndarray) -> np.ndarray:
        """Subtract the mean over the classes."""
        return values - values.mean(1, keepdims=True)

    def split_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return one problem."""
        return probabilities[..., None, :]

    def join_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the one problem."""
        return probabilities[..., 0, :]

    def split_problems(self, logits: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return one problem."""
        return [(logits, targets)]

    def compute_log_odds_errors(self, approximate: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """Return the error in the difference between the two largest logits."""
        return np.diff(np.take_along_axis(approximate - exact, exact.argsort(1)[:, -2:], 1))[:, 0]

    def compute_metrics(
        self,
        outputs: CalibratedOutputs,
        rule: DecisionRule,
        predicted: np.ndarray,
        classes: Sequence[str],
        weights: np.ndarray,
    ) -> dict[str, Any]:
        """Return balanced accuracy, macro F1, accuracy, calibration error, fault rates and the per-class metrics."""
        from tailwise.evaluation.metrics import compute_fault_rates, compute_metrics

        labels, groups, padding = outputs.labels, outputs.groups, (0, len(classes) - len(outputs.train_counts))
        probabilities = np.pad(self.compute_probabilities(outputs.logits, outputs.log_prior), ((0, 0), padding))
        train_counts = np.pad(outputs.train_counts, padding)
        return compute_metrics(labels, predicted, probabilities, classes, train_counts, weights, groups) | {
            "faults": compute_fault_rates(labels, predicted, rule.normal_index, weights, groups)
        }

    def summarize_limits(
        self,
        config: DecisionConfig,
        classes: Sequence[str],
        outputs: CalibratedOutputs,
        predicted: np.ndarray,
        cross_fitted: np.ndarray,
    ) -> list[dict[str, Any]]:
        """Summarise each limit on all held-out images."""
        from tailwise.evaluation.limits import list_error_limits

        limits = list_error_limits(config, classes)
        return [limit.summarize_support(outputs, predicted, cross_fitted) for limit in limits]
