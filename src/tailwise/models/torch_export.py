"""Exporting any PyTorch module to ONNX with `torch.onnx.export`."""

import logging

import onnx
import torch
from torch import nn

from tailwise.models.graph import OPSET
from tailwise.utils.errors import InputError


def export_module(module: nn.Module, size: tuple[int, int], output_names: list[str]) -> onnx.ModelProto:
    """Return the graph of a CPU `module` that takes uint8 pixels (batch, *size, 3), for any batch size."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        program = torch.onnx.export(
            module.eval(),
            (torch.zeros(3, *size, 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=output_names,
            opset_version=OPSET,
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"The model cannot be exported to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    if not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise InputError("The model cannot be exported to ONNX: its forward pass depends on a fixed batch size.")
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, which contain local paths.
    return model
