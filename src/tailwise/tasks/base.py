"""The `Task` protocol."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tailwise.config.decision import DecisionConfig
from tailwise.data.samples import Sample
from tailwise.evaluation.calibration import Calibration
from tailwise.evaluation.decision_rule import DecisionRule
from tailwise.evaluation.outputs import CalibratedOutputs


class Task(Protocol):
    """Everything that depends on the kind of target.

    Logits and probabilities are (images, classes). Targets and predicted labels have one row for each image, in the
    task's own encoding. `log_prior` is the log of the fraction of images that have each class.
    """

    name: str
    """The task's key in the registry and in model.json."""
    loss_name: str
    """The family of losses that trainers use. A name, because tasks import no torch."""
    score_name: str
    """The key of the metrics that `compute_validation_score` estimates."""
    label_field: str
    """The name of the predicted label or labels, in tables and JSON."""
    default_goal: str
    min_validated_count: int
    """The number of held-out images below which a class is listed as not validated."""
    has_exclusive_classes: bool
    """Whether one label rules out the others, so that the label of `decide --unknown` replaces it."""

    def encode_targets(
        self, samples: Sequence[Sample], classes: Sequence[str], aliases: Mapping[str, str] | None = None
    ) -> np.ndarray:
        """Return the targets of `samples`. `aliases` maps a label to the class that it is another spelling of."""

    def decode_labels(self, target: np.ndarray, classes: Sequence[str]) -> tuple[str, ...]:
        """Return the class names of one row of targets or predicted labels."""

    def format_labels(self, names: Sequence[str]) -> Any:
        """Return one image's class names as `Classifier.predict` and JSON give them."""

    def expand_targets(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return int8 (images, class_count): 1 where an image has the class, 0 where not, and −1 if uncertain."""

    def count_classes(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return the number of images that have each class."""

    def compute_frequencies(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return the fraction of images that have each class."""

    def compute_strata(self, targets: np.ndarray) -> np.ndarray:
        """Return one index for each image, by which to sample images: that of its rarest class."""

    def compute_sampling_weights(self, targets: np.ndarray, class_count: int, power: float) -> np.ndarray:
        """Return how often each image is drawn, on average once, if a class is drawn as its size ** `power`."""

    def can_encode(self, sample: Sample, classes: Collection[str]) -> bool:
        """Return whether `sample` has a target over `classes`."""

    def assign_labels(self, sample: Sample, labels: Sequence[str]) -> Sample:
        """Return `sample` with these labels."""

    def select_known_images(self, targets: np.ndarray, class_count: int) -> np.ndarray:
        """Return the mask of the images that have no class past the first `class_count`."""

    def select_classes(self, targets: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the targets of the images of a smaller task, which has only the sorted `classes`."""

    def compute_validation_score(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """Return the score in [0, 1] by which trainers compare models, from logits with the prior removed."""

    def compute_score_error(self, targets: np.ndarray, logits: np.ndarray) -> float:
        """Return the standard error of `compute_validation_score`."""

    def compute_log_losses(self, targets: np.ndarray, logits: np.ndarray, class_counts: np.ndarray) -> np.ndarray:
        """Return each image's log loss for calibrated `logits`, with a class weighted by the root of its size."""

    def fit_calibration(
        self,
        logits: np.ndarray,
        targets: np.ndarray,
        class_counts: np.ndarray,
        expected_residual_prior: float,
        frequencies: np.ndarray | None = None,
    ) -> Calibration:
        """Fit the map from a model's held-out logits to calibrated ones.

        `class_counts` and `frequencies` are those of the training set. The frequencies matter only for a class with
        few held-out images, and default to an estimate.
        """

    def fit_stacking_weights(
        self, member_logits: list[np.ndarray], targets: np.ndarray, class_counts: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return positive weights for a sum of several models' held-out logits, and the log loss of that sum."""

    def compute_prior_logits(self, log_prior: np.ndarray) -> np.ndarray:
        """Return the term of the logits that the class mix `log_prior` accounts for."""

    def compute_log_prior(
        self, prior: str | Mapping[str, float], classes: Sequence[str], train_frequencies: np.ndarray
    ) -> np.ndarray:
        """Return the `log_prior` for the option `prior`: "train", "uniform", or a value for each class name."""

    def compute_probabilities(self, logits: np.ndarray, log_prior: np.ndarray) -> np.ndarray:
        """Return the probabilities of calibrated `logits`, under the class mix `log_prior`."""

    def compute_weights(self, outputs: CalibratedOutputs) -> np.ndarray:
        """Return importance weights, shaped as the targets, that give them the class mix of `outputs.log_prior`."""

    def check_decision_config(self, config: DecisionConfig, classes: Sequence[str]) -> None:
        """Raise `InputError` unless `config` is valid for this task and these classes."""

    def fit_decision_rule(
        self, config: DecisionConfig, classes: Sequence[str], outputs: CalibratedOutputs
    ) -> DecisionRule:
        """Fit the rule that turns calibrated logits into labels."""

    def predict_labels(
        self, rule: DecisionRule, logits: np.ndarray, log_prior: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of calibrated `logits`, and each image's distance to a decision boundary in log odds."""

    def compute_confidence(self, probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return for each image the probability that its least certain decision is right."""

    def compute_uncertainty(self, probabilities: np.ndarray) -> np.ndarray:
        """Return 1 minus the difference in probability between each image's two closest alternatives."""

    def center_logits(self, values: np.ndarray) -> np.ndarray:
        """Remove from terms of logits (images, classes, ...) any part that has no effect on the probabilities."""

    def split_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Map (..., classes) to (..., problems, outcomes), where the outcomes of a problem exclude each other."""

    def join_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the inverse of `split_probabilities`."""

    def split_problems(self, logits: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each problem's softmax logits (images, outcomes) and outcome indices, in which −1 is uncertain."""

    def compute_log_odds_errors(self, approximate: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """Return each image's error in the log odds of its leading class, between two sets of calibrated logits."""

    def compute_metrics(
        self,
        outputs: CalibratedOutputs,
        rule: DecisionRule,
        predicted: np.ndarray,
        classes: Sequence[str],
        weights: np.ndarray,
    ) -> dict[str, Any]:
        """Return the metrics of `evaluate --json`. `classes` ends with any that the model was not trained on."""

    def summarize_limits(
        self,
        config: DecisionConfig,
        classes: Sequence[str],
        outputs: CalibratedOutputs,
        predicted: np.ndarray,
        cross_fitted: np.ndarray,
    ) -> list[dict[str, Any]]:
        """Return `ErrorLimit.summarize_support` for each limit of `config`."""
