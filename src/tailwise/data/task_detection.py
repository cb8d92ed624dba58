"""Whether the samples of a source have one label each or several, and their conversion to that form."""

import re
from collections import defaultdict
from collections.abc import Collection

from tailwise.config.reader import ReaderOptions
from tailwise.data import findings as kinds
from tailwise.data.indicators import are_indicator_vectors, convert_indicator_rows
from tailwise.data.label_lists import find_separator, parse_lists, split_text
from tailwise.data.labels import merge_spellings
from tailwise.data.samples import NO_LABEL, ImageSet, Sample
from tailwise.utils.errors import InputError, format_truncated_list

_PATTERN_THRESHOLDS = ((4, 0.1), (100, 0.03))
"""Rows that give one image different labels are the table's pattern, and no conflicts, if the images with such rows
reach both the count and the fraction of one of these pairs."""
_PROBABILITY = re.compile(r"0\.\d+|\d(\.\d+)?e-\d+")


def resolve_task(image_set: ImageSet, options: ReaderOptions, known_labels: Collection[str] = ()) -> None:
    """Set `image_set.task`, and give the samples their final labels. `known_labels` are those of a trained model."""
    separator = _split_label_texts(image_set, options, known_labels)
    samples, task = image_set.samples, options.get_task()
    reason = _explain_multilabel(image_set, separator) if task == "auto" else ""
    if task != "multilabel" and not reason:
        image_set.findings[NO_LABEL] += [sample.name for sample in samples if not sample.label]
        image_set.findings.pop(kinds.BLANK_ENTRIES, None)
        image_set.findings[kinds.ONE_HOT_COLUMNS] += image_set.indicator_labels
        image_set.samples = [
            sample._replace(label_set=None, uncertain_labels=()) if sample.label_set else sample
            for sample in samples
            if sample.label
        ]
        return
    image_set.task, image_set.task_reason = "multilabel", reason
    merged_spellings = image_set.merged_spellings
    image_set.samples = [_merge_rows(rows) for rows in _group_rows_by_image(samples)]
    _drop_unlabelled_test_split(image_set)
    merge_spellings(image_set)
    image_set.merged_spellings += [names for names in merged_spellings if names[0] in image_set.classes]


def finish_multilabel_set(image_set: ImageSet) -> None:
    """Check the label names, and count the entries that are neither positive nor explicitly negative."""
    classes, samples, findings = image_set.classes, image_set.samples, image_set.findings
    if invalid := [name for name in classes if ";" in name]:
        raise InputError(
            f"The label {format_truncated_list(invalid)} contains `;`, which separates the labels in predictions. "
            "Rename it with --merge OLD=NEW."
        )
    findings[kinds.UNCERTAIN_ENTRIES] = [f"{s.name} ({label})" for s in samples for label in s.uncertain_labels]
    findings[kinds.NEGATIVE_IMAGES] = [s.name for s in samples if not s.labels and not s.uncertain_labels]
    findings[kinds.UNUSED_LABELS] = [name for name in image_set.indicator_labels if name not in classes]


def mark_unlisted_labels(image_set: ImageSet, labels: Collection[str]) -> None:
    """Mark as uncertain those of `labels` that a table of indicator columns has no column for."""
    listed = {name.casefold() for name in image_set.indicator_labels}
    unlisted = tuple(name for name in labels if name.casefold() not in listed)
    if listed and unlisted:
        image_set.findings[kinds.UNLISTED_LABELS] += unlisted
        image_set.samples = [s._replace(uncertain_labels=s.uncertain_labels + unlisted) for s in image_set.samples]


