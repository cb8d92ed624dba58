"""The wall time of `tailwise train` with and without each hand-written optimization.

python benchmarks/optimizations.py DATA [winograd] [merging] [graph] [solver]

DATA contains coffee-leaf, clothing and cifar100-lt. All four comparisons take under 10 minutes on two idle cores.

| Optimization | Job | Alternative |
| winograd | cifar100-lt, --mode scratch, one epoch of the 54 | torch.nn.Conv2d |
| merging | coffee-leaf, no options | The same int8 graph with all tokens |
| graph | coffee-leaf, without merging | timm in PyTorch, and torch.onnx.export |
| solver | clothing, a second run with cached features | scikit-learn's LogisticRegression, warm-started |
"""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from timing import run_python

OPTIMIZATIONS = ("winograd", "merging", "graph", "solver")


class ScikitLearnSolver:
    """`LinearHeadSolver`'s interface and objective, with one `LogisticRegression` per head."""

    def __init__(self, inputs, labels, class_count, sample_weights, gains, device):
        from sklearn.linear_model import LogisticRegression

        self.shape, self.heads = (len(gains) + 1, gains.shape[1], class_count), []
        for weights, gain in zip(sample_weights.T, gains.T.astype(np.float32), strict=True):
            rows, columns = np.flatnonzero(weights), np.flatnonzero(gain)
            problem = inputs[np.ix_(rows, columns)] * gain[columns], labels[rows], weights[rows]
            self.heads.append((LogisticRegression(warm_start=True), columns, gain[columns], problem))

    def solve_heads(self, criterion, iteration_count=None):
        solution = np.zeros(self.shape, np.float32)
        for index, (model, columns, gain, problem) in enumerate(self.heads):
            model.set_params(alpha=criterion.alpha**-2).fit(*problem)
            solution[columns, index] = model.coef_.T * gain[:, None]
            solution[-1, index] = model.intercept_ - criterion.offset.numpy()
        return solution / criterion.alpha


def disable_optimization(name):
    """Replace the optimization `name` with its alternative, in this process."""
    import torch

    from tailwise.models.backbones.registry import BACKBONES
    from tailwise.models.winograd import WinogradConv2d
    from tailwise.training.linear_probe import head, transform

    if name == "winograd":
        WinogradConv2d.forward = torch.nn.Conv2d.forward
    elif name == "merging":
        BACKBONES["dinov2"].supports_token_merging = lambda pretrained: False
    elif name == "graph":
        del BACKBONES["dinov2"]
    elif name == "solver":
        head.LinearHeadSolver = transform.LinearHeadSolver = ScikitLearnSolver


def compare_optimizations(data_directory, names, work_directory):
    """Print both times and the fraction saved for each optimization in `names`."""
    photos = (data_directory / "coffee-leaf" / "train",)
    # A small image size shortens the run that fills the cache. The solver's work does not depend on it.
    clothing = (data_directory / "clothing" / "train", "--image-size", 56)
    cifar = (*(data_directory / "cifar100-lt").rglob("train*.parquet"), "--mode", "scratch", "--epochs", 1)

    @cache
    def measure_seconds(job, disabled, cache_name, is_cached=False):
        if is_cached:
            measure_seconds(job, "none", cache_name)
            job = (*job, "--seed", 1 + (disabled == "solver"))  # A new seed, or the views' heads would be cached too.
        arguments = ("train", *job, "--out", work_directory / "run", "--overwrite", "--device", "cpu")
        return run_python(__file__, "--without", disabled, *arguments, cache=work_directory / cache_name).seconds

    comparisons = {
        "winograd": ((cifar, "none", "cifar"), (cifar, "winograd", "cifar-direct")),
        "merging": ((photos, "none", "photos"), (photos, "merging", "photos-unmerged")),
        "graph": ((photos, "merging", "photos-unmerged"), (photos, "graph", "photos-timm")),
        "solver": ((clothing, "none", "clothing", True), (clothing, "solver", "clothing", True)),
    }
    for name in names:
        optimized, plain = (measure_seconds(*arguments) for arguments in comparisons[name])
        print(
            f"{name:9} {optimized:6.1f} s with, {plain:6.1f} s without: saves {1 - optimized / plain:.0%}", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1] == "--without":
        from tailwise.cli.main import main

        disabled_name, sys.argv[1:] = sys.argv[2], sys.argv[3:]
        if sys.platform == "linux":  # The command sets this too, but here torch is imported first.
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        disable_optimization(disabled_name)
        main()
    else:
        with tempfile.TemporaryDirectory() as directory:
            compare_optimizations(Path(sys.argv[1]), sys.argv[2:] or OPTIMIZATIONS, Path(directory))
