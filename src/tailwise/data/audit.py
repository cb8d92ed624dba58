"""The audit of a data set: class sizes, related images and problems. `inspect` prints it; `train` starts with it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tailwise.data import findings as kinds
from tailwise.data.class_names import find_similar_names
from tailwise.data.dataset import DecodedDataset, decode_dataset
from tailwise.data.decoding import Size
from tailwise.data.grouping import Grouping, group_samples
from tailwise.data.near_duplicates.graph import list_component_members
from tailwise.data.samples import ImageSet, Sample, get_natural_sort_key
from tailwise.utils.terminal import log_message

_MIN_REPORTED_GROUP_SIZE = 10
_MIN_VALIDATED_IMAGE_COUNTS = {"multiclass": 2, "multilabel": 3}


@dataclass
class AuditedDataset(DecodedDataset):
    """A decoded data set with the audit's results. The arrays have one entry for each sample."""

    groups: np.ndarray
    """Equal for images that no split may separate."""
    is_leaked: np.ndarray
    """True for an image that is left out of the scores, because its source may be among the training images."""
    similar_classes: list[list[str]]
    task: str

    def count_classes(self, split: str) -> dict[str, int]:
        """Return the number of images of each class in `split`, in natural sort order."""
        counts = Counter(label for sample in self.samples if sample.split == split for label in sample.labels)
        return {name: counts[name] for name in sorted(counts, key=get_natural_sort_key)}

    def select_split_mask(self, split: str) -> np.ndarray:
        """Return the mask of the samples in `split`."""
        return np.array([sample.split == split for sample in self.samples])

    def summarize_content(self) -> dict[str, Any]:
        """Return what `inspect --json` prints."""
        splits = {split: counts for split in ("train", "validation", "test") if (counts := self.count_classes(split))}
        classes = next(iter(splits.values()), {})
        sizes = Counter(f"{header.size[1]}x{header.size[0]}" for header in self.headers)
        return {
            "task": self.task,
            "images": len(self.samples),
            "classes": classes,
            "imbalance_ratio": max(classes.values(), default=1) / min(classes.values(), default=1),
            "parts": splits,
            "sizes": dict(sizes.most_common(10)),
            "modes": dict(Counter(header.mode for header in self.headers).most_common()),
            "similar_classes": self.similar_classes,
            "findings": self.findings,
        }


def audit_dataset(image_set: ImageSet, choose_size: Callable[[Size], Size]) -> AuditedDataset:
    """Decode every image at the size that `choose_size` returns for the median size, and audit the result."""
    if image_set.task_reason:
        log_message(f"Multi-label, {image_set.task_reason}. For one class per image, add --task multiclass.")
    decoded = decode_dataset(image_set, choose_size)
    samples, grouping = decoded.samples, group_samples(decoded)
    similar_names = find_similar_names(image_set.classes)
    trained_classes = {label for sample in samples if sample.split == "train" for label in sample.labels}
    empty_classes = [name for name in image_set.select_splits("train").classes if name not in trained_classes]
    untrained_classes = [name for name in image_set.classes if name not in (*trained_classes, *empty_classes)]
    findings = decoded.findings | _list_related_images(samples, grouping)
    findings |= _list_group_problems(samples, grouping.groups, _MIN_VALIDATED_IMAGE_COUNTS[image_set.task]) | {
        kinds.SIMILAR_NAMES: [" / ".join(names) for names in similar_names],
        kinds.MERGED_SPELLINGS: [" / ".join(names) for names in image_set.merged_spellings],
        kinds.EMPTY_CLASSES: image_set.empty_classes + empty_classes,
        kinds.UNKNOWN_CLASSES: untrained_classes if trained_classes else [],
    }
    decoded.findings = {kind: names for kind, names in findings.items() if names}
    return AuditedDataset(
        **{field.name: getattr(decoded, field.name) for field in fields(decoded)},
        groups=grouping.groups,
        is_leaked=grouping.is_leaked,
        similar_classes=similar_names + image_set.merged_spellings,
        task=image_set.task,
    )


def _list_related_images(samples: Sequence[Sample], grouping: Grouping) -> dict[str, list[str]]:
    identical, similar, named = map(list_component_members, (grouping.identical, grouping.similar, grouping.named))

    def select_mixed(sets: list[np.ndarray], attribute: str) -> list[np.ndarray]:
        return [members for members in sets if len({getattr(samples[index], attribute) for index in members}) > 1]

    recurring = [members for members in similar if grouping.is_recurring[members[0]]]
    similar = [members for members in similar if not grouping.is_recurring[members[0]]]
    sets_by_kind = {
        kinds.CONFLICTING_LABELS: select_mixed(identical, "label"),
        kinds.DUPLICATES: identical,
        kinds.NEAR_DUPLICATES: [members for members in similar if np.ptp(grouping.identical[members])],
        kinds.RECURRING_IMAGES: recurring,
        kinds.LEAKED_IMAGES: select_mixed(similar, "split"),
    }
    return {
        kind: [kinds.SET_SEPARATOR.join(samples[index].name for index in members) for members in sets]
        for kind, sets in sets_by_kind.items()
    } | {kinds.LEAKED_GROUPS: [samples[members[0]].group for members in select_mixed(named, "split")]}


def _list_group_problems(samples: list[Sample], groups: np.ndarray, min_image_count: int) -> dict[str, list[str]]:
    """Return the classes with too few training images or only one group, and the groups too large for even folds."""
    indices = np.flatnonzero([sample.split == "train" for sample in samples])
    pairs = [(label, groups[index]) for index in indices.tolist() for label in samples[index].labels]
    if not pairs:
        return {}
    names, pair_groups = zip(*pairs, strict=True)
    classes, labels = np.unique(names, return_inverse=True)
    cells, cell_sizes = np.unique(np.column_stack([labels, pair_groups]), axis=0, return_counts=True)
    group_sizes = np.bincount(groups[indices])
    is_dominant = (cell_sizes > np.bincount(labels)[cells[:, 0]] / 2) | (group_sizes[cells[:, 1]] > len(indices) / 4)
    large_groups = np.unique(cells[is_dominant & (group_sizes[cells[:, 1]] >= _MIN_REPORTED_GROUP_SIZE), 1])
    first_samples = [samples[indices[np.argmax(groups[indices] == group)]] for group in large_groups]
    is_unvalidated = (np.bincount(cells[:, 0]) < 2) | (np.bincount(labels) < min_image_count)
    return {
        kinds.UNBALANCED_GROUPS: [
            f"{sample.group or sample.name} ({size:,} images)"
            for sample, size in zip(first_samples, group_sizes[large_groups].tolist(), strict=True)
        ],
        kinds.UNVALIDATED_CLASSES: classes[is_unvalidated].tolist(),
    }
