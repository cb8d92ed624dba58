"""`tailwise demo`: scikit-learn's handwritten digits, cut to a long tail, trained with and without OLM."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from tailwise.api.classifier import Classifier
from tailwise.api.evaluation import Evaluation
from tailwise.api.training import train
from tailwise.artifacts.run_directory import RunDirectory
from tailwise.data.splits import sample_long_tail, select_holdout
from tailwise.utils.errors import InputError
from tailwise.utils.outputs import protected_path
from tailwise.utils.terminal import suppress_logging

_IMBALANCE_RATIO = 20


def run_demo(out: Path) -> tuple[Evaluation, Evaluation, Classifier]:
    """Return the test scores at α = 1 and at the default α, and the second model, which is saved in `out`."""
    values, labels = load_digits(return_X_y=True)
    images = (values.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    is_test = select_holdout(labels, np.arange(len(labels)), 0.3, seed=0)
    indices = np.flatnonzero(~is_test)[sample_long_tail(labels[~is_test], "exponential", _IMBALANCE_RATIO, None, 0)]
    data = {"train": (images[indices], labels[indices]), "test": (images[is_test], labels[is_test])}

    def train_digits(path: Path, alpha: float | str, is_replaced: bool = False) -> Classifier:
        return train(
            data, path, model="fast-cnn-tiny", alpha=alpha, epochs=25, no_flip=True, resume=True, overwrite=is_replaced
        )

    # An earlier demo is replaced, and an interrupted one resumed. Any other run is refused.
    directory = RunDirectory(out)
    is_earlier_demo = directory.has_model and Classifier(out).manifest.counts == np.bincount(labels[indices]).tolist()
    if directory.has_model and not is_earlier_demo:
        raise InputError(f"--out {directory.path} holds a model that is not the demo's. Choose another directory.")
    classifier = train_digits(out, "auto", is_earlier_demo)
    for digit in range(10):
        with protected_path(directory.path / "samples" / f"demo-digit-{digit}.png") as path:
            Image.fromarray(images[is_test & (labels == digit)][0]).save(path, "PNG")
    with tempfile.TemporaryDirectory() as temporary_directory, suppress_logging():
        control_scores = train_digits(Path(temporary_directory), 1.0).metrics["test"]
    return Evaluation(control_scores), Evaluation(classifier.metrics["test"]), classifier
