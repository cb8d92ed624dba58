"""The labelling loop beside its peers: choosing images, finding wrong labels, and noticing unknown classes.

python benchmarks/labelling.py DATA_DIRECTORY FEATURE_DIRECTORY [suggest] [errors] [novelty]
python benchmarks/labelling.py DATA_DIRECTORY --retrain SET

Every method gets the same features, DINOv2-small's class token and mean patch token, and the same head, that of the
frozen mode at one α. Features are computed once, into FEATURE_DIRECTORY. The rare classes are the rarest third.
"""

import shutil
import sys
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from timing import run_tailwise

from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig
from tailwise.curation.corrections import Correction, write_corrections
from tailwise.curation.label_errors import compute_label_error_scores
from tailwise.curation.selection_bias import fit_class_mix_and_calibration
from tailwise.curation.suggestions import Candidates, LabelledSet, iter_ranked_images
from tailwise.data.dataset import decode_dataset
from tailwise.data.readers.registry import read_source
from tailwise.evaluation import novelty
from tailwise.models.backbones.base import FeatureView
from tailwise.models.backbones.registry import load_backbone
from tailwise.models.devices import DistributedContext
from tailwise.models.names import DEFAULT_BACKBONES
from tailwise.models.weights import find_pretrained
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.linear_probe.features import FeatureExtractor
from tailwise.training.linear_probe.head import fit_head
from tailwise.training.linear_probe.trainer import LinearProbeTrainer
from tailwise.training.linear_probe.transform import fit_feature_transform
from tailwise.training.registry import select_stored_size
from tailwise.utils.terminal import suppress_logging

IMAGE_SIZES = {"clothing": None, "infrared-solar": 74, "cifar100-lt": 84}
MAX_TEST_IMAGES_PER_CLASS = {"cifar100-lt": 30}
SEEDS = range(5)
ALPHA = 4.5
ROUND_COUNT, LABELS_PER_ROUND = 4, 100
RANDOM_LABEL_COUNTS = (400, 800, 1600, 2400)
FLIPPED_SHARE = 0.05
RUNTIME = RuntimeOptions(context=DistributedContext("cpu", join_job=False))


def load_features(data_directory, feature_directory, name, split):
    """Return the features and class indices of one split."""
    if not (path := Path(feature_directory, f"{name}-{split}.npz")).exists():
        image_set = read_source(Path(data_directory, name), ReaderOptions())
        config, classes = TrainConfig(mode="frozen", image_size=IMAGE_SIZES[name]), image_set.classes
        dataset = decode_dataset(image_set, lambda size: select_stored_size(config, size))
        labels = MULTICLASS.encode_targets(dataset.samples, classes)
        rows = np.flatnonzero([sample.split == split for sample in dataset.samples])
        max_count = MAX_TEST_IMAGES_PER_CLASS.get(name) if split == "test" else None
        rows = np.sort(np.concatenate([rows[labels[rows] == index][:max_count] for index in range(len(classes))]))
        pretrained = find_pretrained(DEFAULT_BACKBONES["normal"])
        input_size = LinearProbeTrainer.select_input_size(config, dataset.typical_size)
        backbone = load_backbone(pretrained, dataset.pixels.shape[1:3], input_size, True)
        examples = Examples(dataset.pixels, dataset.pixel_indices[rows], labels[rows], rows, len(classes))
        features = FeatureExtractor(backbone, pretrained, RUNTIME).extract_features(examples)[0].inputs
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, features=features[:, backbone.last_layer_columns], labels=labels[rows])
    with np.load(path) as arrays:
        return arrays["features"].astype(np.float32), arrays["labels"]


