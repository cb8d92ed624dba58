"""Every parameter that takes per-class values reads a mapping by its keys, or rejects it."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

from tailwise import InputError, LongTailLoss, OLMLoss, olm_cross_entropy, remove_prior

LABELS = [2] * 7 + [0] * 2 + [1] * 4
OUTPUTS, TARGET = torch.randn(3, 3, generator=torch.Generator().manual_seed(0)), torch.arange(3)
CONSUMERS = {
    "OLMLoss counts": lambda values: OLMLoss(class_counts=values)(OUTPUTS, TARGET),
    "OLMLoss weight": lambda values: OLMLoss(weight=values)(OUTPUTS, TARGET),
    "function counts": lambda values: olm_cross_entropy(OUTPUTS, TARGET, class_counts=values),
    "function weight": lambda values: olm_cross_entropy(OUTPUTS, TARGET, weight=values),
    "LongTailLoss counts": lambda values: LongTailLoss("ldam", values)(OUTPUTS, TARGET),
    "LongTailLoss weight": lambda values: LongTailLoss("plain", weight=values)(OUTPUTS, TARGET),
    "remove_prior": lambda values: remove_prior(OUTPUTS, values),
}
pytestmark = pytest.mark.parametrize("compute_result", CONSUMERS.values(), ids=CONSUMERS)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(LABELS).value_counts(),
        pd.Series(LABELS, dtype=float).value_counts(),
        pd.Series(LABELS, dtype="category").value_counts(),
        pd.Series(LABELS, dtype="Int64").value_counts(),
        Counter(LABELS),
        Counter(np.array(LABELS)),
        {2: 7, 0: 2, 1: 4},
    ],
)
def test_values_are_ordered_by_key(compute_result, values):
    assert torch.equal(compute_result(values), compute_result([2, 4, 7]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({0: 2, 2: 7, 3: 1}, "Class 1 has 0 entries"),
        (pd.Series([1, 1, 2, 3]).value_counts(), "Class 0 has 0 entries"),
        (pd.Series([2, 4, 7], index=[0, 0, 1]), "Class 0 has 2 entries"),
        ({0: 2, 2: 7}, "Class 1 has 0 entries"),
        ({0: 2, 1: 7}, "3 outputs"),
        (pd.Series(["cat", "dog", "dog", "ant"]).value_counts(), "'dog'"),
        ({"0": 2, "1": 4, "2": 7}, "'0'"),
        ({-1: 2, 0: 4, 1: 7}, "got -1"),
        (Counter(torch.tensor([0, 1, 1])), "tensor"),
        (pd.Series(LABELS).value_counts().reset_index(), "DataFrame"),
        (Counter(LABELS).values(), "dict_values"),
        (Counter(LABELS).most_common(), r"\(3, 2\)"),
        ({0: "two", 1: 4, 2: 7}, "'two'"),
        ({}, r"\(0,\)"),
    ],
)
def test_values_without_a_class_order_are_rejected(compute_result, values, message):
    with pytest.raises(InputError, match=message):
        compute_result(values)


def test_polars_value_counts_are_rejected_with_a_working_hint(compute_result):
    counts = pytest.importorskip("polars").Series(LABELS).value_counts()
    for values in (counts, counts["count"]):
        with pytest.raises(InputError, match="iter_rows"):
            compute_result(values)
    assert torch.equal(compute_result(dict(counts.iter_rows())), compute_result([2, 4, 7]))
