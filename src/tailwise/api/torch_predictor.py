"""Prediction on a GPU with PyTorch, which unlike onnxruntime-gpu is part of the plain install."""

from collections.abc import Callable
from threading import Lock

import numpy as np
import timm
import torch
from safetensors.numpy import load

from tailwise.artifacts.manifest import Manifest
from tailwise.artifacts.run_directory import WEIGHTS
from tailwise.inference.predictor import GPU_BATCH_PIXELS, Predictor
from tailwise.models.backbones.dinov2 import get_merge_schedule
from tailwise.models.description import ModelDescription, ProbeDescription
from tailwise.models.devices import DistributedContext, disable_tf32
from tailwise.models.names import SMALL_MODELS
from tailwise.models.network import load_network
from tailwise.models.probe import load_probe
from tailwise.utils.errors import InputError
from tailwise.utils.validation import validate_as

type ModelFunction = Callable[[np.ndarray], list[np.ndarray]]
"""From uint8 pixels (N, height, width, 3) to the logits and the embeddings."""


class TorchPredictor(Predictor):
    """Computes the float32 graph's outputs from the saved weights. Heat maps still come from the graph, on the CPU."""

    def __init__(self, manifest: Manifest, read_file: Callable[[str], bytes], device: str) -> None:
        super().__init__(manifest, read_file)
        context = DistributedContext(device, join_job=False)
        self._run_model = _load_model(_read_description(manifest, device), load(read_file(WEIGHTS)), context)
        self._has_int8, self._model_lock = False, Lock()
        self._set_batch_size(GPU_BATCH_PIXELS)

    def _run_graph(self, pixels: np.ndarray, uses_int8: bool, with_heatmaps: bool) -> list[np.ndarray]:
        if with_heatmaps:
            return super()._run_graph(pixels, uses_int8, with_heatmaps)
        with self._model_lock:  # The other threads decode meanwhile.
            return self._run_model(pixels)


def _read_description(manifest: Manifest, device: str) -> ModelDescription:
    """Return the description of the run's model, or raise `InputError` if only its graph can run it."""
    reason = "was saved without a description of its model"
    if values := manifest.settings.get("description"):
        description: ModelDescription = validate_as(ModelDescription, values, "model.json is damaged: ")  # type: ignore[arg-type]
        body = description.backbone if isinstance(description, ProbeDescription) else description
        # timm would follow an address or a checkpoint's path, and a run directory may come from anyone.
        if body.model_args or body.architecture not in (*SMALL_MODELS, *timm.list_models()):
            reason = "has a custom architecture"
        elif isinstance(description, ProbeDescription) and get_merge_schedule(description.backbone):
            reason = "merges tokens"
        else:
            return description
    raise InputError(f"device={device!r} needs onnxruntime-gpu for this run, which {reason}. Or use device='cpu'.")


def _load_model(
    description: ModelDescription, weights: dict[str, np.ndarray], context: DistributedContext
) -> ModelFunction:
    if isinstance(description, ProbeDescription):
        backbone, head = load_probe(description, weights)

        def run_probe(pixels: np.ndarray) -> list[np.ndarray]:
            features = backbone.compute_features(pixels, context, True, with_tokens=head.patch_head is not None)
            return [head.compute_logits(features), features[:, backbone.embedding_columns]]

        return run_probe
    network = load_network(description, weights).to(context.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def run_network(pixels: np.ndarray) -> list[np.ndarray]:
        with torch.no_grad(), disable_tf32():
            return [
                output.cpu().numpy() for output in network.compute_logits(torch.tensor(pixels, device=context.device))
            ]

    return run_network
