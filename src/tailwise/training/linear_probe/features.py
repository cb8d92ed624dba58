"""Computing a backbone's features. They are cached in chunks, so that an interrupted run keeps its progress."""

import hashlib
import math
import tempfile
from collections.abc import Hashable
from functools import lru_cache
from itertools import batched

import numpy as np
import torch

from tailwise.data import cache
from tailwise.models.backbones.base import Backbone
from tailwise.training.examples import Examples
from tailwise.training.inputs import RuntimeOptions
from tailwise.utils.terminal import track_progress

_CHUNK_SIZE = 128
_MAX_CHUNK_VALUES = 16_000_000


class FeatureExtractor:
    """Computes features, or reads them from the cache by each image's pixels, in any order, subset or labelling."""

    def __init__(
        self, backbone: Backbone, weights_key: Hashable, runtime: RuntimeOptions, with_tokens: bool = False
    ) -> None:
        """`weights_key` identifies the backbone's weights in the cache. `with_tokens` appends the patch tokens."""
        self.backbone, self._context, self._exact = backbone, runtime.context, runtime.exact_features
        precision = backbone.get_precision(self._context, self._exact)
        self.with_tokens = with_tokens
        self._row_width = (
            backbone.feature_count + with_tokens * math.prod(backbone.grid_size) * backbone.patch_token_width
        )
        kind = ("tokens", backbone.patch_token_depths) if with_tokens else "features"
        self.key = cache.compute_key(kind, weights_key, backbone.description, backbone.views, precision)
        self._load_chunk = lru_cache(maxsize=128)(cache.load_array)
        self._locations: dict[bytes, tuple[str, int]] = {}
        for name in cache.list_names(f"{self.key}-*-images"):
            if (digests := cache.load_array(name)) is not None:
                chunk_name = name.removesuffix("-images")
                self._locations |= {digest.tobytes(): (chunk_name, row) for row, digest in enumerate(digests)}

    def extract_features(self, examples: Examples) -> tuple[Examples, list[int]]:
        """Return `examples` with memory-mapped float16 features as inputs, and each rank's number of images."""
        context, image_count = self._context, 0
        value_count = max(self._row_width, examples.inputs[0].size // 4)  # Four bytes of pixels to one float32.
        chunk_size = min(
            _CHUNK_SIZE, _MAX_CHUNK_VALUES // value_count + 2, math.ceil(len(examples) / context.world_size)
        )
        chunks = batched(examples.row_indices.tolist(), chunk_size)
        with tempfile.TemporaryFile() as file, track_progress("Computing features", len(examples)) as advance:
            for rank_chunks in batched(chunks, context.world_size):
                local_chunks = rank_chunks[context.rank : context.rank + 1]
                image_count += sum(map(len, local_chunks))
                local_features = [self.load_or_compute(examples.inputs[list(rows)]) for rows in local_chunks]
                for gathered in context.all_gather(local_features):
                    file.writelines(features.data for features in gathered)
                advance(sum(map(len, rank_chunks)))
            file.flush()
            features = np.memmap(file, np.float16, "r").reshape(len(examples), -1)
        cache.evict_entries()
        return examples.replace_inputs(features), context.all_gather(image_count)

    def load_or_compute(self, pixels: np.ndarray) -> np.ndarray:
        """Return the float16 features of uint8 `pixels`, and add those that were missing to the cache."""
        digests = [hashlib.sha256(image.data).digest()[:16] for image in pixels]
        rows = {}
        for index, digest in enumerate(digests):
            if (location := self._locations.get(digest)) and (chunk := self._load_chunk(location[0])) is not None:
                rows[index] = chunk[location[1]]
        if missing := [index for index in range(len(pixels)) if index not in rows]:
            features = self.backbone.compute_features(pixels[missing], self._context, self._exact, self.with_tokens)
            features = torch.from_numpy(features).half().numpy()  # Several times as fast as NumPy's conversion.
            rows |= zip(missing, features, strict=True)
            joined_digests = b"".join(digests[index] for index in missing)
            cache.save_array(name := f"{self.key}-{cache.compute_key(joined_digests)}", features)
            cache.save_array(f"{name}-images", np.frombuffer(joined_digests, np.uint8).reshape(len(missing), -1))
            self._locations |= {digests[index]: (name, row) for row, index in enumerate(missing)}
        return np.stack([rows[index] for index in range(len(pixels))])
