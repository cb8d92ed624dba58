"""The exported model: one ONNX graph that does everything `predict` does after decoding."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from tailwise.evaluation.decision_rule import FINITE_INFINITY, DecisionRule
from tailwise.evaluation.multilabel.calibration import compute_log_odds
from tailwise.evaluation.novelty import ENTROPY_ORDER
from tailwise.evaluation.review import ReviewRule
from tailwise.export.resize import add_bicubic_resize, replace_cubic_resizes
from tailwise.models.graph import GraphBuilder
from tailwise.tasks.base import Task


@dataclass(frozen=True, kw_only=True)
class Postprocessing:
    """The parameters from a network's `logits` and `embedding` to the exported outputs."""

    task: Task
    scales: np.ndarray
    biases: np.ndarray
    """(classes,): the calibrated logits are the network's × `scales` + `biases`."""
    log_prior: np.ndarray
    rule: DecisionRule
    review: ReviewRule
    references: np.ndarray
    """(references, dimensions): unit-length training embeddings."""
    entropy_weight: float
    log_frequencies: np.ndarray
    """(classes,): the training mix, under which the novelty's entropy is taken."""
    has_review_output: bool
    has_unknown_label: bool
    protected_indices: list[int]
    """The classes that the label for unknown images never replaces."""


class _Decision(NamedTuple):
    """Value names of one task's outputs, and the shape of one image's labels."""

    labels: str
    label_shape: list[int]
    confidence: str
    margins: str


def build_standalone_model(
    network: bytes, size: tuple[int, int], parameters: Postprocessing, metadata: Mapping[str, Any]
) -> bytes:
    """Wrap a run's float32 graph with resizing, calibration and the decision rule, and serialise it.

    Each value of `metadata` is stored as JSON.
    """
    graph, inner_model = GraphBuilder("export"), onnx.load_from_string(network)
    node = graph.add_node
    replace_cubic_resizes(inner_model, size)
    inner_outputs = graph.inline_model(inner_model, add_bicubic_resize(graph, "image", size))
    calibrated = node("Add", node("Mul", inner_outputs["logits"], parameters.scales), parameters.biases)
    novelty = _add_novelty(graph, inner_outputs["embedding"], calibrated, parameters)
    is_novel = node("Greater", novelty, parameters.review.max_novelty)
    decision = _DECISION_BUILDERS[parameters.task.name](graph, calibrated, is_novel, parameters)
    node("Identity", decision.labels, name=parameters.task.label_field)
    outputs = {
        "probabilities": (TensorProto.FLOAT, [len(parameters.log_prior)]),
        parameters.task.label_field: (TensorProto.INT64, decision.label_shape),
    }
    if parameters.has_review_output:
        is_unlikely = node("Less", decision.confidence, parameters.review.min_confidence)
        is_close = node("Less", decision.margins, parameters.review.min_margin)
        node("Or", is_novel, node("Or", is_unlikely, is_close), name="review")
        outputs["review"] = (TensorProto.BOOL, [])
    model = graph.build_model(("height", "width"), outputs, "image")
    _remove_unused_nodes(model.graph)
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    return model.SerializeToString()


def is_standalone_model(path: Path) -> bool:
    """Return whether `path` is a file that `tailwise export` wrote."""
    try:
        model = onnx.load_from_string(path.read_bytes())
    except (OSError, DecodeError):
        return False
    return model.producer_name == "tailwise" and any(entry.key == "classes" for entry in model.metadata_props)


def _add_novelty(graph: GraphBuilder, embeddings: str, calibrated: str, parameters: Postprocessing) -> str:
    """Add the nodes of `Manifest.compute_novelty`."""
    node = graph.add_node
    embeddings = node("Div", embeddings, node("Clip", node("ReduceL2", embeddings, [1]), 1e-12))
    similarities = node("ReduceMax", node("MatMul", embeddings, parameters.references.T), [1], keepdims=0)
    log_joint = node("Add", calibrated, parameters.log_frequencies)
    log_probabilities = node("Sub", log_joint, node("Unsqueeze", _add_log_sum_exp(graph, log_joint), [1]))
    entropy = _add_log_sum_exp(graph, node("Mul", log_probabilities, ENTROPY_ORDER))
    return node("Add", node("Sub", 1.0, similarities), node("Mul", entropy, float(parameters.entropy_weight)))


