"""The `Backbone` protocol."""

from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from tailwise.data.decoding import Size
from tailwise.models.description import BackboneDescription
from tailwise.models.devices import DistributedContext
from tailwise.models.graph import GraphBuilder
from tailwise.models.weights import PretrainedModel

type Weights = dict[str, np.ndarray]


class FeatureView(NamedTuple):
    """A range of a backbone's feature columns that the linear probe projects and weights as one block."""

    columns: slice
    is_supervised: bool = False
    """Whether the columns are selected and weighted by how well they separate the classes."""


class PooledTokens(NamedTuple):
    """The tokens in a graph from which some feature columns are pooled."""

    columns: slice
    tokens: str
    """(batch, tokens, width)."""
    is_maximum: bool
    """Whether the columns are the tokens' maximum. Otherwise they are, or are treated as, their mean."""
    spread_to_patches: Callable[[str], str]
    """Appends the nodes that copy each row of a value (batch, tokens, n) to its token's patches."""
    token_sizes: str | None = None
    """(batch, tokens, 1): the number of patches in each token, if tokens are merged."""


class BackboneValues(NamedTuple):
    """The names of a backbone's values in a graph."""

    features: str
    """(batch, feature_count)."""
    sources: list[PooledTokens]
    """Empty if the features cannot be traced to positions."""
    patch_tokens: str | None = None
    """(batch, patches, patch_token_width)."""


class Backbone(Protocol):
    """A frozen pretrained network. It takes uint8 pixels (N, *description.stored_size, 3)."""

    description: BackboneDescription
    """The architecture and the preprocessing."""
    weights: Weights
    min_input_area: ClassVar[int]
    """In pixels."""
    patch_token_depths: tuple[int, ...]
    """The blocks whose tokens describe a patch, in twelfths of the model's depth."""

    def __init__(self, description: BackboneDescription, weights: Weights) -> None: ...

    @classmethod
    def supports_model(cls, pretrained: PretrainedModel) -> bool:
        """Return whether this class implements the architecture of `pretrained`."""

    @classmethod
    def supports_token_merging(cls, pretrained: PretrainedModel) -> bool:
        """Return whether `BackboneDescription.token_merging` may be set for `pretrained`."""

    @classmethod
    def select_input_size(cls, pretrained: PretrainedModel, typical_size: Size, image_size: int | None) -> Size:
        """Return the input (height, width) for images of `typical_size`: about `image_size`² pixels, if given."""

    @classmethod
    def load_weights(cls, pretrained: PretrainedModel, input_size: Size) -> Weights:
        """Return the float32 weights, adapted to `input_size`."""

    @property
    def feature_count(self) -> int:
        """The number of columns of `compute_features`."""

    @property
    def views(self) -> dict[str, FeatureView]:
        """The columns of `compute_features`, by layer."""

    @property
    def embedding_columns(self) -> slice:
        """The columns of `compute_features` that are the image embedding."""

    @property
    def last_layer_columns(self) -> slice:
        """The columns of `compute_features` that pool the last layer's output."""

    @property
    def grid_size(self) -> Size:
        """The (rows, columns) of patches, or of the last feature map."""

    @property
    def patch_token_width(self) -> int:
        """The width of a patch's normalised tokens from several blocks, joined. 0 if the model has no tokens."""

    @property
    def has_int8_graph(self) -> bool:
        """Whether prediction can use `add_to_graph(int8=True)` in place of the float32 graph."""

    def get_precision(self, context: DistributedContext, exact: bool) -> Hashable:
        """Return an identifier of the numeric path that `compute_features` takes with these arguments."""

    def compute_features(
        self, pixels: np.ndarray, context: DistributedContext, exact: bool, with_tokens: bool = False
    ) -> np.ndarray:
        """Return pooled features (N, feature_count): in float32 if `exact`, else in the fastest precision.

        `with_tokens` appends each image's patch tokens (patches, patch_token_width) to its row.
        """

    def add_to_graph(
        self, graph: GraphBuilder, pixels: str, int8: bool = False, with_tokens: bool = False
    ) -> BackboneValues:
        """Append the nodes from the value `pixels` to the pooled features, and if requested to the patch tokens."""
