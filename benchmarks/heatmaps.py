"""Whether a frozen run's heat maps are faithful, where they point, and what they cost.

python benchmarks/heatmaps.py RUN TABLE.csv [--boxes BOXES.csv] [--shuffled-run RUN]

TABLE is the run's multi-label table, of which the test rows are used. With boxes, the maps' peaks are compared with
those of pytorch-grad-cam's Grad-CAM, and with those of a run that was trained on shuffled labels.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from multilabel import read_splits
from PIL import Image
from safetensors.numpy import load

import tailwise
from tailwise.artifacts.run_directory import WEIGHTS
from tailwise.models.description import BackboneDescription, ProbeDescription
from tailwise.models.probe import compute_patch_log_odds, load_probe

DELETION_PAIR_COUNT = 100
TIMED_IMAGE_COUNT = 60
GRAD_CAM_BLOCKS = (5, 8, 11)


def measure_deletion(classifier, paths, class_indices, heatmaps):
    """Return the mean probability of the label: as it is, without the hottest tenth, and without a random tenth."""
    random, results = np.random.default_rng(0), []
    images = [np.array(Image.open(path).convert("RGB")) for path in paths]
    for maps in (None, heatmaps, random.random(heatmaps.shape)):
        hidden = [hide_hottest_tenth(*pair) for pair in zip(images, maps, strict=True)] if maps is not None else images
        results.append(classifier.predict_proba(hidden)[np.arange(len(paths)), class_indices].mean())
    return results


def hide_hottest_tenth(image, heatmap):
    mask = Image.fromarray(heatmap >= np.quantile(heatmap, 0.9)).resize(image.shape[1::-1], Image.Resampling.NEAREST)
    return np.where(np.array(mask)[..., None], image.mean((0, 1)).astype(np.uint8), image)


def compute_hit_rate(heatmaps, box_sets):
    """Return the fraction of maps whose peak patch touches, or is next to one that touches, a box in [0, 1]²."""
    hits = []
    for heatmap, boxes in zip(heatmaps, box_sets, strict=True):
        peak = np.array(np.unravel_index(heatmap.argmax(), heatmap.shape))[::-1]
        first, last = (np.floor(corners * heatmap.shape[::-1]) for corners in (boxes[:, :2], boxes[:, 2:] - 1e-9))
        hits.append(((first - 1 <= peak) & (peak <= last + 1)).all(1).any())
    return 100 * np.mean(hits)


class ProbeModule(torch.nn.Module):
    """The run's backbone and heads in PyTorch, without token merging, so that Grad-CAM can differentiate them."""

    def __init__(self, classifier):
        super().__init__()
        settings = classifier.manifest.settings["description"]
        backbone = {
            key: tuple(value) if isinstance(value, list) else value for key, value in settings["backbone"].items()
        }
        description = ProbeDescription(**settings | {"backbone": BackboneDescription(**backbone)})
        self.backbone, self.head = load_probe(description, load(classifier.read_file(WEIGHTS)))
        self.prepare, self.extractor = self.backbone._module

    def forward(self, images):
        (features, tokens), head = self.extractor(images)[:2], self.head
        logits = (features - torch.tensor(head.centre)) @ torch.tensor(head.weight)
        if patch_head := head.patch_head:
            scores = compute_patch_log_odds(tokens, torch.tensor(patch_head.weight), torch.tensor(patch_head.bias))
            logits = logits + float(patch_head.scale) * scores.logsumexp(1)
        return logits


def compute_grad_cam(classifier, paths, class_indices):
    """Return Grad-CAM's maps (blocks, images, rows, columns), at the layer that its authors advise for a ViT."""
    from pytorch_grad_cam import GradCAM
    from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

    module = ProbeModule(classifier).eval()
    size, grid_size = classifier.manifest.preprocessing.size, module.backbone.grid_size
    layers, maps = [module.extractor.transformer.blocks[index].norm1 for index in GRAD_CAM_BLOCKS], []
    with GradCAM(module, layers, lambda tokens: tokens[:, 1:].unflatten(1, grid_size).permute(0, 3, 1, 2)) as method:
        method.get_target_width_height = lambda images: grid_size[::-1]
        method.aggregate_multi_layers = lambda layer_maps: np.concatenate(layer_maps, 1)
        for path, index in zip(paths, class_indices, strict=True):
            pixels = np.array(Image.open(path).convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))
            maps.append(method(module.prepare(torch.tensor(pixels[None])), [ClassifierOutputTarget(index)])[0])
    return np.stack(maps, 1)


def measure_overhead(classifier, paths):
    """Return the time of predictions with heat maps, relative to that without, as the best of three alternations."""
    seconds = {False: [], True: []}
    for with_heatmaps in (False, True) * 3:
        start = time.perf_counter()
        list(classifier.predictions(paths, with_heatmaps=with_heatmaps))
        seconds[with_heatmaps].append(time.perf_counter() - start)
    return min(seconds[True]) / min(seconds[False])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--boxes", type=Path)
    parser.add_argument("--shuffled-run", type=Path)
    options = parser.parse_args()
    classifier, targets = tailwise.load(options.run), read_splits(options.table)["test"][1]
    targets = targets[targets[classifier.classes].any(axis=1)]
    print(
        f"time with heat maps: {measure_overhead(classifier, list(targets['image'][:TIMED_IMAGE_COUNT])):.2f}x",
        flush=True,
    )
    rows, class_indices = np.nonzero(targets[classifier.classes].to_numpy())
    paths = targets["image"].to_numpy()[rows]
    heatmaps = classifier.compute_heatmaps(list(targets["image"]))[rows, class_indices]
    sample = np.random.default_rng(0).permutation(len(rows))[:DELETION_PAIR_COUNT]
    scores = measure_deletion(classifier, paths[sample], class_indices[sample], heatmaps[sample])
    print(
        "probability: {:.3f}, without the hottest tenth {:.3f}, without a random tenth {:.3f}".format(*scores),
        flush=True,
    )
    if options.boxes:
        boxes = pd.read_csv(options.boxes)
        boxes["image"] = [str(options.boxes.parent.absolute() / name) for name in boxes["image"]]
        boxes = boxes.groupby(["image", "label"])[["xmin", "ymin", "xmax", "ymax"]]
        box_sets = [
            boxes.get_group((path, classifier.classes[index])).to_numpy() / (Image.open(path).size * 2)
            for path, index in zip(paths, class_indices, strict=True)
        ]
        systems = {"tailwise": heatmaps, "random": np.random.default_rng(0).random(heatmaps.shape)}
        if options.shuffled_run:
            shuffled = tailwise.load(options.shuffled_run)
            systems["shuffled labels"] = shuffled.compute_heatmaps(list(targets["image"]))[rows, class_indices]
        grad_cam_maps = compute_grad_cam(classifier, paths, class_indices)
        systems |= {
            f"Grad-CAM, block {index + 1}": maps for index, maps in zip(GRAD_CAM_BLOCKS, grad_cam_maps, strict=True)
        }
        for name, maps in systems.items():
            print(f"{name:20} peak within one patch of a box: {compute_hit_rate(maps, box_sets):.1f}% of {len(maps)}")
