"""Prediction from the saved weights with PyTorch, which `device` selects for a GPU."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from training_helpers import DEVICES, requires_cuda

import tailwise
from tailwise.api.torch_predictor import TorchPredictor


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["cnn_classifier", "frozen_classifier", "multilabel_classifier"])
def test_the_results_are_those_of_the_float32_graph(name, device, digits, request):
    classifier, paths = request.getfixturevalue(name), [str(path) for path in sorted(digits.glob("test/*/*"))[::6]]
    predictor = TorchPredictor(classifier.manifest, classifier.read_file, device)
    pairs = zip(predictor.iter_results(paths), classifier.predictor.iter_results(paths, "exact"), strict=True)
    for actual, expected in pairs:
        assert actual.labels == expected.labels and actual.novelty == pytest.approx(expected.novelty, abs=1e-3)
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)
    assert next(predictor.iter_results(paths[:1], with_heatmaps=True)).heatmaps.ndim == 3


@requires_cuda
def test_load_predicts_on_cuda(cnn_classifier, digits):
    on_cuda = tailwise.load(cnn_classifier.directory.path, "cuda")
    assert np.array_equal(on_cuda.predict(digits / "test"), cnn_classifier.predict(digits / "test"))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"architecture": "hf-hub:lab/model"}, "custom architecture"),
        ({"model_args": {"checkpoint_path": "weights.pickle"}}, "custom architecture"),
        ({"token_merging": True, "input_size": (224, 224)}, "merges tokens"),
    ],
)
def test_a_model_that_only_its_graph_can_run_is_refused(frozen_classifier, values, reason):
    settings = deepcopy(frozen_classifier.manifest.settings)
    settings["description"]["backbone"] |= values
    with pytest.raises(tailwise.InputError, match=reason):
        TorchPredictor(replace(frozen_classifier.manifest, settings=settings), frozen_classifier.read_file, "cpu")
