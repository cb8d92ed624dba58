"""The audit's kinds of finding, which are keys of `findings` in JSON output, and their display as text."""

from collections.abc import Mapping

from tailwise.utils.errors import format_truncated_list

DUPLICATES = "sets of identical images"
CONFLICTING_LABELS = "sets of identical images with conflicting labels"
NEAR_DUPLICATES = "sets of near-identical images, kept on one side of every split"
RECURRING_IMAGES = "images that recur in many groups, such as blank tiles, and link none of them"
LEAKED_IMAGES = "sets of identical or near-identical images that lie in more than one part"
LEAKED_GROUPS = "groups that lie in more than one part"
UNBALANCED_GROUPS = "groups with over half of a class or a quarter of the images, which unbalance the folds"
SIMILAR_NAMES = "class names that may be one class typed twice (see --merge)"
MERGED_SPELLINGS = "labels that differ only in letter case or spaces, merged into the first"
EMPTY_CLASSES = "classes with no readable training image"
UNVALIDATED_CLASSES = "classes too small to validate"
UNKNOWN_CLASSES = "classes that the model was not trained on, whose images count as mistakes"
TRAINING_IMAGES = "training images, or copies of them"
ONE_HOT_COLUMNS = "columns of 0 and 1, read as the classes because each row has exactly one 1"
SIGNED_COLUMNS = "columns of only 1 and -1, in which -1 is read as a negative"
BLANK_ENTRIES = "blank cells in columns of 0 and 1, read as negatives"
UNCERTAIN_ENTRIES = "cells of -1, read as uncertain and left out of that label's loss and score"
NEGATIVE_IMAGES = "images with no label, read as negatives for every label"
UNUSED_LABELS = "columns of 0 and 1 without a positive, left out"
UNLISTED_LABELS = "labels that the table has no column for, not scored"
SET_SEPARATOR = " = "
_ROUTINE_KINDS = (DUPLICATES, NEAR_DUPLICATES, BLANK_ENTRIES, UNCERTAIN_ENTRIES, NEGATIVE_IMAGES)
_MAX_COMPLETE_LIST_LENGTH, _EXAMPLE_COUNT = 10, 3


def format_findings(findings: Mapping[str, list[str]]) -> list[str]:
    """Return one line for each kind of finding, with its count and either all entries or three examples."""
    lines = []
    for kind, entries in findings.items():
        is_complete = len(entries) <= _MAX_COMPLETE_LIST_LENGTH and kind not in _ROUTINE_KINDS
        if entries:
            names = format_truncated_list(map(_truncate_set, entries), len(entries) if is_complete else _EXAMPLE_COUNT)
            lines.append(f"{len(entries):,} {kind}: {names}")
    return lines


def _truncate_set(entry: str) -> str:
    """Keep the first three members of a set of images, which may have thousands."""
    members = entry.split(SET_SEPARATOR, 3)
    return SET_SEPARATOR.join([*members[:3], "..."]) if len(members) > 3 else entry
