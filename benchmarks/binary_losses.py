"""Compare OLMBinaryLoss with plain BCE, pos_weight, focal and asymmetric loss on two multi-label sets.

python benchmarks/binary_losses.py DATA --cache DIRECTORY

It trains heads on frozen patch tokens, and writes docs/results/binary/runs.csv. Each seed holds out one fold of the
training part. Every loss has the same number of trials, and its best one has the highest mean average precision over
those folds. Only that trial is scored on the test part.
"""

import argparse
import csv
import math
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve
from sklearn.model_selection import StratifiedGroupKFold

from tailwise import olm_binary_cross_entropy
from tailwise.models.backbones.registry import load_backbone
from tailwise.models.devices import DistributedContext
from tailwise.models.names import DEFAULT_BACKBONES
from tailwise.models.weights import find_pretrained
from tailwise.study.markup import Table, format_markdown
from tailwise.study.measurements import TEST_BLOCK_COUNT
from tailwise.study.statistics import Samples, subtract_samples
from tailwise.study.tables import format_difference

ROWS_PATH = Path(__file__).parent.parent / "docs" / "results" / "binary" / "runs.csv"
LABEL_TABLES = {"circuit-boards": "labels.csv", "coffee-leaf": "symptoms.csv"}
INPUT_SIZES = {"circuit-boards": (224, 224), "coffee-leaf": (154, 322)}
BLOCKS = (6, 9, 12)
COMPONENT_COUNT = 128
SEED_COUNT = 5
EPOCH_COUNT = 12
BATCH_SIZE = 64
CENTRE_RATES = {"patches": 0.03, "mean": 0.03}
"""By head: the middle of the initial three learning rates."""
RATE_STEP = 3
MAX_WIDENING = 3
ASYMMETRIC_MARGIN = 0.05
METRICS = {"average_precision": "Mean average precision", "f1": "Macro F1"}


def compute_plain_losses(outputs, targets, _value, _frequencies):
    """Compute binary cross-entropy. Like the other losses, it maps (..., labels) to (..., labels)."""
    return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")


def compute_weighted_losses(outputs, targets, power, frequencies):
    """Weight the positives by (negatives / positives) ** power."""
    pos_weight = (1 / frequencies - 1) ** power
    return F.binary_cross_entropy_with_logits(outputs, targets, pos_weight=pos_weight, reduction="none")


def compute_focal_losses(outputs, targets, gamma, _frequencies):
    """Compute focal loss (Lin et al., 2017), without class weights."""
    margins = outputs * (2 * targets - 1)
    return -F.logsigmoid(margins) * (gamma * F.logsigmoid(-margins)).exp()


def compute_asymmetric_losses(outputs, targets, gamma, _frequencies):
    """Compute asymmetric loss (Ridnik et al., 2021), with the exponent 0 for positives and `gamma` for negatives."""
    shifted = (outputs.sigmoid() - ASYMMETRIC_MARGIN).clamp_min(0)
    return -targets * F.logsigmoid(outputs) - (1 - targets) * shifted**gamma * torch.log1p(-shifted)


def compute_olm_losses(outputs, targets, alpha, frequencies, *, use_counts):
    """Compute `olm_binary_cross_entropy`, which takes the labels along axis 1."""
    counts = {"positive_counts": frequencies, "sample_count": 1} if use_counts else {}
    losses = olm_binary_cross_entropy(outputs.flatten(0, -2), targets.flatten(0, -2), alpha, reduction="none", **counts)
    return losses.view_as(outputs)


LOSSES = {
    "BCE": (compute_plain_losses, [(0, RATE_STEP ** (step / 3)) for step in (-1, 0, 1)]),
    "pos_weight": (compute_weighted_losses, [(power, 1) for power in (0.25, 0.5, 1)]),
    "focal": (compute_focal_losses, [(gamma, 1) for gamma in (0.5, 1, 2)]),
    "asymmetric": (compute_asymmetric_losses, [(gamma, 1) for gamma in (1, 2, 4)]),
    "OLM": (partial(compute_olm_losses, use_counts=False), [(alpha, 1 / alpha) for alpha in (2, 4, 8)]),
    "OLM with counts": (partial(compute_olm_losses, use_counts=True), [(alpha, 1 / alpha) for alpha in (1, 2, 4)]),
}
"""Each loss, with three pairs of its parameter and a factor on the learning rate. BCE has three times as many rates."""


