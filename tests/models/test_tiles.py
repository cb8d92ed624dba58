"""DINOv2 on tiles."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from training_helpers import DINOV2_SMALL, create_photo_crops, requires_cuda, run_graph

from tailwise.export.probe_graph import build_probe_graph
from tailwise.models.backbones.registry import load_backbone, select_backbone_family, select_backbone_input_size
from tailwise.models.backbones.timm_model import TimmBackbone
from tailwise.models.backbones.vision_transformer import EARLY_VIEW
from tailwise.models.devices import DistributedContext
from tailwise.models.probe import ProbeHead

CONTEXT = DistributedContext("cpu")
SIZE = (3 * 196, 3 * 252)


@pytest.fixture(scope="module")
def pretrained(download_weights):
    return download_weights(DINOV2_SMALL)


@pytest.fixture(scope="module")
def backbone(pretrained):
    return load_backbone(pretrained, SIZE, SIZE, allow_token_merging=True)


@pytest.fixture(scope="module")
def pixels():
    """A photo, and the same with a spot on the patch in row 17 and column 40."""
    images = np.array([Image.fromarray(create_photo_crops(1, 100, 0)[0]).resize(SIZE[::-1])] * 2)
    images[1, 17 * 14 + 4 : 17 * 14 + 10, 40 * 14 + 4 : 40 * 14 + 10] = (255, 0, 255)
    return images


@pytest.fixture(scope="module")
def rows(backbone, pixels):
    return backbone.compute_features(pixels, CONTEXT, exact=True, with_tokens=True)


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(400, 2048))
def test_a_large_size_is_a_whole_number_of_tiles(pretrained, height, width, image_size):
    size = select_backbone_input_size(pretrained, (height, width), image_size)
    tile = select_backbone_input_size(pretrained, (height, width), 224)
    count = round((size[0] * size[1]) ** 0.5 / 224)
    is_tiled = select_backbone_family(pretrained, size) == "tiled_dinov2"
    assert is_tiled == (image_size > 560) or abs(image_size - 560) < 40
    assert not is_tiled or size == (count * tile[0], count * tile[1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_the_graph_gives_the_features_and_tokens_of_the_module(backbone, pixels, rows, device):
    expected = TimmBackbone.compute_features(backbone, pixels[1:], DistributedContext(device), True, with_tokens=True)
    np.testing.assert_allclose(rows[1:], expected, atol=0.02)
    assert backbone.has_int8_graph and backbone.grid_size == (42, 54)


def test_a_spot_changes_its_own_token_and_peaks_in_the_heat_map(backbone, pixels, rows):
    features, tokens = np.split(rows, [backbone.feature_count], axis=1)
    changes = np.linalg.norm((tokens[1] - tokens[0]).reshape(42, 54, -1), axis=2)
    assert np.unravel_index(changes.argmax(), changes.shape) == (17, 40) and not changes[:14].any()
    weight = np.maximum(features[1] - features[0], 0)
    weight[: backbone.views[EARLY_VIEW].columns.start] *= 0.01
    head = ProbeHead(features[0], weight[:, None], np.zeros(1, np.float32))
    logits, _, maps = run_graph(build_probe_graph(backbone, head, int8=False), pixels)
    np.testing.assert_allclose(logits, head.compute_logits(features), rtol=1e-3, atol=0.01)
    assert np.unravel_index(maps[1].argmax(), changes.shape) == (17, 40)
    np.testing.assert_allclose(maps[1].sum(), logits[1], rtol=0.1)
