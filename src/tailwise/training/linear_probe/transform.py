"""The feature transform: each backbone view is projected, and weighted by cross-validated stacking."""

from dataclasses import dataclass

import numpy as np
import torch

from tailwise.models.backbones.base import FeatureView
from tailwise.training.examples import Examples, sample_capped_classes
from tailwise.training.inputs import create_method_criterion
from tailwise.training.linear_probe.folds import (
    FOLD_COUNT,
    HEAD_COUNT,
    Folds,
    compute_sampling_weights,
    create_folds,
    fit_stacking_weights,
    select_search_sample,
)
from tailwise.training.linear_probe.projection import (
    Projection,
    apply_projections,
    fit_projection,
    fit_supervised_projections,
)
from tailwise.training.linear_probe.solver import LinearHeadSolver
from tailwise.training.planning import DEFAULT_METHOD

_VIEW_HEAD_ALPHA = 3.0
_MIN_VIEW_GAIN = 0.15
_MAX_PROJECTION_SAMPLE_SIZE = 4000


@dataclass(frozen=True)
class FeatureTransform:
    """The affine map from backbone features to a head's inputs, with the folds that it was fitted under."""

    projections: list[Projection]
    feature_count: int
    gains: np.ndarray
    """(inputs, FOLD_COUNT + 1): each head's factor on each input. A fold's column is fitted on the other folds, and
    the last column is the final head's."""
    view_weights: dict[str, float]
    """Each view's stacking weight in the final head. They sum to 1."""
    view_losses: dict[str, float]
    """Each view's own out-of-fold log loss. Empty if there is one view or no fold."""
    folds: Folds

    def project_features(self, features: Examples) -> Examples:
        """Return the examples with the head's inputs, before gains, in place of their features."""
        return features.replace_inputs(apply_projections(self.projections, features))

    def compose_weight(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `mean` and `matrix` such that (features − mean) @ matrix equals the projected features @ `weight`."""
        device = self.projections[0].mean.device
        mean = torch.zeros(self.feature_count, device=device)
        matrix = torch.zeros(self.feature_count, weight.shape[1], device=device)
        blocks = torch.tensor(weight, dtype=torch.float32, device=device).split([p.width for p in self.projections])
        for projection, block in zip(self.projections, blocks, strict=True):
            mean[projection.columns] = projection.mean
            matrix[projection.columns] += projection.components @ block
        return mean.cpu().numpy(), matrix.cpu().numpy()


def fit_feature_transform(
    features: Examples, views: dict[str, FeatureView], seed: int, device: torch.device
) -> tuple[FeatureTransform, Examples]:
    """Fit the transform to the training `features`, and return it with their projection."""
    folds = create_folds(features, seed)
    # Views overlap, so `compose_weight` needs all of them centered on the same sample.
    sample_indices = sample_capped_classes(features.strata[folds.indices], _MAX_PROJECTION_SAMPLE_SIZE, seed)
    sample, sample_folds = features[folds.indices[sample_indices]], folds.assignments[sample_indices]
    projections, masks = zip(*(_fit_view(sample, sample_folds, view, device) for view in views.values()), strict=True)
    all_inputs = apply_projections([p for group in projections for p in group], features[folds.indices])
    view_inputs = np.split(all_inputs, np.cumsum([len(mask) for mask in masks])[:-1], axis=1)
    weights = np.ones((len(views), HEAD_COUNT))
    losses: list[float] = []
    search, search_folds, positions = select_search_sample(features, folds)
    if len(views) > 1 and search_folds.is_validated.any():
        view_logits = [
            _cross_validate_view(search, search_folds, inputs[positions], mask, device)
            for inputs, mask in zip(view_inputs, masks, strict=True)
        ]
        weights = fit_stacking_weights(search, search_folds, view_logits)
        labels = search.labels[search_folds.validated_indices]
        losses = [search.task.fit_stacking_weights([x], labels, search.class_counts)[1] for x in view_logits]
    weights /= weights.sum(0)
    kept = np.flatnonzero(np.sqrt(weights).max(1) > _MIN_VIEW_GAIN)
    transform = FeatureTransform(
        projections=[projection for index in kept for projection in projections[index]],
        feature_count=max(view.columns.stop for view in views.values()),
        gains=np.vstack([np.sqrt(weights[index]) * masks[index] for index in kept], dtype=np.float32),
        view_weights=dict(zip(views, weights[:, -1].tolist(), strict=True)),
        view_losses=dict(zip(views, losses, strict=False)),
        folds=folds,
    )
    if len(folds.indices) < len(features):
        return transform, transform.project_features(features)
    return transform, features.replace_inputs(np.hstack([view_inputs[index] for index in kept]))


def _fit_view(
    sample: Examples, folds: np.ndarray, view: FeatureView, device: torch.device
) -> tuple[list[Projection], np.ndarray]:
    """Return a view's projections, and the 0/1 mask (inputs, heads) of the heads that use each of their outputs."""
    if not view.is_supervised:
        projection = fit_projection(sample, view.columns, device)
        return [projection], np.ones((projection.width, HEAD_COUNT))
    # Selection uses labels, so each fold has its own projection, fitted without that fold's labels.
    projections = fit_supervised_projections(sample, view.columns, folds[:, None] != np.arange(HEAD_COUNT), device)
    return projections, np.eye(HEAD_COUNT).repeat(projections[0].width, axis=0)


def _cross_validate_view(
    train: Examples, folds: Folds, inputs: np.ndarray, mask: np.ndarray, device: torch.device
) -> np.ndarray:
    """Return the out-of-fold logits of a head on one view's `inputs`."""
    labels = train.labels[folds.indices]
    criterion = create_method_criterion(DEFAULT_METHOD, train, _VIEW_HEAD_ALPHA)
    weights = folds.sample_weights * compute_sampling_weights(DEFAULT_METHOD, train)[folds.indices]
    solver = LinearHeadSolver(inputs, labels, train.class_count, weights, mask[:, :FOLD_COUNT], device)
    return _VIEW_HEAD_ALPHA * folds.compute_out_of_fold_outputs(inputs, solver.solve_heads(criterion))
