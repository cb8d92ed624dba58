"""OLMClassifier as a scikit-learn estimator."""

import numpy as np
import pytest
from helpers import load_all_digits
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import tailwise
from tailwise.data.splits import sample_long_tail


def test_the_estimator_passes_scikit_learns_checks():
    results = check_estimator(tailwise.OLMClassifier(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_the_estimator_in_a_pipeline():
    images, labels = load_all_digits()
    indices = sample_long_tail(labels, "exponential", 15, None, 0)
    features, names = images[indices].reshape(len(indices), -1), labels[indices].astype(str)
    pipeline = make_pipeline(StandardScaler(), tailwise.OLMClassifier())
    assert cross_val_score(pipeline, features, names, cv=2, scoring="balanced_accuracy").mean() > 0.85
    head = pipeline.fit(features, names, olmclassifier__groups=np.arange(len(indices)) // 3)[-1]
    assert head.alpha_ == min(head.search_, key=lambda trial: trial["log_loss"])["alpha"]


def test_a_matrix_of_labels_gives_calibrated_probabilities_and_a_matrix():
    images, digits = load_all_digits()
    features, targets = images.reshape(len(images), -1), np.column_stack([digits % 2, digits > 6, digits == 4])
    noisy_targets = targets.copy()
    noisy_targets[:1200:3, 1] = -1
    estimator = tailwise.OLMClassifier().fit(features[:1200], noisy_targets[:1200])
    assert estimator.predict_proba(features[1200:]).mean(0) == pytest.approx(targets[1200:].mean(0), abs=0.04)
    assert (estimator.predict(features[1200:]) == targets[1200:]).mean(0).min() > 0.85