def _split_label_texts(image_set: ImageSet, options: ReaderOptions, known_labels: Collection[str]) -> str | None:
    """Give a `label_set` to the samples whose text is a list or has separators. Return the separator."""
    if not image_set.has_label_texts and options.get_task() != "multilabel":
        return None
    samples = image_set.samples
    texts = {sample.label for sample in samples if sample.label_set is None} - {""}
    lists = {text: items for text, items in parse_lists(texts).items() if text not in known_labels}
    if len(lists) == len(texts) and are_indicator_vectors(list(lists.values())):
        _convert_indicator_vectors(image_set, lists)
        return None
    if soft := [text for text, items in lists.items() if len(items) > 1 and any(map(_PROBABILITY.fullmatch, items))]:
        raise InputError(f"The label {min(soft)[:200]} holds probabilities. Give 1, 0 or -1 for each label.")
    # A single name in brackets, among names without, is a name.
    if len(lists) < len(texts) and all(len(items) == 1 for items in lists.values()):
        lists = {}
    is_box_table = options.get_task() == "auto" and any(sample.box for sample in samples)
    separator = None if is_box_table else find_separator(texts - lists.keys(), options, known_labels)
    if lists or separator:
        labels = {text: [text] if text in known_labels else split_text(text, separator) for text in texts} | lists
        image_set.samples = [
            sample.replace_labels(labels[sample.label]) if sample.label_set is None and sample.label else sample
            for sample in samples
        ]
    return separator


def _convert_indicator_vectors(image_set: ImageSet, lists: dict[str, list[str]]) -> None:
    """Read lists such as [0, 1, 1] as one indicator for each of the labels 0, 1 and so on."""
    samples, names = image_set.samples, list(map(str, range(len(next(iter(lists.values()))))))
    indices = [index for index, sample in enumerate(samples) if sample.label_set is None and sample.label]
    cell_rows, locations = (
        [lists[samples[index].label] for index in indices],
        [samples[index].name for index in indices],
    )
    for index, row in zip(indices, convert_indicator_rows(names, cell_rows, locations, image_set), strict=True):
        samples[index] = row.apply_to(samples[index])


def _drop_unlabelled_test_split(image_set: ImageSet) -> None:
    """Leave out a test split without any label beside a labelled split: its labels are withheld, not negative."""
    labelled_splits = {sample.split for sample in image_set.samples if sample.labels}
    if labelled_splits and "test" not in labelled_splits:
        image_set.findings[NO_LABEL] += [sample.name for sample in image_set.samples if sample.split == "test"]
        image_set.samples = image_set.select_splits("train", "validation").samples


def _explain_multilabel(image_set: ImageSet, separator: str | None) -> str:
    """Return the evidence that images have several labels, or an empty string."""
    samples = image_set.samples
    if image_set.indicator_labels and any(len(sample.labels) != 1 or sample.uncertain_labels for sample in samples):
        return f"from the 0/1 columns {format_truncated_list(image_set.indicator_labels, 20)}"
    if separator:
        return f"from labels separated by {separator!r}"
    if any(sample.label_set is not None and len(sample.label_set) != 1 for sample in samples):
        return "from images with several labels or none"
    if not image_set.has_label_texts or image_set.has_annotator_rows:
        return ""
    row_sets = _group_rows_by_image([sample for sample in samples if sample.label and not sample.box])
    label_counts = [len({sample.label for sample in rows}) for rows in row_sets]
    conflict_count = sum(count > 1 for count in label_counts)
    # Where rows also repeat a label, they are several annotators' opinions.
    repeat_count = sum(len(rows) > count for rows, count in zip(row_sets, label_counts, strict=True))
    is_pattern = any(conflict_count >= max(count, share * len(row_sets)) for count, share in _PATTERN_THRESHOLDS)
    return "from one row for each image and label" if is_pattern and conflict_count > 2 * repeat_count else ""


def _group_rows_by_image(samples: list[Sample]) -> list[list[Sample]]:
    rows = defaultdict(list)
    for sample in samples:
        rows[sample.name, sample.split].append(sample)
    return list(rows.values())


def _merge_rows(rows: list[Sample]) -> Sample:
    labels = [label for sample in rows for label in sample.labels]
    return rows[0].replace_labels(labels, [label for sample in rows for label in sample.uncertain_labels])