def _add_multiclass_decision(
    graph: GraphBuilder, calibrated: str, is_novel: str, parameters: Postprocessing
) -> _Decision:
    """Add a softmax, and the nodes of `DecisionRule.predict_labels`."""
    node, rule, class_indices = graph.add_node, parameters.rule, np.arange(len(parameters.log_prior))

    def add_one_hot(labels: str) -> str:
        return node("Equal", node("Unsqueeze", labels, [1]), class_indices)

    def add_maximum(values: str) -> str:
        return node("ReduceMax", values, [1], keepdims=0)

    log_joint = node("Add", calibrated, parameters.log_prior)
    probabilities = node("Softmax", log_joint, axis=1, name="probabilities")
    fault_mask = np.where(class_indices == rule.normal_index, -FINITE_INFINITY, 0.0)
    scores = node("Add", calibrated, rule.offsets + fault_mask)
    labels = node("ArgMax", scores, axis=1, keepdims=0)
    margins = node(
        "Sub", add_maximum(scores), add_maximum(node("Where", add_one_hot(labels), -FINITE_INFINITY, scores))
    )
    if rule.normal_index is not None:
        fault_scores = _add_log_sum_exp(graph, node("Add", log_joint, fault_mask))
        log_odds = node("Sub", fault_scores, node("Gather", log_joint, rule.normal_index, axis=1))
        excess = node("Sub", log_odds, rule.fault_threshold)
        is_fault = node("Greater", excess, 0.0)
        labels = node("Where", is_fault, labels, rule.normal_index)
        margins = node("Where", is_fault, node("Min", excess, margins), node("Neg", excess))
    confidence = add_maximum(node("Where", add_one_hot(labels), probabilities, 0.0))
    if parameters.has_unknown_label:
        replacements = np.where(np.isin(class_indices, parameters.protected_indices), class_indices, len(class_indices))
        labels = node("Where", is_novel, node("Gather", replacements, labels), labels)
    return _Decision(labels, [], confidence, margins)


def _add_multilabel_decision(
    graph: GraphBuilder, calibrated: str, is_novel: str, parameters: Postprocessing
) -> _Decision:
    """Add a sigmoid, and one threshold for each label."""
    node = graph.add_node
    log_odds = node("Add", calibrated, compute_log_odds(parameters.log_prior))
    probabilities = node("Sigmoid", log_odds, name="probabilities")
    excess = node("Add", calibrated, np.array(parameters.rule.offsets, float))
    is_present = node("Greater", excess, 0.0)
    certainties = node("Where", is_present, probabilities, node("Sub", 1.0, probabilities))
    confidence, margins = (node("ReduceMin", values, [1], keepdims=0) for values in (certainties, node("Abs", excess)))
    if parameters.has_unknown_label:
        is_present = node("Concat", is_present, node("Unsqueeze", is_novel, [1]), axis=1)
    label_count = len(parameters.log_prior) + parameters.has_unknown_label
    return _Decision(node("Cast", is_present, to=TensorProto.INT64), [label_count], confidence, margins)


_DECISION_BUILDERS = {"multiclass": _add_multiclass_decision, "multilabel": _add_multilabel_decision}


def _add_log_sum_exp(graph: GraphBuilder, values: str) -> str:
    """Reduce axis 1. The maximum is subtracted first, because not every runtime's `ReduceLogSumExp` does so."""
    node = graph.add_node
    shifted = node("Sub", values, node("ReduceMax", values, [1]))
    return node("Add", node("ReduceLogSumExp", shifted, [1], keepdims=0), node("ReduceMax", values, [1], keepdims=0))


def _remove_unused_nodes(graph: onnx.GraphProto) -> None:
    """Delete the nodes and initializers on which no output depends."""
    used_names = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if used_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            used_names.update(graph.node[index].input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
