"""The frozen mode's head as a scikit-learn estimator, for any embeddings."""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from tailwise.config.decision import DecisionConfig
from tailwise.config.train import TrainConfig
from tailwise.evaluation.decision_rule import DecisionRule
from tailwise.evaluation.outputs import CalibratedOutputs
from tailwise.models.backbones.base import FeatureView
from tailwise.models.devices import DistributedContext
from tailwise.tasks.base import Task
from tailwise.tasks.registry import MULTICLASS, MULTILABEL, TASKS
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.linear_probe.head import fit_head
from tailwise.training.linear_probe.trainer import LinearProbeTrainer
from tailwise.training.linear_probe.transform import fit_feature_transform
from tailwise.utils.errors import InputError
from tailwise.utils.terminal import suppress_logging


class OLMClassifier(ClassifierMixin, BaseEstimator):
    """A calibrated linear OLM head, with α chosen by cross-validation. It runs on the CPU, in the calling process.

    `y` holds one class for each sample, or for several labels a matrix (samples, labels) of 1, 0 and −1 (uncertain).
    `prior` is the class mix that the probabilities assume. `predict` returns the most probable class, so "uniform"
    maximizes balanced accuracy and "train" accuracy. For a matrix it returns a matrix, from thresholds that maximize
    each label's F1. The prior "auto" is "uniform" for classes and "train" for a matrix. `method` is a key of `METHODS`.
    `fit` sets `alpha_`, `search_` (the scores at each α), `classes_`, `coef_` and `intercept_`.

    >>> X, y = [[0.0], [0.1], [0.2], [0.3], [2.0], [2.1]], ["ok"] * 4 + ["crack"] * 2
    >>> OLMClassifier().fit(X, y).predict([[1.9]]).tolist()
    ['crack']
    """

    def __init__(
        self, alpha: float | str = "auto", *, method: str | None = None, prior: str = "auto", random_state: Any = 0
    ) -> None:
        self.alpha, self.method, self.prior, self.random_state = alpha, method, prior, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> "OLMClassifier":
        """Fit to features `X` (samples, features) and labels `y`. Samples with equal `groups` stay in one fold."""
        X, y = validate_data(self, X, y, dtype=np.float32, order="C", multi_output=True)
        check_consistent_length(y, groups)
        task, self.classes_, labels = _encode_targets(y)
        classes, default_prior = self.classes_.tolist(), "uniform" if task.has_exclusive_classes else "train"
        goal = "accuracy" if task.has_exclusive_classes else task.default_goal
        decision = DecisionConfig(goal=goal, prior=default_prior if self.prior == "auto" else self.prior)
        task.check_decision_config(decision, classes)
        rows, seed = np.arange(len(X)), int(check_random_state(self.random_state).randint(2**31))
        group_indices = rows if groups is None else np.unique(groups, return_inverse=True)[1]
        examples = Examples(X, rows, labels, group_indices, len(classes), task)
        runtime = RuntimeOptions(context=DistributedContext("cpu", join_job=False))
        with suppress_logging():
            views = {"all": FeatureView(slice(0, X.shape[1]))}
            transform, projected = fit_feature_transform(examples, views, seed, runtime.context.device)
            data = TrainingData(train=projected, task=task, seed=seed)
            plan = LinearProbeTrainer.create_plan(TrainConfig(alpha=self.alpha, method=self.method, seed=seed), data)
            fitted = fit_head(data, transform, plan, runtime)
        counts, head = examples.class_counts, fitted.head.compose_with(transform)
        held_out, frequencies = examples[transform.folds.validated_indices], examples.frequencies
        logits, log_prior = fitted.out_of_fold_logits, task.compute_log_prior(decision.prior, classes, frequencies)
        calibration = task.fit_calibration(logits, held_out.labels, counts, plan.method.residual_prior, frequencies)
        self._task_name, self._mean, self._projection = task.name, head.centre, head.projection
        weight = head.weight if head.projection is None else head.projection @ head.weight
        self.coef_ = (weight.astype(float) * (calibration.scales or 1)).T / calibration.temperature
        self.intercept_ = calibration.compute_calibrated_logits(head.bias.astype(float), counts)
        self.intercept_ += task.compute_prior_logits(log_prior)
        if head.projection is None:
            self.intercept_ -= self.coef_ @ self._mean
        self._rule, self._log_prior = DecisionRule(offsets=log_prior.tolist()), log_prior
        if not task.has_exclusive_classes:
            outputs = CalibratedOutputs(
                logits=calibration.compute_calibrated_logits(logits.astype(float), counts),
                labels=held_out.labels,
                groups=held_out.groups,
                novelty=np.zeros(len(held_out)),
                train_counts=counts,
                log_prior=log_prior,
            )
            self._rule = task.fit_decision_rule(decision, classes, outputs)
        self.alpha_, self.search_ = fitted.alpha, [trial.summary for trial in fitted.trials]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities (samples, classes)."""
        logits = self._compute_calibrated_logits(X)
        return TASKS[self._task_name].compute_probabilities(logits, self._log_prior)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the log probabilities (samples, classes)."""
        return np.log(np.maximum(self.predict_proba(X), np.finfo(float).tiny))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each sample, or a matrix (samples, labels) of 0 and 1."""
        logits, task = self._compute_calibrated_logits(X), TASKS[self._task_name]
        predicted = task.predict_labels(self._rule, logits, self._log_prior)[0]
        return self.classes_[predicted] if task.has_exclusive_classes else predicted.astype(np.int64)

    def _compute_calibrated_logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=float)
        if self._projection is not None:
            X = X - self._mean
            X /= np.maximum(np.linalg.norm(X @ self._projection, axis=1, keepdims=True), 1e-12)
        return X @ self.coef_.T + self.intercept_ - TASKS[self._task_name].compute_prior_logits(self._log_prior)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _encode_targets(y: Any) -> tuple[Task, np.ndarray, np.ndarray]:
    """Return the task that the shape of `y` implies, the classes, and the task's targets."""
    y = y.toarray() if issparse(y) else y
    if y.ndim == 2 and y.shape[1] > 1:
        if not np.isin(y, (-1, 0, 1)).all():
            raise InputError("A matrix y must hold 1, 0, or -1 for an uncertain entry, in one column for each label.")
        return MULTILABEL, np.arange(y.shape[1]), y.astype(np.int8)
    check_classification_targets(y := column_or_1d(y, warn=True))
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise InputError(f"y has only one class, {classes.tolist()[0]!r}, and a classifier needs at least two.")
    return MULTICLASS, classes, labels