def get_embeddings(features):
    return novelty.l2_normalize(features[:, : features.shape[1] // 2])


def find_rare_classes(labels):
    return np.bincount(labels).argsort(kind="stable")[: (labels.max() + 1) // 3]


class Model:
    """A head with the calibration and novelty score that `train` fits. Rows from `sampled_count` on were chosen."""

    def __init__(self, features, labels, seed, sampled_count=None):
        rows = np.arange(len(labels))
        examples = Examples(features, rows, labels, rows, labels.max() + 1)
        with suppress_logging():
            views = {"all": FeatureView(slice(0, features.shape[1]))}
            transform, projected = fit_feature_transform(examples, views, seed, RUNTIME.context.device)
            data = TrainingData(train=projected, task=MULTICLASS, seed=seed)
            plan = LinearProbeTrainer.create_plan(TrainConfig(alpha=ALPHA, seed=seed), data)
            fitted = fit_head(data, transform, plan, RUNTIME)
        self.head, self.counts = fitted.head.compose_with(transform), examples.class_counts
        is_added, held_out = rows >= (sampled_count or len(rows)), transform.folds.validated_indices
        held_out, logits = held_out[~is_added[held_out]], fitted.training_logits
        self.frequencies, self.calibration = fit_class_mix_and_calibration(
            MULTICLASS, labels, is_added, logits[held_out], labels[held_out], self.counts, plan.method.residual_prior
        )
        self.out_of_fold_logits = self.calibration.compute_calibrated_logits(logits, self.counts)
        reference_rows, self.log_prior = novelty.select_reference_indices(labels, seed), np.log(self.frequencies)
        self.references = get_embeddings(features[reference_rows])
        groups = held_out, reference_rows
        distances = novelty.compute_novelty(get_embeddings(features[held_out]), self.references, groups)
        entropy_terms = novelty.compute_entropy_term(self.out_of_fold_logits[held_out], self.log_prior)
        self.entropy_weight = novelty.fit_entropy_weight(distances, entropy_terms)
        self.held_out_novelty = distances + self.entropy_weight * entropy_terms

    def compute_logits(self, features):
        return self.calibration.compute_calibrated_logits(self.head.compute_logits(features), self.counts)

    def compute_probabilities(self, features):
        return MULTICLASS.compute_probabilities(self.compute_logits(features), self.log_prior)

    def compute_distances(self, features):
        return novelty.compute_novelty(get_embeddings(features), self.references)

    def compute_novelty(self, features):
        entropy_terms = novelty.compute_entropy_term(self.compute_logits(features), self.log_prior)
        return self.compute_distances(features) + self.entropy_weight * entropy_terms

    def compute_score(self, features, labels):
        return 100 * MULTICLASS.compute_validation_score(labels, self.compute_logits(features))


def choose_images(method, model, features):
    if method == "suggest":
        candidates = Candidates(
            logits=model.compute_logits(features),
            embeddings=get_embeddings(features),
            novelty=model.compute_novelty(features),
            groups=np.arange(len(features)),
        )
        labelled = LabelledSet(
            task=MULTICLASS,
            class_counts=model.counts,
            frequencies=model.frequencies,
            held_out_novelty=model.held_out_novelty,
        )
        return [image.image_index for image in islice(iter_ranked_images(candidates, labelled), LABELS_PER_ROUND)]
    ordered = np.sort(model.compute_probabilities(features), 1)
    certainty = (ordered * np.log(ordered + 1e-30)).sum(1) if method == "entropy" else ordered[:, -1] - ordered[:, -2]
    return certainty.argsort()[:LABELS_PER_ROUND]


def measure_suggestions(train, test, seed):
    """Start from 300 random labels, or 10 per class if that is more, with at least two of each class."""
    (features, labels), results = train, {}
    order, class_count = np.random.default_rng(seed).permutation(len(labels)), labels.max() + 1
    is_required = np.isin(order, [order[labels[order] == index][:2] for index in range(class_count)])
    order, start_count = np.append(order[is_required], order[~is_required]), max(300, 10 * class_count)
    is_rare = np.isin(labels, find_rare_classes(labels))
    first_model = Model(features[order[:start_count]], labels[order[:start_count]], seed)
    results["accuracy, at the start"] = first_model.compute_score(*test)
    for method in ("suggest", "entropy", "margin"):
        model, (rows, pool) = first_model, np.split(order, [start_count])
        for _ in range(ROUND_COUNT):
            chosen = choose_images(method, model, features[pool])
            rows, pool = np.append(rows, pool[chosen]), np.delete(pool, chosen)
            model = Model(features[rows], labels[rows], seed, start_count)
        results[f"rare images, {method}"] = is_rare[rows[start_count:]].sum()
        results[f"accuracy, {method}"] = model.compute_score(*test)
    results["accuracy, suggest minus margin"] = results["accuracy, suggest"] - results["accuracy, margin"]
    results["rare images, random"] = is_rare[order[start_count:][: RANDOM_LABEL_COUNTS[0]]].sum()
    results["rare images, in the pool"] = is_rare[order[start_count:]].sum()
    for count in RANDOM_LABEL_COUNTS:
        rows = order[: start_count + count]
        results[f"accuracy, random {count}"] = Model(features[rows], labels[rows], seed).compute_score(*test)
    return results


def measure_label_errors(train, _, seed):
    """Compare cleanlab's list with Tailwise's, whole and cut to the number of flipped labels."""
    from cleanlab.filter import find_label_issues

    (features, labels), generator, results = train, np.random.default_rng(seed), {}
    is_flipped, class_count = generator.random(len(labels)) < FLIPPED_SHARE, labels.max() + 1
    noisy = np.where(is_flipped, (labels + generator.integers(1, class_count, len(labels))) % class_count, labels)
    model, is_right_and_rare = Model(features, noisy, seed), np.isin(labels, find_rare_classes(labels)) & ~is_flipped
    logits = model.out_of_fold_logits
    scores = compute_label_error_scores(MULTICLASS, logits, noisy, np.arange(len(labels)), get_embeddings(features))
    ranking = (-scores).argsort(kind="stable")
    ranking = ranking[(logits.argmax(1) != noisy)[ranking]]  # mistakes.csv lists misclassified images alone.
    probabilities = MULTICLASS.compute_probabilities(logits, model.log_prior)
    issues = find_label_issues(noisy, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1)
    for cut, length in (("as many as flipped", is_flipped.sum()), ("as many as cleanlab lists", len(issues))):
        results[f"{cut}: rows"] = length
        for method, rows in (("tailwise", ranking[:length]), ("cleanlab", issues[:length])):
            results[f"{cut}: precision, {method}"] = 100 * is_flipped[rows].mean()
            results[f"{cut}: right rare labels accused, {method}"] = is_right_and_rare[rows].sum()
    return results


def measure_novelty(train, test, seed):
    """Train without a sixth of the classes, and tell their test images from the others."""
    (features, labels), (test_features, test_labels) = train, test
    unknown_classes = np.random.default_rng(seed).permutation(labels.max() + 1)[: round((labels.max() + 1) / 6)]
    is_known = ~np.isin(labels, unknown_classes)
    model = Model(features[is_known], np.unique(labels[is_known], return_inverse=True)[1], seed)
    scores = {
        "novelty": model.compute_novelty(test_features),
        "top probability": -model.compute_probabilities(test_features).max(1),
        "distance alone": model.compute_distances(test_features),
    }
    is_unknown = np.isin(test_labels, unknown_classes)
    return {f"AUROC, {name}": 100 * roc_auc_score(is_unknown, values) for name, values in scores.items()}


def measure_retraining(source):
    """Time a first run on class directories with an empty cache, and a retrain with 50 new images and 50 new labels."""
    with tempfile.TemporaryDirectory() as directory:
        root, generator = Path(directory), np.random.default_rng(0)
        data, paths = shutil.copytree(source / "train", root / "data"), sorted(source.glob("test/*/*"))
        rows = [Correction(str(path.absolute()), path.parent.name) for path in generator.choice(paths, 50, False)]
        classes, paths = sorted(path.name for path in data.iterdir()), sorted(data.glob("*/*"))
        for path in generator.choice(paths, 50, False):
            rows.append(Correction(str(path), classes[classes.index(path.parent.name) - 1]))
        write_corrections(root / "fixes.csv", rows)
        first = run_tailwise("train", data, "--mode", "frozen", "--out", root / "first", cache=root / "cache")
        options = ("--like", root / "first", "--corrections", root / "fixes.csv", "--out", root / "second")
        second = run_tailwise("train", data, *options, cache=root / "cache")
    print(f"{source.name}: {first.seconds:.1f} s, then {second.seconds:.1f} s: {second.seconds / first.seconds:.1%}")


def main(data_directory, feature_directory, *parts):
    if feature_directory == "--retrain":
        return measure_retraining(Path(data_directory, *parts))
    measurements = {"suggest": measure_suggestions, "errors": measure_label_errors, "novelty": measure_novelty}
    for part in parts or measurements:
        cells = defaultdict(list)
        for name in IMAGE_SIZES:
            train, test = (load_features(data_directory, feature_directory, name, split) for split in ("train", "test"))
            results = [measurements[part](train, test, seed) for seed in SEEDS]
            for key in results[0]:
                values = [result[key] for result in results]
                cells[key].append(f"{np.mean(values):.1f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.1f}")
        rows = [[f"{part}: mean ± standard error", *IMAGE_SIZES], ["---"] * (len(IMAGE_SIZES) + 1)]
        print(
            *(f"| {' | '.join(row)} |" for row in rows + [[key, *row] for key, row in cells.items()]),
            "",
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
