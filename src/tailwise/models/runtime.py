"""Running a graph with ONNX Runtime, with its telemetry off."""

import os
from threading import Semaphore

import numpy as np

from tailwise.utils.errors import InputError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
_MAX_CONCURRENT_PIXELS = 12_000_000
"""A pass over tiles takes up to 0.5 GB for each megapixel, and there may be a thread for each of many cores."""


def supports_device(device: str) -> bool:
    """Return whether the installed ONNX Runtime has a provider for `device`."""
    return _PROVIDERS.get(device) in onnxruntime.get_available_providers()


class OnnxSession:
    """A session for a graph of uint8 pixels (batch, *size, 3). Each call uses one thread: call it from several."""

    def __init__(self, model: bytes, size: tuple[int, int], device: str = "cpu") -> None:
        self._passes = Semaphore(_MAX_CONCURRENT_PIXELS // (size[0] * size[1]) + 1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        if device == "cuda":  # Without torch, nothing else loads the CUDA libraries that pip installed.
            onnxruntime.preload_dlls()
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=[_PROVIDERS[device]])
        except Exception as error:  # ONNX Runtime's exception types have no narrower base class.
            raise InputError(f"ONNX Runtime cannot load the model: {error}") from error
        if _PROVIDERS[device] not in self._session.get_providers():
            raise InputError(f"ONNX Runtime cannot start on device={device!r}. Check the GPU driver, CUDA and cuDNN.")
        if (graph_size := tuple(self._session.get_inputs()[0].shape[1:3])) != size:
            raise InputError(
                f"The run directory is damaged: model.json gives the image size {size}, and the model {graph_size}."
            )

    def run_batch(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Return the graph's outputs for a batch of images."""
        with self._passes:
            return list(self._session.run(None, {"pixels": np.ascontiguousarray(pixels)}))

    def run_per_image(self, pixels: np.ndarray) -> list[np.ndarray]:
        """As `run_batch`, one image at a time: an int8 graph takes its quantization scale from the whole batch."""
        outputs = [self.run_batch(image[None]) for image in pixels]
        return [np.concatenate(column) for column in zip(*outputs, strict=True)]
