"""Shared by the examples: scikit-learn's digits subsampled to a long tail, a small model, and its evaluation."""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import TensorDataset

torch.manual_seed(0)
_values, _labels = map(torch.tensor, load_digits(return_X_y=True))
_values = _values.float() / 16
_indices = torch.cat([(_labels[:1200] == digit).nonzero()[: int(110 * 0.75**digit), 0] for digit in range(10)])
train_set, test_set = (
    TensorDataset(_values[_indices], _labels[_indices]),
    TensorDataset(_values[1200:], _labels[1200:]),
)
counts = _labels[_indices].bincount()


def build_model():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def evaluate_model(model):
    inputs, labels = test_set.tensors
    score = balanced_accuracy_score(labels, model(inputs).argmax(1))
    print(f"Balanced accuracy: {score:.1%}")
    return score
