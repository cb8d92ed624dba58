"""Fitting the OLM head on transformed features, with α and τ chosen on held-out examples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import nn

from tailwise.config.methods import Method
from tailwise.evaluation.novelty import l2_normalize
from tailwise.losses.stages import CosineHead, tau_normalize
from tailwise.models.devices import fork_random_state
from tailwise.models.network import Network, create_head
from tailwise.models.probe import ProbeHead
from tailwise.training.examples import Examples
from tailwise.training.inputs import Criterion, RuntimeOptions, TrainingData, TrainingPlan
from tailwise.training.linear_probe.folds import (
    FOLD_COUNT,
    MAX_SEARCH_CLASS_COUNT,
    compute_sampling_weights,
    select_search_sample,
)
from tailwise.training.linear_probe.solver import DEFAULT_ITERATION_COUNT, LinearHeadSolver
from tailwise.training.linear_probe.transform import FeatureTransform
from tailwise.training.loop import DivergenceError, train_network
from tailwise.training.result import History
from tailwise.training.search import Trial, evaluate_trial, select_nested_logits
from tailwise.training.tau_norm import list_tau_candidates
from tailwise.utils.terminal import suppress_logging, track_progress

_FINAL_ITERATION_COUNT = 20
_COLD_START_ITERATION_COUNT = 30


@dataclass(frozen=True)
class LinearHead:
    """logits = (inputs · gains) @ weight + bias, α included. A cosine head normalizes inputs · gains to unit length."""

    weight: np.ndarray
    bias: np.ndarray
    gains: np.ndarray
    is_cosine: bool = False

    def compute_logits(self, inputs: np.ndarray) -> np.ndarray:
        """Return the logits (N, classes) of transformed features (N, width)."""
        inputs = inputs * self.gains
        return (l2_normalize(inputs) if self.is_cosine else inputs) @ self.weight + self.bias

    def compose_with(self, transform: FeatureTransform) -> ProbeHead:
        """Return the equivalent head on the backbone's features."""
        if not self.is_cosine:
            return ProbeHead(*transform.compose_weight(self.gains[:, None] * self.weight), self.bias)
        is_used = self.gains > 0  # The other inputs belong to the folds' heads.
        mean, projection = transform.compose_weight(np.diag(self.gains)[:, is_used])
        return ProbeHead(mean, self.weight[is_used], self.bias, projection)


@dataclass(frozen=True)
class HeadResult:
    """The final head, and the search that chose its hyperparameters."""

    head: LinearHead
    alpha: float
    tau_norm: float | None
    trials: list[Trial]
    out_of_fold_logits: np.ndarray
    """For `Folds.validated_indices`. Empty if no cross-validation ran."""
    training_logits: np.ndarray
    """Out-of-fold logits for every training example, but for one that is the only source of its class."""
    history: History


