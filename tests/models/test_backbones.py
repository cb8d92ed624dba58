"""Backbone selection, and the agreement of each backbone's numeric paths."""

import math
import shutil

import numpy as np
import pytest
import torch
from helpers import load_photo
from onnx import TensorProto
from training_helpers import DINOV2_SMALL, create_photo_crops, run_graph, save_timm_model

from tailwise.models.backbones.registry import load_backbone, select_backbone_family, select_backbone_input_size
from tailwise.models.backbones.vision_transformer import VisionTransformerBackbone
from tailwise.models.devices import DistributedContext
from tailwise.models.graph import GraphBuilder
from tailwise.models.names import PINNED_REVISIONS
from tailwise.models.weights import find_pretrained

CONTEXT = DistributedContext("cpu")
TINY_TRANSFORMER = {"depth": 2, "embed_dim": 32, "num_heads": 2}


def compute_graph_features(backbone, pixels, int8=False):
    graph = GraphBuilder("test")
    outputs = {backbone.add_to_graph(graph, "pixels", int8).features: (TensorProto.FLOAT, [backbone.feature_count])}
    return torch.tensor(run_graph(graph.build_model(pixels.shape[1:3], outputs), pixels)[0])


def compute_patch_tokens(backbone, pixels):
    rows = backbone.compute_features(pixels, CONTEXT, exact=True, with_tokens=True)
    return rows[:, backbone.feature_count :].reshape(len(pixels), -1, backbone.patch_token_width)


def compute_timm_features(backbone, pixels):
    reference = VisionTransformerBackbone(backbone.description, backbone.weights)
    return torch.tensor(reference.compute_features(pixels, CONTEXT, exact=True))


@pytest.mark.parametrize(
    ("width", "size"),
    [("small", (70, 98)), ("small", (196, 294)), pytest.param("base", (70, 98), marks=pytest.mark.slow)],
)
def test_dinov2_graph_gives_timms_features(width, size, download_weights):
    backbone = load_backbone(download_weights(f"vit_{width}_patch14_dinov2.lvd142m"), (64, 96), size)
    pixels = np.array(load_photo())[None]
    expected = compute_timm_features(backbone, pixels)
    reference = VisionTransformerBackbone(backbone.description, backbone.weights)
    np.testing.assert_allclose(*(compute_patch_tokens(model, pixels) for model in (backbone, reference)), atol=0.02)
    assert backbone.description.family == "dinov2" and backbone.has_int8_graph
    for int8, min_similarity in ((False, 0.9999), (True, 0.98)):
        assert torch.cosine_similarity(compute_graph_features(backbone, pixels, int8), expected) > min_similarity


def test_token_merging_preserves_features_and_keeps_images_independent(download_weights):
    size = (168, 168)
    backbone = load_backbone(download_weights(DINOV2_SMALL), size, size, allow_token_merging=True)
    assert backbone.description.token_merging and not backbone.has_int8_graph
    pixels = np.stack([*create_photo_crops(4, 168, 0), load_photo().resize(size), np.full((*size, 3), 255, np.uint8)])
    merged = compute_graph_features(backbone, pixels)
    np.testing.assert_allclose(backbone.compute_features(pixels, CONTEXT, exact=True), merged, atol=1e-3)
    unmerged = compute_timm_features(backbone, pixels)
    for actual in (merged, torch.tensor(backbone.compute_features(pixels, CONTEXT, exact=False))):
        assert 0.93 < torch.cosine_similarity(actual - unmerged.mean(0), unmerged - unmerged.mean(0)).mean() < 0.9999


@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [
        ("vit_small_patch14_reg4_dinov2", TINY_TRANSFORMER),
        ("vit_base_patch16_siglip_224", TINY_TRANSFORMER),
        ("deit_tiny_distilled_patch16_224", TINY_TRANSFORMER),
        ("beit_base_patch16_224", TINY_TRANSFORMER),
        ("eva02_tiny_patch14_224", TINY_TRANSFORMER),
    ],
)
def test_any_vision_transformer_has_features_from_many_layers(architecture, model_args, tmp_path):
    model = find_pretrained(save_timm_model(tmp_path, architecture, **model_args | {"depth": 4}))
    pixels = create_photo_crops(2, 40, 0)
    backbone = load_backbone(model, (40, 40), select_backbone_input_size(model, (40, 40), None))
    features = backbone.compute_features(pixels, CONTEXT, exact=True)
    assert len(backbone.views) == 5 and np.isfinite(features).all()
    assert features.shape == (2, max(view.columns.stop for view in backbone.views.values()))
    tokens = compute_patch_tokens(backbone, pixels)
    assert tokens.shape == (2, math.prod(backbone.grid_size), 64)
    assert not np.array_equal(tokens[..., :32], tokens[..., -32:])


def test_registers_are_excluded_from_patch_features_and_export(tmp_path):
    model = find_pretrained(save_timm_model(tmp_path, "vit_small_patch14_reg4_dinov2", **TINY_TRANSFORMER))
    backbone, pixels = load_backbone(model, (42, 42), (42, 42)), create_photo_crops(2, 42, 0)
    features = backbone.compute_features(pixels, CONTEXT, exact=True)
    assert compute_patch_tokens(backbone, pixels).shape[1] == 9
    np.testing.assert_allclose(features[:, 32:64], compute_patch_tokens(backbone, pixels)[..., -32:].mean(1), atol=1e-4)
    np.testing.assert_allclose(compute_graph_features(backbone, pixels), features, atol=1e-4)


def test_the_family_depends_on_the_weights_and_not_on_the_name(download_weights, tmp_path):
    source = download_weights(DINOV2_SMALL).directory
    (tmp_path / "renamed").mkdir()
    shutil.copy(source / "model.safetensors", tmp_path / "renamed")
    (tmp_path / "renamed" / "config.json").write_text((source / "config.json").read_text().replace("dinov2", "224"))
    altered = save_timm_model(tmp_path / "altered", "vit_small_patch14_dinov2", **TINY_TRANSFORMER)
    convolutional = save_timm_model(tmp_path / "vit_dinov2", "test_resnet")
    families = [
        select_backbone_family(find_pretrained(str(path))) for path in (tmp_path / "renamed", altered, convolutional)
    ]
    assert families == ["dinov2", "vision_transformer", "timm"]


def test_default_weights_are_requested_at_their_pinned_revision(monkeypatch, tmp_path):
    import huggingface_hub

    directory, revisions = save_timm_model(tmp_path, "test_resnet"), set()

    def load_from_cache(repository, filename, revision):
        revisions.add(revision)
        return f"{directory}/{filename}"

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", load_from_cache)
    find_pretrained(DINOV2_SMALL)
    assert revisions == {PINNED_REVISIONS[DINOV2_SMALL]}
