"""Fitting a head that scores every patch, for all folds at once, from the images' labels alone."""

import math

import numpy as np
import torch
from torch import Tensor

from tailwise.data.splits import ALWAYS_TRAIN
from tailwise.models.probe import PatchHead, compute_patch_log_odds
from tailwise.training.examples import Examples
from tailwise.training.inputs import TrainingPlan
from tailwise.training.linear_probe.folds import FOLD_COUNT, compute_sampling_weights
from tailwise.utils.terminal import track_progress

_EPOCH_COUNT = 12
_SELECTION_EPOCHS = (1, 3, 7)
"""The first epoch reads every patch. From each of these on, only the patches that then score highest are read."""
_MAX_SMALL_GRID_PATCH_COUNT = 2000
_LARGE_GRID_SELECTION_EPOCHS = (3, 7)
"""Among more patches, a defect's share of the gradient is too small to be found, so training starts on outliers."""
_SELECTED_PATCH_COUNT = 20
_BATCH_SIZE = 32
_MIN_EPOCH_STEP_COUNT = 20
_MAX_BATCH_VALUES = 1_600_000
"""Of tokens or scores. It bounds the memory for any number of patches."""
_LEARNING_RATE = 1e-3
_WARMUP_FRACTION = 0.1
_INITIAL_LOGIT = -5.0
"""Of an image. The bias hardly moves, so a low value makes the weights raise a few patches, not lower the rest."""
_WHITENING_RIDGE = 0.3
"""Added to the eigenvalues of the tokens' correlation matrix."""
_WHITENING_SAMPLE_SIZE = 8192


def fit_patch_head(
    train: Examples, assignments: np.ndarray, plan: TrainingPlan, device: torch.device
) -> tuple[PatchHead, np.ndarray]:
    """Return the mean of the folds' heads, and each example's logits under the head of its fold.

    `train.inputs` are tokens (rows, patches, width), and `assignments` has each example's fold.
    """
    trainer = _PatchHeadTrainer(train, assignments, plan, device)
    if is_large_grid := trainer.patch_count > _MAX_SMALL_GRID_PATCH_COUNT:
        trainer.select_outliers()
    with track_progress("Training the patch head", _EPOCH_COUNT) as advance:
        for epoch in range(_EPOCH_COUNT):
            if epoch in (_LARGE_GRID_SELECTION_EPOCHS if is_large_grid else _SELECTION_EPOCHS):
                trainer.select_patches()
            trainer.run_epoch(epoch)
            advance(1)
    fold_logits = trainer.compute_logits()
    is_validated = (assignments != ALWAYS_TRAIN)[:, None]
    logits = np.where(is_validated, fold_logits[np.arange(len(train)), assignments], fold_logits.mean(1))
    weight, bias = (tensor.detach().cpu().numpy() for tensor in trainer.compose_parameters())
    return PatchHead(weight.mean(1), bias.mean(0)), logits


