"""Principal component projections, from thousands of feature columns to a few hundred."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tailwise.training.examples import Examples

_COMPONENT_COUNT = 256
_SUPERVISED_COMPONENT_COUNT = 192
_MAX_SELECTED_COLUMN_COUNT = 3000
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Projection:
    """Maps features to (features[:, columns] − mean) @ components, scaled to a root mean square norm of about 1."""

    columns: Tensor
    mean: Tensor
    components: Tensor

    @property
    def width(self) -> int:
        """The number of output columns."""
        return self.components.shape[1]


def apply_projections(projections: Sequence[Projection], features: Examples) -> np.ndarray:
    """Return the concatenated outputs (examples, total width), computed on the projections' device."""
    outputs = torch.empty(len(features), sum(projection.width for projection in projections))
    column_count = max(int(projection.columns.max()) + 1 for projection in projections)
    for start in range(0, len(features), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        batch = _load_columns(features[rows], slice(column_count), projections[0].mean.device)
        outputs[rows] = torch.cat([(_select_columns(batch, p.columns) - p.mean) @ p.components for p in projections], 1)
    return outputs.numpy()


def fit_projection(features: Examples, columns: slice, device: torch.device) -> Projection:
    """Fit the principal components of `columns`. Labels are not used, so `features` may include held-out folds."""
    sample = _load_columns(features, columns, device)
    mean = sample.mean(0)
    indices = torch.arange(columns.start, columns.stop, device=device)
    return Projection(indices, mean, _compute_principal_components(sample.sub_(mean), _COMPONENT_COUNT))


def fit_supervised_projections(
    features: Examples, columns: slice, label_masks: np.ndarray, device: torch.device
) -> list[Projection]:
    """Fit principal components after weighting each column by its between-class to within-class variance ratio.

    A few dozen of thousands of activations may respond to a defect, and unweighted components would miss them. There
    is one projection for each column of `label_masks` (examples, projections), which marks the labels that it may use.
    """
    sample = _load_columns(features, columns, device)
    mean = sample.mean(0)
    std = torch.linalg.vector_norm(sample.sub_(mean), dim=0) / len(sample) ** 0.5
    std += 0.1 * std.mean() + 1e-12  # A nearly constant activation must not be amplified.
    sample /= std
    one_hot = (
        torch.tensor(features.task.expand_targets(features.labels, features.class_count) == 1, device=device).float().T
    )
    projections = []
    for mask in torch.tensor(label_masks, device=device).T:
        members = one_hot * mask
        counts, sums = members.sum(1, keepdim=True), members @ sample
        total_count = counts.sum().clamp_min(1)
        explained = ((sums - counts * sums.sum(0) / total_count).square() / counts.clamp_min(1)).sum(0) / total_count
        ratios = explained / (1 - explained).clamp_min(0.05)
        weights, selected = ratios.pow(0.75).topk(min(_MAX_SELECTED_COLUMN_COUNT, len(mean)))
        weighted = _select_columns(sample, selected).mul_(weights)
        components = _compute_principal_components(weighted, _SUPERVISED_COMPONENT_COUNT)
        components *= (weights / std[selected])[:, None]
        projections.append(Projection(selected + columns.start, mean[selected], components))
    return projections


def _load_columns(features: Examples, columns: slice, device: torch.device) -> Tensor:
    return torch.from_numpy(features.inputs[features.row_indices, columns]).to(device).float()


def _select_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return `matrix[:, columns]`. On a CPU, `gather` is faster than indexing with a tensor."""
    return matrix.gather(1, columns.expand(len(matrix), -1))


def _compute_principal_components(centered: Tensor, max_count: int) -> Tensor:
    """Return (columns, components). The small eigenproblem is solved on the CPU, because MPS has no float64."""
    if centered.shape[1] <= 3 * max_count:
        basis = torch.eye(centered.shape[1], device=centered.device)
    else:
        basis = _estimate_leading_subspace(centered, max_count)
    coordinates = centered @ basis
    eigenvectors = torch.linalg.eigh((coordinates.T @ coordinates).cpu().double())[1].float().to(centered.device)
    rms_norm = centered.square().sum(1).mean().sqrt().clamp_min(1e-6)
    return basis @ eigenvectors.flip(1)[:, : len(centered)] / rms_norm


def _estimate_leading_subspace(sample: Tensor, max_rank: int) -> Tensor:
    """Return an orthonormal basis (columns, rank) from a randomized range finder with one power iteration."""
    shape = (len(sample), min(max_rank, len(sample)))
    sketch = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(sample.device)
    return torch.linalg.qr(sample.T @ (sample @ torch.linalg.qr(sample.T @ sketch)[0]))[0]
