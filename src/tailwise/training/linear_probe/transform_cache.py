"""Caching the feature transform, which depends on the features and the labels, but not on α or the method."""

import json
from dataclasses import replace

import numpy as np
import torch

from tailwise.data import cache
from tailwise.data.near_duplicates.embeddings import merge_groups_by_embeddings
from tailwise.models.backbones.base import Backbone
from tailwise.training.examples import Examples
from tailwise.training.linear_probe.folds import Folds
from tailwise.training.linear_probe.projection import Projection
from tailwise.training.linear_probe.transform import FeatureTransform, fit_feature_transform


def load_or_fit_transform(
    features: Examples, features_key: str, backbone: Backbone, seed: int, device: torch.device
) -> tuple[FeatureTransform, Examples]:
    """Return `fit_feature_transform`, with repeated shots in one group. `features_key` identifies the extractor."""
    embeddings = features.inputs[:, backbone.last_layer_columns]

    def fit_transform() -> dict[str, np.ndarray]:
        # Repeated shots of one object must share a fold, and only embeddings can match them.
        groups = merge_groups_by_embeddings(embeddings, features.strata, features.groups)
        transform, train = fit_feature_transform(replace(features, groups=groups), backbone.views, seed, device)
        return _encode_transform(transform) | {"inputs": train.inputs, "groups": groups}

    content = [array.tobytes() for array in (embeddings, features.labels, features.groups)]
    arrays = cache.load_or_compute(("transform", features_key, features.class_count, seed, *content), fit_transform)
    return _decode_transform(arrays, device), replace(
        features.replace_inputs(arrays["inputs"]), groups=arrays["groups"]
    )


def _encode_transform(transform: FeatureTransform) -> dict[str, np.ndarray]:
    values = {name: getattr(transform, name) for name in ("feature_count", "view_weights", "view_losses")}
    arrays = {"values": np.frombuffer(json.dumps(values).encode(), np.uint8), "gains": transform.gains}
    for index, projection in enumerate(transform.projections):
        arrays |= {f"{name}.{index}": tensor.cpu().numpy() for name, tensor in vars(projection).items()}
    return arrays | vars(transform.folds)


def _decode_transform(arrays: dict[str, np.ndarray], device: torch.device) -> FeatureTransform:
    projections = [
        Projection(
            *(torch.tensor(arrays[f"{name}.{index}"], device=device) for name in ("columns", "mean", "components"))
        )
        for index in range(sum(name.startswith("mean.") for name in arrays))
    ]
    folds = Folds(arrays["indices"], arrays["assignments"], arrays["sample_weights"])
    values = json.loads(arrays["values"].tobytes())
    return FeatureTransform(projections=projections, gains=arrays["gains"], folds=folds, **values)
