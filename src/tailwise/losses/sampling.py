"""Class-aware resampling, for one process or several."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Sampler, Subset, TensorDataset

from tailwise.config.methods import Method, get_method
from tailwise.losses.long_tail import compute_training_progress
from tailwise.utils.errors import InputError

UNLABELLED_VALUES = (-1, -100)


class ClassSampler(Sampler[int]):
    """A `DataLoader` sampler that draws class j with probability proportional to n_j ** sampling_power.

    Iteration yields dataset indices, in a new order each epoch. Within a class, every example is drawn once before
    any is drawn twice. Examples with the label -1 or -100 are unlabelled, and are never drawn.

    Args:
        labels: Class indices, shape (N,); or an `ImageFolder`, a `TensorDataset`, a dataset with `targets`, or a
            `Subset` or `ConcatDataset` of those.
        method: A name in `METHODS`, or a `Method`.
        seed: The random seed. It must be the same on every rank.
        num_replicas: The number of equally long shards. The default is the `torch.distributed` world size.
            Pass 1 where a framework shards the loader itself.
        rank: The shard of this process. The default is the `torch.distributed` rank.
        **options: Fields of `Method` to override, such as `sampling_power=0.5`.

    Attributes:
        class_counts: Labelled examples per class, shape (C,).
        unlabelled_count: The number of unlabelled examples.

    Examples:
        >>> sampler = ClassSampler([0, 0, 0, 1, -1], "oversample")
        >>> list(sampler).count(3), sampler.class_counts.tolist(), sampler.unlabelled_count
        (2, [3, 1], 1)
    """

    def __init__(
        self,
        labels: Any,
        method: str | Method = "oversample",
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        **options: Any,
    ) -> None:
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if num_replicas is None:
            num_replicas = torch.distributed.get_world_size() if is_distributed else 1
        if rank is None:
            rank = torch.distributed.get_rank() if is_distributed and num_replicas > 1 else 0
        if not 0 <= rank < num_replicas:
            raise InputError(f"rank must be from 0 to {num_replicas - 1}, got {rank}.")
        self.method = get_method(method, **options)
        self.seed, self.num_replicas, self.rank = seed, num_replicas, rank
        self.epoch, self.progress = 0, 0.0
        labels = _extract_labels(labels)
        self.unlabelled_count = int((labels < 0).sum())
        if self.unlabelled_count == len(labels):
            raise InputError(f"labels must contain a class index, but all {len(labels)} values are -1 or -100.")
        self.class_counts = torch.bincount(labels[labels >= 0])
        labelled_indices = labels.argsort(stable=True)[self.unlabelled_count :]
        self._class_indices = [
            indices for indices in labelled_indices.split(self.class_counts.tolist()) if len(indices)
        ]

    def set_epoch(self, epoch: int, epochs: int | None = None) -> None:
        """Set the epoch that seeds the next iteration. A deferred method also needs the total, `epochs`."""
        self.epoch = epoch
        if epochs is not None:
            self.progress = compute_training_progress(epoch, epochs)

    def __len__(self) -> int:
        return -(-int(self._compute_draw_counts().sum()) // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed * 1_000_003 + self.epoch)
        self.epoch += 1
        indices = torch.cat(
            [
                _shuffle_and_repeat(class_indices, draw_count, generator)
                for class_indices, draw_count in zip(
                    self._class_indices, self._compute_draw_counts().tolist(), strict=True
                )
            ]
        )
        indices = _shuffle_and_repeat(indices, len(self) * self.num_replicas, generator)
        return iter(indices[self.rank :: self.num_replicas].tolist())

    def _compute_draw_counts(self) -> Tensor:
        """Compute the number of draws per epoch of each non-empty class."""
        counts = self.class_counts[self.class_counts > 0]
        if self.progress < self.method.defer:
            return counts
        if self.method.undersample:
            return counts.clamp_max(counts.min())
        weights = counts.double() ** self.method.sampling_power
        # Rounding the cumulative sum keeps the epoch length equal to the number of labelled examples.
        boundaries = (weights.cumsum(0) / weights.sum() * counts.sum()).round().long()
        return boundaries.diff(prepend=boundaries.new_zeros(1))


def _extract_labels(source: Any) -> Tensor:
    """Return the int64 labels, shape (N,), of a dataset or a sequence."""
    if isinstance(source, Subset):
        return _extract_labels(source.dataset)[torch.as_tensor(source.indices)]
    if isinstance(source, ConcatDataset):
        return torch.cat([_extract_labels(dataset) for dataset in source.datasets])
    if isinstance(source, TensorDataset):
        source = source.tensors[-1]
    elif isinstance(source, Dataset):
        if not hasattr(source, "targets"):
            raise InputError(f"labels is a {type(source).__name__} without `targets`. Pass its class indices instead.")
        source = source.targets
    if hasattr(source, "to_numpy"):  # torch.tensor would read a pandas Series by index label, not by position.
        source = source.to_numpy()
    try:
        labels = source.cpu() if isinstance(source, Tensor) else torch.tensor(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"labels must be class indices (integers from 0), got {source!r:.80}.") from error
    if labels.ndim != 1 or not len(labels) or labels.is_floating_point():
        raise InputError(
            f"labels must be a non-empty list of class indices, got shape {tuple(labels.shape)} and {labels.dtype}."
        )
    labels = labels.long()
    if invalid := set(labels[labels < 0].tolist()) - set(UNLABELLED_VALUES):
        raise InputError(f"labels must be class indices from 0, or -1 or -100 for unlabelled, got {min(invalid)}.")
    return labels


def _shuffle_and_repeat(indices: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Shuffle `indices`, then repeat or truncate them to `length`."""
    return indices[torch.randperm(len(indices), generator=generator)][torch.arange(length) % len(indices)]
