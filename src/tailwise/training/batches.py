"""Moving batches of training examples to the device."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tailwise.training.examples import Examples
from tailwise.utils.parallel import map_in_threads

_UPLOAD_BYTES = 2**26


def select_resident_bytes(device: torch.device) -> int:
    """Return the size up to which examples stay in the memory of `device`: a tenth of it on CUDA, and else 0."""
    return torch.cuda.get_device_properties(device).total_memory // 10 if device.type == "cuda" else 0


class BatchLoader:
    """Yields inputs and labels on `device`. Examples of up to `max_resident_bytes` are copied there only once."""

    def __init__(self, examples: Examples, device: torch.device, max_resident_bytes: int) -> None:
        self._examples, self._device = examples, device
        self._resident: list[Tensor] = []
        if (byte_count := len(examples) * examples.inputs[0].nbytes) <= max_resident_bytes:
            self._resident = self._upload_examples(byte_count // _UPLOAD_BYTES + 1)

    def iter_batches(self, batches: list[np.ndarray]) -> Iterator[list[Tensor]]:
        """Yield the inputs and the labels of each array of example indices."""
        device = self._device
        if self._resident:
            for indices in torch.from_numpy(np.concatenate(batches)).to(device).split([*map(len, batches)]):
                yield [values[indices] for values in self._resident]
            return
        # On a CPU, prefetching would only take a core from training.
        for batch in (map if device.type == "cpu" else map_in_threads)(self._load_batch, batches):
            # An asynchronous copy from unpinned memory can read it after it is freed, and only CUDA batches are pinned.
            yield [values.to(device, non_blocking=device.type == "cuda") for values in batch]

    def _upload_examples(self, chunk_count: int) -> list[Tensor]:
        count = len(self._examples)
        resident = [row.new_empty(count, *row.shape[1:], device=self._device) for row in self._load_batch(np.arange(1))]
        chunks = np.array_split(np.arange(count), chunk_count)
        for indices, batch in zip(chunks, self.iter_batches(chunks), strict=True):
            for destination, values in zip(resident, batch, strict=True):
                destination[torch.from_numpy(indices)] = values
        return resident

    def _load_batch(self, indices: np.ndarray) -> list[Tensor]:
        arrays = (self._examples.gather_inputs(indices), self._examples.labels[indices])
        if self._device.type != "cuda":
            return [torch.from_numpy(array) for array in arrays]
        with torch.cuda.device(self._device):  # A new thread's current device is GPU 0.
            return [torch.from_numpy(array).pin_memory() for array in arrays]
