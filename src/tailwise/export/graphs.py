"""The ONNX graphs of a trained model, from uint8 pixels to `logits` and `embedding`."""

import onnx

from tailwise.config.train import TrainConfig, describe_option_value
from tailwise.export.cnn_graph import build_cnn_graph
from tailwise.export.network_graph import build_network_graph
from tailwise.export.probe_graph import build_probe_graph
from tailwise.models.backbones.base import Weights
from tailwise.models.description import ModelDescription, ProbeDescription
from tailwise.models.names import DEFAULT_BACKBONES, SMALL_MODELS
from tailwise.models.network import load_network
from tailwise.models.probe import load_probe
from tailwise.models.runtime import OnnxSession
from tailwise.training.inputs import TrainingData
from tailwise.training.registry import TRAINERS, create_plan
from tailwise.training.result import TrainingResult
from tailwise.utils.errors import InputError

_MAX_WEIGHT_BYTES = 2**31 - 2**24
"""A protobuf message holds 2 GiB, of which 16 MiB are reserved for the nodes."""


def build_graphs(result: TrainingResult, config: TrainConfig) -> list[onnx.ModelProto]:
    """Return the model's float32 graph, followed by its int8 graph if it has one.

    `config` is read only for a user's model function, which a result does not contain.
    """
    return _build_model_graphs(result.model, result.weights, config)


def check_exportable(data: TrainingData, config: TrainConfig) -> None:
    """Raise an `InputError` before training if the options conflict, or the model cannot be exported and served."""
    plan = create_plan(config, data)
    if config.model in (None, *SMALL_MODELS, *DEFAULT_BACKBONES.values()):
        return  # These export, and fit the size limit with any supported class count.
    description, weights = TRAINERS[plan.mode].create_untrained_model(data, plan)
    if (byte_count := sum(value.nbytes for value in weights.values())) > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"model={describe_option_value(config.model)!r} has {byte_count / 2**30:.1f} GiB of weights, and an ONNX "
            "file holds at most 2 GiB. Choose a smaller model."
        )
    graph = _build_model_graphs(description, weights, config)[0]
    OnnxSession(graph.SerializeToString(), data.train.image_size)


def _build_model_graphs(description: ModelDescription, weights: Weights, config: TrainConfig) -> list[onnx.ModelProto]:
    if isinstance(description, ProbeDescription):
        backbone, head = load_probe(description, weights)
        return [build_probe_graph(backbone, head, int8) for int8 in (False, True)[: 1 + backbone.has_int8_graph]]
    network = load_network(description, weights, config.model if callable(config.model) else None)
    if description.architecture in SMALL_MODELS:
        return [build_cnn_graph(network, description.stored_size)]
    return [build_network_graph(network, description)]
