"""An expert's script: DINOv2's class token under a tuned logistic regression.

python probe.py train DIRECTORY IMAGE_SIZE HEAD.npz
python probe.py predict DIRECTORY_OR_FILE IMAGE_SIZE HEAD.npz > labels.csv
"""

import csv
import sys
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader


def load_batch(paths, image_size):
    images = [Image.open(path).convert("RGB").resize((image_size, image_size)) for path in paths]
    return torch.from_numpy(np.stack(images))


def extract_features(paths, image_size):
    """On a GPU, use half precision, larger batches and a loader with several workers."""
    is_cuda = torch.cuda.is_available()
    device = "cuda" if is_cuda else "cpu"
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=image_size)
    model.to(device).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key], device=device).view(3, 1, 1) for key in ("mean", "std"))
    loader = DataLoader(
        paths,
        batch_size=64 if is_cuda else 16,
        collate_fn=partial(load_batch, image_size=image_size),
        num_workers=8 * is_cuda,
        multiprocessing_context="fork" if is_cuda else None,
        pin_memory=is_cuda,
    )
    with torch.inference_mode(), torch.autocast(device, torch.float16, enabled=is_cuda):
        batches = [model((batch.to(device).permute(0, 3, 1, 2) / 255 - mean) / std) for batch in loader]
    return torch.cat(batches).float().cpu().numpy()


def train_probe(paths, image_size, head_path):
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    inputs = extract_features(paths, image_size)
    scaler = StandardScaler().fit(inputs)
    regression = LogisticRegression(class_weight="balanced", max_iter=300)
    search = GridSearchCV(regression, {"alpha": [1000, 100, 10, 1]}, cv=3, scoring="balanced_accuracy")
    with threadpool_limits(1):
        best = search.fit(scaler.transform(inputs), [path.parent.name for path in paths]).best_estimator_
    weight = best.coef_ / scaler.scale_
    np.savez(head_path, weight=weight, bias=best.intercept_ - weight @ scaler.mean_, classes=best.classes_)


def predict_labels(paths, image_size, head_path):
    saved = np.load(head_path)
    scores = extract_features(paths, image_size) @ saved["weight"].T + saved["bias"]
    class_indices = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)
    csv.writer(sys.stdout).writerows([("path", "label"), *zip(paths, saved["classes"][class_indices], strict=True)])


if __name__ == "__main__":
    action, source, image_size, head_path = sys.argv[1:]
    files = sorted(Path(source).glob("*/*.*")) or [Path(source)]
    {"train": train_probe, "predict": predict_labels}[action](files, int(image_size), head_path)