def fit_head(
    data: TrainingData, transform: FeatureTransform, plan: TrainingPlan, runtime: RuntimeOptions
) -> HeadResult:
    """Fit a head to `data`, whose inputs are transformed. A study's run with a given α needs no folds."""
    runtime = replace(runtime, checkpoint_directory=None)
    search, search_folds, _ = select_search_sample(data.train, transform.folds)
    if search is not data.train and len(plan.alphas) > 1 and plan.loss_factory is None:
        search = search.replace_inputs(search.gather_inputs(slice(None)))
        search_data = replace(data, train=search, validation=None)
        searched = fit_head(search_data, replace(transform, folds=search_folds), plan, runtime)
        fitted = fit_head(data, transform, replace(plan, alphas=(searched.alpha,)), runtime)
        return replace(fitted, trials=searched.trials)
    fitter = _HeadFitter(data, transform, plan, runtime)
    folds, taus = transform.folds, list_tau_candidates(plan.method)
    alpha, tau = plan.alphas[len(plan.alphas) // 3], taus[0]
    trials: list[Trial] = []
    logits = np.empty((0, data.train.class_count), np.float32)
    if folds.is_validated.any() and (not data.validation or len(plan.alphas) > 1 or not runtime.epoch_callback):
        trials, trial_taus = fitter.search_alpha()
        assignments = folds.assignments[folds.is_validated]
        index, logits = select_nested_logits(trials, assignments, lambda trial, mask: trial.losses[mask].sum())
        alpha, tau = trials[index].alpha, trial_taus[index]
    heads, history = fitter.fit_final_heads(alpha)
    if (validation := data.validation) and len(taus) > 1:
        scores = [
            data.task.compute_validation_score(validation.labels, head.compute_logits(validation.inputs))
            for head in heads
        ]
        tau = taus[int(np.argmax(scores))]
    head = heads[taus.index(tau)]
    training_logits = fitter.complete_logits(logits, head, alpha)
    return HeadResult(head, alpha, tau if plan.method.tau_norm else None, trials, logits, training_logits, history)


class _HeadFitter:
    """Fits heads with the solver or with the training loop. Lists of heads or logits have one entry per candidate τ."""

    def __init__(
        self, data: TrainingData, transform: FeatureTransform, plan: TrainingPlan, runtime: RuntimeOptions
    ) -> None:
        self.data, self.train, self.plan, self.runtime = data, data.train, plan, runtime
        self.folds, self.gains = transform.folds, transform.gains
        self.uses_solver = plan.recipe.optimizer == "lbfgs"
        power, has_many_classes = plan.method.sampling_power, self.train.class_count > MAX_SEARCH_CLASS_COUNT
        adjusts_for_prior = plan.method == Method(sampling_power=power, tau=power)
        self._is_approximate = data.task.has_exclusive_classes and has_many_classes and adjusts_for_prior
        self.taus = list_tau_candidates(plan.method)
        self.offset = -plan.method.tau_after * self.train.prior_logits
        self.sampling_weights = compute_sampling_weights(plan.method, self.train)
        self._fold_heads: dict[float, list[LinearHead]] = {}
        """By α."""

    def search_alpha(self) -> tuple[list[Trial], list[float]]:
        """Return a trial and its τ for each α, until two in a row are worse than their predecessor."""
        trials: list[Trial] = []
        taus = []
        with track_progress("Choosing alpha", len(self.plan.alphas)) as advance:
            for alpha in self.plan.alphas:
                try:
                    trial, tau = self._cross_validate(alpha)
                except DivergenceError:
                    if not trials:
                        raise
                    break  # The candidates increase, so the rest would diverge too.
                trials.append(trial)
                taus.append(tau)
                advance(1)
                if len(trials) > 2 and min(trial.loss for trial in trials[-2:]) > trials[-3].loss:
                    break
        return trials, taus

    def fit_final_heads(self, alpha: float) -> tuple[list[LinearHead], History]:
        """Fit on all training examples."""
        train, gains = self.train, self.gains[:, -1]
        if not self.uses_solver:
            return self._train_heads(self.data, gains, alpha)
        device = self.runtime.context.device
        solver = LinearHeadSolver(
            train.inputs, train.labels, train.class_count, self.sampling_weights, gains[:, None], device
        )
        for stage_alpha in sorted({alpha if self._is_approximate else min(alpha, 2.0), alpha}):
            solution = alpha * self._solve(solver, stage_alpha, _FINAL_ITERATION_COUNT)[:, 0]
        return [LinearHead(solution[:-1], solution[-1] + self.offset, np.sign(gains))], []

    def complete_logits(self, out_of_fold_logits: np.ndarray, head: LinearHead, alpha: float) -> np.ndarray:
        """Return logits for all training examples. One outside the folds' sample gets its group's fold's head."""
        logits = np.empty((len(self.train), self.train.class_count), np.float32)
        is_missing = np.ones(len(self.train), bool)
        if len(out_of_fold_logits):
            logits[self.folds.validated_indices], is_missing[self.folds.validated_indices] = out_of_fold_logits, False
        heads = dict(enumerate(self._fold_heads.get(alpha, ())))
        for fold in np.unique(self._all_assignments[is_missing]):
            mask = is_missing & (self._all_assignments == fold)
            logits[mask] = heads.get(fold, head).compute_logits(self.train.inputs[mask])
        return logits

    @cached_property
    def _all_assignments(self) -> np.ndarray:
        return self.folds.extend_assignments(self.train.groups)

    def _create_criterion(self, alpha: float) -> Criterion:
        return self.plan.create_criterion(self.train.class_counts, alpha, self.train.frequencies)

    def _solve(self, solver: LinearHeadSolver, alpha: float, iteration_count: int) -> np.ndarray:
        criterion = self._create_criterion(alpha)
        if self._is_approximate:
            return solver.approximate_heads(criterion)
        return solver.solve_heads(criterion, iteration_count)

    def _cross_validate(self, alpha: float) -> tuple[Trial, float]:
        task, labels = self.data.task, self.train.labels[self.folds.validated_indices]
        counts, residual_prior = self.train.class_counts, self.plan.method.residual_prior
        tau_logits = [self._solve_folds(alpha)] if self.uses_solver else self._train_folds(alpha)
        trials = [evaluate_trial(task, alpha, logits, labels, counts, residual_prior) for logits in tau_logits]
        if len(trials) == 1:
            return trials[0], self.taus[0]
        # τ is compared on uncalibrated logits, since removing the prior is its purpose.
        index, logits = select_nested_logits(
            trials,
            self.folds.assignments[self.folds.is_validated],
            lambda trial, mask: -task.compute_validation_score(labels[mask], trial.logits[mask]),
        )
        return evaluate_trial(task, alpha, logits, labels, counts, residual_prior), self.taus[index]

    def _solve_folds(self, alpha: float) -> np.ndarray:
        iteration_count = DEFAULT_ITERATION_COUNT if len(self.plan.alphas) > 1 else _COLD_START_ITERATION_COUNT
        heads = self._solve(self._fold_solver, alpha, iteration_count)
        self._fold_heads[alpha] = [
            LinearHead(alpha * head[:-1], alpha * head[-1] + self.offset, np.ones(1, np.float32))
            for head in heads.swapaxes(0, 1)
        ]
        return alpha * self.folds.compute_out_of_fold_outputs(self._fold_inputs, heads) + self.offset

    @cached_property
    def _fold_inputs(self) -> np.ndarray:
        return self.train.inputs[self.folds.indices]

    @cached_property
    def _fold_solver(self) -> LinearHeadSolver:
        indices, device = self.folds.indices, self.runtime.context.device
        weights = self.folds.sample_weights * self.sampling_weights[indices]
        labels, gains = self.train.labels[indices], self.gains[:, :FOLD_COUNT]
        return LinearHeadSolver(self._fold_inputs, labels, self.train.class_count, weights, gains, device)

    def _train_folds(self, alpha: float) -> list[np.ndarray]:
        train, folds = self.train, self.folds
        logits = np.zeros((len(self.taus), len(train), train.class_count), np.float32)
        self._fold_heads[alpha] = []
        for fold in range(folds.assignments.max() + 1):
            in_fold = self._all_assignments == fold
            with suppress_logging():
                fold_data = replace(self.data, train=train[~in_fold], validation=None)
                heads = self._train_heads(fold_data, self.gains[:, fold], alpha)[0]
            logits[:, in_fold] = [head.compute_logits(train.inputs[in_fold]) for head in heads]
            self._fold_heads[alpha].append(heads[0])
        return list(logits[:, folds.validated_indices])

    def _train_heads(self, data: TrainingData, gains: np.ndarray, alpha: float) -> tuple[list[LinearHead], History]:
        # Inputs without a gain are left out: their weights would count towards the norms that some methods divide by.
        used = np.flatnonzero(gains)

        def apply_gains(examples: Examples) -> Examples:
            return replace(examples, inputs=examples.inputs.take(used, axis=1) * gains[used])

        validation = apply_gains(data.validation) if data.validation else None
        data = replace(data, train=apply_gains(data.train), validation=validation)
        with fork_random_state(self.plan.seed):
            layer = create_head(self.plan.recipe.head, len(used), data.train.class_count)
        network = Network(nn.Identity(), nn.Identity(), layer, data.train.class_count)
        history = train_network(network, data, self.plan, self.runtime, alpha, "Training the head")
        network.cpu().requires_grad_(False)
        is_cosine, heads = isinstance(layer, CosineHead), []
        trained_state = {name: value.clone() for name, value in layer.state_dict().items()}
        for tau in self.taus:
            layer.load_state_dict(trained_state)
            tau_normalize(layer, tau)
            weight = np.zeros((len(gains), data.train.class_count), np.float32)
            weight[used] = alpha * (nn.functional.normalize(layer.weight) if is_cosine else layer.weight).T.numpy()
            bias = network.offset if is_cosine else alpha * layer.bias + network.offset
            heads.append(LinearHead(weight, bias.numpy(), gains, is_cosine))
        return heads, history