class Trial(NamedTuple):
    """One setting of a loss."""

    loss: str
    parameter: float
    learning_rate: float


class Split(NamedTuple):
    """Features (images, patches, components) and 0/1 targets (images, labels)."""

    features: torch.Tensor
    targets: torch.Tensor


def read_labels(path):
    """Return a table's rows, and their 0/1 targets (images, labels)."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    if "labels" in rows[0]:
        label_sets = [set(row["labels"].split(";")) - {""} for row in rows]
    else:
        label_sets = [{name for name, value in row.items() if value == "1"} for row in rows]
    names = sorted(set().union(*label_sets))
    return rows, torch.tensor([[name in labels for name in names] for labels in label_sets]).float()


def compute_tokens(paths, size):
    """Compute the patch tokens of BLOCKS as `train` does, at `size` (height, width): (images, patches, width)."""
    backbone = load_backbone(find_pretrained(DEFAULT_BACKBONES["normal"]), size, size, True)
    pixels = np.stack([Image.open(path).convert("RGB").resize(size[::-1]) for path in paths])
    rows = backbone.compute_features(pixels, DistributedContext("cpu"), exact=False, with_tokens=True)
    depths = backbone.patch_token_depths
    block_width = backbone.patch_token_width // len(depths)
    tokens = rows[:, backbone.feature_count :].reshape(len(rows), -1, len(depths), block_width)
    return torch.from_numpy(tokens[:, :, [depths.index(block) for block in BLOCKS]]).flatten(2)


def reduce_tokens(tokens, is_training):
    """Project standardized tokens on the principal components of the training images, with unit variance."""
    sample = tokens[torch.from_numpy(is_training), ::7].flatten(0, 1).float()
    std, mean = torch.std_mean(sample, 0)
    variances, components = torch.linalg.eigh(torch.corrcoef(sample.T))
    projection = (components / variances.sqrt() / std[:, None])[:, -COMPONENT_COUNT:]
    return torch.cat([(batch.float() - mean) @ projection for batch in tokens.split(64)])


def compute_outputs(features, weights, biases):
    """Score each patch with several heads, and pool by log-mean-exp. Returns (images, heads, labels)."""
    scores = features.flatten(0, 1) @ weights.flatten(0, 1).T
    pooled = scores.view(len(features), -1, *biases.shape).logsumexp(1)
    return pooled - math.log(features.shape[1]) + biases


def train_heads(train, trials, seed):
    """Train one head per trial with Adam, on the same batches. Returns their weights and biases."""
    frequencies, label_count = train.targets.mean(0), train.targets.shape[1]

    def compute_losses(trial, outputs, targets):
        return LOSSES[trial.loss][0](outputs, targets, trial.parameter, frequencies)

    # Each head starts as the constant output that minimizes its own loss.
    grid = torch.linspace(-6, 6, 1201)[:, None].repeat(1, label_count)
    positive, negative = (
        torch.stack([compute_losses(trial, grid, torch.full_like(grid, target)) for trial in trials])
        for target in (1, 0)
    )
    initial_biases = grid[(frequencies * positive + (1 - frequencies) * negative).argmin(1), 0]
    # Under Adam, scaling a parameter scales its learning rate, so one optimizer serves all heads.
    rates = torch.tensor([trial.learning_rate for trial in trials])[:, None, None]
    parameters = torch.zeros(len(trials), label_count, train.features.shape[2] + 1, requires_grad=True)

    def get_heads():
        scaled = rates * parameters
        return scaled[..., :-1], scaled[..., -1] + initial_biases

    optimizer, generator = torch.optim.Adam([parameters], lr=1, eps=1e-12), torch.Generator().manual_seed(seed)
    orders = (torch.randperm(len(train.targets), generator=generator) for _ in range(EPOCH_COUNT))
    batches = [batch for order in orders for batch in order.tensor_split(math.ceil(len(order) / BATCH_SIZE))]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, len(batches), pct_start=0.1, cycle_momentum=False)
    head_indices = defaultdict(list)
    for index, trial in enumerate(trials):
        head_indices[trial._replace(learning_rate=0)].append(index)
    for batch in batches:
        outputs = compute_outputs(train.features[batch], *get_heads())
        targets = train.targets[batch, None].expand_as(outputs)
        losses = [compute_losses(key, outputs[:, group], targets[:, group]) for key, group in head_indices.items()]
        optimizer.zero_grad()
        torch.cat(losses, 1).mean((0, 2)).sum().backward()
        optimizer.step()
        scheduler.step()
    return [values.detach() for values in get_heads()]


def select_thresholds(targets, outputs):
    """Return each label's threshold of the highest F1."""
    thresholds = []
    for label_targets, label_outputs in zip(targets.T, outputs.T, strict=True):
        precision, recall, candidates = precision_recall_curve(label_targets, label_outputs)
        thresholds.append(candidates[(precision * recall / (precision + recall + 1e-12))[:-1].argmax()])
    return np.array(thresholds)


