"""The default backbone: DINOv2, which runs on a CPU through its own ONNX graph."""

from collections.abc import Hashable
from functools import cached_property

import numpy as np
from onnx import TensorProto
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file

from tailwise.data.decoding import Size
from tailwise.models.backbones.base import BackboneValues, Weights
from tailwise.models.backbones.dinov2_graph import PATCH_SIZE, SMALL_WIDTH, QuantizedMatrix, add_dinov2, quantize_matrix
from tailwise.models.backbones.token_merging import MergeSchedule, create_merge_schedule
from tailwise.models.backbones.vision_transformer import VisionTransformerBackbone, select_patch_grid_size
from tailwise.models.description import BackboneDescription
from tailwise.models.devices import DistributedContext
from tailwise.models.graph import GraphBuilder, add_normalization
from tailwise.models.runtime import OnnxSession
from tailwise.models.weights import WEIGHTS_FILE, PretrainedModel
from tailwise.utils.errors import InputError
from tailwise.utils.parallel import map_in_threads

_BLOCK_COUNTS = {SMALL_WIDTH: 12, 768: 12, 1024: 24}
"""By width, for DINOv2 small, base and large."""
_INT8_WIDTHS = (SMALL_WIDTH, 768)
"""The widths whose int8 features have been compared with their float32 features."""
_LINEAR_LAYERS = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")