class _PatchHeadTrainer:
    """Runs Adam on one head for each fold. The weights act on whitened tokens, where a rare pattern stands out."""

    def __init__(self, train: Examples, assignments: np.ndarray, plan: TrainingPlan, device: torch.device) -> None:
        self.train, self.device, self.random = train, device, np.random.default_rng(plan.seed)
        _, self.patch_count, width = train.inputs.shape
        self.criterion = plan.create_criterion(train.class_counts, 1.0, train.frequencies).to(device)
        self.labels = torch.tensor(train.labels, device=device)
        weights = (assignments[:, None] != np.arange(FOLD_COUNT)) * compute_sampling_weights(plan.method, train)
        self.sample_weights = torch.tensor(weights, dtype=torch.float32, device=device)
        self.chunk_size = max(1, _MAX_BATCH_VALUES // (self.patch_count * max(width, FOLD_COUNT * train.class_count)))
        self.mean, self.whitening = self._fit_whitening()
        self.weight = torch.zeros(width, FOLD_COUNT * train.class_count, device=device, requires_grad=True)
        initial_bias = _INITIAL_LOGIT - math.log(self.patch_count)
        self.bias = torch.full((FOLD_COUNT, train.class_count), initial_bias, device=device, requires_grad=True)
        self.moments = [[torch.zeros_like(parameter) for _ in range(2)] for parameter in (self.weight, self.bias)]
        self.step_count = 0
        self.selected: tuple[Tensor, Tensor] | None = None
        """Each example's highest-scoring tokens, and the pooled scores of the others."""

    def compose_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight (width, folds, classes) and the bias (folds, classes) for the tokens as they are."""
        weight = self.whitening @ self.weight
        return weight.unflatten(1, self.bias.shape), self.bias - (self.mean @ weight).view_as(self.bias)

    def run_epoch(self, epoch: int) -> None:
        """Take a step for each batch. A small training set is repeated."""
        pass_count = math.ceil(_MIN_EPOCH_STEP_COUNT * _BATCH_SIZE / len(self.train))
        order = np.concatenate([self.random.permutation(len(self.train)) for _ in range(pass_count)])
        batches = np.array_split(order, math.ceil(len(order) / _BATCH_SIZE))
        for index, batch in enumerate(batches):
            for chunk in [batch] if self.selected else self._split_into_chunks(batch):
                self._compute_loss(chunk).backward()
            progress = (epoch + (index + 0.5) / len(batches)) / _EPOCH_COUNT
            self._update_parameters(min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION)))

    def select_outliers(self) -> None:
        """Keep each example's patches that are farthest from the mean, after whitening."""
        tokens = []
        for chunk in self._split_into_chunks(np.arange(len(self.train))):
            inputs = self._load_tokens(chunk)
            distances = ((inputs.float() - self.mean) @ self.whitening).norm(dim=2)
            tokens.append(inputs.take_along_dim(distances.topk(_SELECTED_PATCH_COUNT)[1][..., None], 1))
        self.selected = torch.cat(tokens), self.bias.new_full((len(self.train), *self.bias.shape), _INITIAL_LOGIT)

    @torch.no_grad()
    def select_patches(self) -> None:
        """Keep each example's patches that have the largest share in any logit."""
        count, parameters = min(_SELECTED_PATCH_COUNT, self.patch_count), self.compose_parameters()
        tokens = torch.empty(len(self.train), count, len(self.mean), dtype=torch.float16, device=self.device)
        remainders = self.bias.new_empty(len(self.train), *self.bias.shape)
        for chunk in self._split_into_chunks(np.arange(len(self.train))):
            inputs = self._load_tokens(chunk)
            scores = compute_patch_log_odds(inputs, *parameters)
            indices = scores.flatten(2).log_softmax(1).amax(2).topk(count)[1]
            rows = torch.arange(len(chunk), device=self.device)[:, None]
            scores[rows, indices] = -1e4
            tokens[chunk], remainders[chunk] = inputs[rows, indices], scores.logsumexp(1)
        self.selected = tokens, remainders

    @torch.no_grad()
    def compute_logits(self) -> np.ndarray:
        """Return the logits (examples, folds, classes) from all patches."""
        parameters, chunks = self.compose_parameters(), self._split_into_chunks(np.arange(len(self.train)))
        logits = [compute_patch_log_odds(self._load_tokens(chunk), *parameters).logsumexp(1) for chunk in chunks]
        return torch.cat(logits).cpu().numpy()

    def _compute_loss(self, indices: np.ndarray) -> Tensor:
        tokens = self.selected[0][indices] if self.selected else self._load_tokens(indices)
        logits = compute_patch_log_odds(tokens, *self.compose_parameters()).logsumexp(1)
        if self.selected:
            logits = torch.logaddexp(logits, self.selected[1][indices])
        losses = self.criterion(logits.flatten(0, 1), self.labels[indices].repeat_interleave(FOLD_COUNT, 0))
        return losses @ self.sample_weights[indices].flatten() / _BATCH_SIZE

    @torch.no_grad()
    def _update_parameters(self, rate_factor: float) -> None:
        """Take one Adam step. `torch.optim.Adam` imports PyTorch's compiler, which takes as long as this fit."""
        self.step_count += 1
        rate = _LEARNING_RATE * rate_factor
        for parameter, (mean, square) in zip((self.weight, self.bias), self.moments, strict=True):
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            mean.lerp_(gradient, max(0.1, 1 / self.step_count))
            square.lerp_(gradient.square(), max(0.01, 1 / self.step_count))
            parameter.addcdiv_(mean, square.sqrt() + 1e-8, value=-rate)

    def _fit_whitening(self) -> tuple[Tensor, Tensor]:
        """Return the mean token, and a matrix that standardises the tokens and then nearly decorrelates them."""
        rows = np.sort(self.random.choice(self.train.row_indices, _WHITENING_SAMPLE_SIZE))
        sample = torch.from_numpy(self.train.inputs[rows, self.random.integers(self.patch_count, size=len(rows))])
        std, mean = torch.std_mean(sample := sample.float(), 0)
        std += 1e-3 * std.mean() + 1e-6
        sample = (sample - mean) / std
        variances, axes = torch.linalg.eigh(sample.T @ sample / len(sample))
        whitening = (axes * (variances + _WHITENING_RIDGE).rsqrt()) @ axes.T / std[:, None]
        return mean.to(self.device), whitening.to(self.device)

    def _split_into_chunks(self, indices: np.ndarray) -> list[np.ndarray]:
        return np.array_split(indices, math.ceil(len(indices) / self.chunk_size))

    def _load_tokens(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.train.gather_inputs(indices)).to(self.device)
