"""Folds, holdouts and long-tail subsets."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tailwise.data.splits import ALWAYS_TRAIN, assign_folds, sample_long_tail, select_holdout


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 11)), min_size=1, max_size=60), st.integers(0, 9))
def test_splits_keep_groups_whole_and_every_class_in_training(pairs, seed):
    labels, groups = np.array(pairs).T
    labels = np.unique(labels, return_inverse=True)[1]
    folds = assign_folds(labels, groups, 5, seed)
    for mask in (select_holdout(labels, groups, 0.2, seed), *(folds == fold for fold in set(folds) - {ALWAYS_TRAIN})):
        assert not set(groups[mask]) & set(groups[~mask])
        assert set(labels[~mask]) == set(labels)


def test_the_exponential_profile_has_the_published_size():
    assert len(sample_long_tail(np.repeat(range(100), 500), "exponential", 100, None, 0)) == 10_847
    labels = np.repeat(range(4), 50)
    assert np.bincount(labels[sample_long_tail(labels, "step", 10, None, 0)]).tolist() == [50, 50, 5, 5]