class Dinov2Backbone(VisionTransformerBackbone):
    """DINOv2 small, base or large, without registers. See `Backbone` for each method's contract."""

    def __init__(self, description: BackboneDescription, weights: Weights) -> None:
        super().__init__(description, weights)
        self._sessions: dict[tuple[bool, bool], OnnxSession] = {}

    @classmethod
    def supports_model(cls, pretrained: PretrainedModel) -> bool:
        """Return whether the weights have exactly DINOv2's layers. This does not import timm, which takes seconds."""
        shapes = {name: shape for name, shape in pretrained.weight_shapes.items() if not name.startswith("head.")}
        width = _get_width(pretrained)
        if width not in _BLOCK_COUNTS or pretrained.model_args or shapes.keys() != _list_weight_names(width):
            return False
        position_count = shapes["pos_embed"][1] - 1  # The class token has a position too.
        return (
            shapes["patch_embed.proj.weight"] == (width, 3, PATCH_SIZE, PATCH_SIZE)
            and shapes["blocks.0.mlp.fc1.weight"] == shapes["blocks.0.mlp.fc2.weight"][::-1]
            and round(position_count**0.5) ** 2 == position_count
        )

    @classmethod
    def supports_token_merging(cls, pretrained: PretrainedModel) -> bool:
        """Return whether the model is DINOv2-small, the only size on which merging has been measured."""
        return _get_width(pretrained) == SMALL_WIDTH

    @classmethod
    def select_input_size(cls, pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
        """Return `select_patch_grid_size`: DINOv2 accepts any grid."""
        return select_patch_grid_size(pretrained, typical_size, image_size)

    @classmethod
    def load_weights(cls, pretrained: PretrainedModel, input_size: Size) -> Weights:
        """Return the weights rounded to their int8 grid, so that every numeric path runs the same model."""
        try:
            tensors = load_file(pretrained.directory / WEIGHTS_FILE)
        except SafetensorError as error:
            raise InputError(f"Cannot load the weights in {pretrained.directory}: {error}") from error
        weights = {name: value.float().numpy() for name, value in tensors.items() if not name.startswith("head.")}
        for layer, matrix in _quantize_linear_layers(weights).items():
            weights[f"{layer}.weight"] = matrix.values * matrix.scales[:, None]
        weights["pos_embed"] = _resize_position_embedding(weights["pos_embed"][0], input_size)[None]
        return weights

    @property
    def has_int8_graph(self) -> bool:
        """False with token merging: int8 rounding changes which tokens merge, which would make predictions vary."""
        return self._supports_int8 and not self._merge_schedule

    def get_precision(self, context: DistributedContext, exact: bool) -> Hashable:
        """Return the precision of the ONNX graph, or that of the PyTorch module."""
        if not self._uses_graph(context):
            return super().get_precision(context, exact)
        return "onnx", "float32" if exact else "int8", *self._merge_schedule.items()

    def compute_features(
        self, pixels: np.ndarray, context: DistributedContext, exact: bool, with_tokens: bool = False
    ) -> np.ndarray:
        """On a CPU, run the ONNX graph with one image per thread, in int8 unless `exact`."""
        if not self._uses_graph(context):
            return super().compute_features(pixels, context, exact, with_tokens)
        session = self._get_session(not exact, with_tokens)
        return np.concatenate(list(map_in_threads(lambda image: session.run_batch(image[None])[0], pixels)))

    def add_to_graph(
        self, graph: GraphBuilder, pixels: str, int8: bool = False, with_tokens: bool = False
    ) -> BackboneValues:
        """Append the hand-built graph."""
        return self._add_blocks(graph, self._add_normalization(graph, pixels), int8, with_tokens)

    def _add_normalization(self, graph: GraphBuilder, pixels: str) -> str:
        description = self.description
        mean, std = 255 * np.array([description.mean, description.std])
        return add_normalization(graph, pixels, mean, std, description.stored_size, description.input_size)

    def _add_blocks(
        self, graph: GraphBuilder, images: str, int8: bool, with_tokens: bool, max_depth: int = 12
    ) -> BackboneValues:
        depths = self.patch_token_depths if with_tokens else ()
        return add_dinov2(graph, images, self.weights, self._matrices, self._merge_schedule, int8, depths, max_depth)

    def _uses_graph(self, context: DistributedContext) -> bool:
        return context.device.type == "cpu" and self._supports_int8

    def _get_session(self, int8: bool, with_tokens: bool) -> OnnxSession:
        if (int8, with_tokens) not in self._sessions:
            graph, size = GraphBuilder("backbone"), self.description.stored_size
            row, _, tokens = self.add_to_graph(graph, "pixels", int8, with_tokens)
            row = graph.add_node("Concat", row, graph.add_node("Flatten", tokens), axis=1) if tokens else row
            model = graph.build_model(size, {row: (TensorProto.FLOAT, ["width"])})
            self._sessions[int8, with_tokens] = OnnxSession(model.SerializeToString(), size)
        return self._sessions[int8, with_tokens]

    @property
    def _supports_int8(self) -> bool:
        return self.weights["cls_token"].shape[-1] in _INT8_WIDTHS

    @property
    def _merge_schedule(self) -> MergeSchedule:
        return get_merge_schedule(self.description)

    @cached_property
    def _matrices(self) -> dict[str, QuantizedMatrix]:
        return _quantize_linear_layers(self.weights)


def get_merge_schedule(description: BackboneDescription) -> MergeSchedule:
    """Return the blocks in which a backbone's graph merges tokens. Its PyTorch module never does."""
    height, width = description.input_size
    return create_merge_schedule(height * width // PATCH_SIZE**2) if description.token_merging else {}


def _get_width(pretrained: PretrainedModel) -> int:
    return pretrained.weight_shapes.get("cls_token", (0,))[-1]


def _list_weight_names(width: int) -> set[str]:
    blocks = [f"blocks.{index}" for index in range(_BLOCK_COUNTS[width])]
    layers = [f"{block}.{layer}" for block in blocks for layer in ("norm1", "norm2", *_LINEAR_LAYERS)]
    names = {f"{layer}.{kind}" for layer in ("patch_embed.proj", "norm", *layers) for kind in ("weight", "bias")}
    return names | {"cls_token", "pos_embed"} | {f"{block}.ls{index}.gamma" for block in blocks for index in (1, 2)}


def _quantize_linear_layers(weights: Weights) -> dict[str, QuantizedMatrix]:
    suffixes = tuple(f"{layer}.weight" for layer in _LINEAR_LAYERS)
    names = [name for name in weights if name.endswith(suffixes)]
    matrices = map_in_threads(quantize_matrix, [weights[name] for name in names])
    return {name.removesuffix(".weight"): matrix for name, matrix in zip(names, matrices, strict=True)}


def _resize_position_embedding(embedding: np.ndarray, input_size: Size) -> np.ndarray:
    """Resample (1 + side², width) to the patch grid of `input_size`. The first row is the class token's."""
    side, grid = round((len(embedding) - 1) ** 0.5), (input_size[1] // PATCH_SIZE, input_size[0] // PATCH_SIZE)
    channels = [
        np.asarray(Image.fromarray(channel).resize(grid, Image.Resampling.BICUBIC))
        for channel in embedding[1:].T.reshape(-1, side, side)
    ]
    return np.concatenate([embedding[:1], np.stack(channels, -1).reshape(-1, len(channels))])