def score_test_split(targets, outputs, thresholds):
    """Compute METRICS, and their jackknife pseudo-values over blocks of images for the sampling variance."""
    blocks, values = np.lexsort(targets.T).argsort() % TEST_BLOCK_COUNT, {}
    for name, score, predictions in (
        ("average_precision", average_precision_score, outputs),
        ("f1", partial(f1_score, average="macro", zero_division=0), outputs >= thresholds),
    ):
        total = score(targets, predictions)
        others = np.array([score(targets[blocks != block], predictions[blocks != block]) for block in set(blocks)])
        pseudo_values = TEST_BLOCK_COUNT * total - (TEST_BLOCK_COUNT - 1) * others
        values |= {f"test_{name}": f"{total:.5f}", f"test_{name}_blocks": " ".join(map("{:.4f}".format, pseudo_values))}
    return values


def compare_losses(train, test, folds, centre_rate):
    """Tune every loss, and yield one row per trial and seed.

    Where any loss's best learning rate is on an edge of its grid, the grids of all losses are extended on that side.
    """
    scores, heads, steps, new_steps = defaultdict(list), defaultdict(list), {}, {-1, 0, 1}
    while new_steps:
        new_trials = {
            Trial(loss, parameter, float(f"{centre_rate * factor * RATE_STEP**step:.3g}")): step
            for (loss, (_, settings)), step in product(LOSSES.items(), sorted(new_steps))
            for parameter, factor in settings
        }
        steps |= new_trials
        for seed, (fitted, held_out) in enumerate(folds):
            weights, biases = train_heads(Split(*(values[fitted] for values in train)), list(new_trials), seed)
            outputs = compute_outputs(train.features[held_out], weights, biases).numpy()
            for index, trial in enumerate(new_trials):
                scores[trial].append(average_precision_score(train.targets[held_out].numpy(), outputs[:, index]))
                heads[trial].append((weights[index, None], biases[index, None], outputs[:, index]))
        ranked = sorted(scores, key=lambda trial: np.mean(scores[trial]))
        best_trials = {trial.loss: trial for trial in ranked}.values()
        outer_steps = {steps[trial] + move for trial in best_trials for move in (-1, 1)} - set(steps.values())
        new_steps = {step for step in outer_steps if abs(step) <= 1 + MAX_WIDENING}
    for trial, (seed, (_, held_out)) in product(scores, enumerate(folds)):
        row = trial._asdict() | {"seed": seed, "validation_average_precision": f"{scores[trial][seed]:.5f}"}
        if trial in best_trials:
            weights, biases, validation_outputs = heads[trial][seed]
            thresholds = select_thresholds(train.targets[held_out].numpy(), validation_outputs)
            outputs = compute_outputs(test.features, weights, biases)[:, 0].numpy()
            row["bracketed"] = min(steps.values()) < steps[trial] < max(steps.values())
            row |= score_test_split(test.targets.numpy(), outputs, thresholds)
        yield row


def compare_on_set(table_path, cache_path):
    """Yield the rows of both heads on one data set. The reduced tokens are cached in `cache_path`."""
    rows, targets = read_labels(table_path)
    is_training = np.array([row["split"] == "train" for row in rows])
    if not cache_path.exists():
        tokens = compute_tokens([table_path.parent / row["image"] for row in rows], INPUT_SIZES[table_path.parent.name])
        np.save(cache_path, reduce_tokens(tokens, is_training).half())
    tokens = torch.from_numpy(np.load(cache_path)).float()
    means = tokens.mean(1, keepdim=True)
    means = (means - means[is_training].mean(0)) / means[is_training].std(0)
    groups = np.array([row.get("board", row["image"]) for row in rows])[is_training]
    rarest_labels = F.pad(targets[is_training] / targets[is_training].sum(0), (1, 0)).argmax(1).numpy()
    folds = list(StratifiedGroupKFold(SEED_COUNT).split(groups, rarest_labels, groups))
    for head, features in (("patches", tokens), ("mean", means)):
        train, test = (Split(features[mask], targets[mask]) for mask in (is_training, ~is_training))
        for row in compare_losses(train, test, folds, CENTRE_RATES[head]):
            yield {"task": table_path.parent.name, "head": head} | row


def get_samples(rows, metric):
    """Return a test metric of one loss by seed and by block."""
    blocks = np.array([row[f"test_{metric}_blocks"].split() for row in rows], float)
    return Samples(np.array([row[f"test_{metric}"] for row in rows], float), blocks.mean(0))


def build_tables():
    """Build one table per head from the rows in ROWS_PATH."""
    arms = defaultdict(list)
    with ROWS_PATH.open(newline="") as file:
        for row in csv.DictReader(file):
            arms[row["head"], row["task"], row["loss"]].append(row)
    chosen = {key: [row for row in rows if row["bracketed"]] for key, rows in arms.items()}
    header = ["Task", "Loss", "Parameter", "Rate", "Trials"]
    header += [title for name in METRICS.values() for title in (name, "Against BCE")]
    tables = {head: Table(head, header, []) for head in CENTRE_RATES}
    for (head, task, loss), rows in chosen.items():
        cells = [task, loss, rows[0]["parameter"] * (loss != "BCE")]
        cells += [rows[0]["learning_rate"] + " †" * (rows[0]["bracketed"] == "False")]
        cells += [str(len(arms[head, task, loss]) // len(rows))]
        for metric in METRICS:
            samples = get_samples(rows, metric)
            differences = subtract_samples(samples, get_samples(chosen[head, task, "BCE"], metric))
            difference = format_difference(differences, len(LABEL_TABLES) * (len(LOSSES) - 1), ("better", "worse"))
            cells += [f"{100 * samples.by_seed.mean():.1f}", difference * (loss != "BCE")]
        tables[head].rows.append(cells)
    return list(tables.values())


def run_benchmark():
    """Run the comparison, write its rows, and print its tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains circuit-boards and coffee-leaf")
    parser.add_argument("--cache", type=Path, required=True, help="the directory for the features")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    rows = [
        row
        for name, file_name in LABEL_TABLES.items()
        for row in compare_on_set(arguments.data / name / file_name, arguments.cache / f"{name}.npy")
    ]
    ROWS_PATH.parent.mkdir(exist_ok=True)
    with ROWS_PATH.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(max(rows, key=len)))
        writer.writeheader()
        writer.writerows(rows)
    print(*map(format_markdown, build_tables()), sep="\n")


if __name__ == "__main__":
    run_benchmark()
