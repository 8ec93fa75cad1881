"""Describes the drafters for multi-token prediction (MTP), which work from the target's own hidden states.

Like the rest of a model's description, these are frozen data. `workers.layers.mtp` runs them.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from workers.model.tensors import Linear, Norm, Table

if TYPE_CHECKING:
    from workers.model.description import HyperConnection, Layer


@dataclass(frozen=True)
class MTPLayer:
    """Describes DeepSeek-V4's MTP layer, which predicts token t + 2 from token t + 1 and the residual streams at t.

    It shares the target's embedding and LM head, and is the last layer in the target's sliding-window pages.
    """

    embedding_norm: Norm
    embedding_projection: Linear
    stream_norm: Norm
    stream_projection: Linear  # Each stream starts as the sum of the two projections.
    layer: "Layer"
    merge: "HyperConnection"
    final_norm: Norm


@dataclass(frozen=True)
class TokenClusters:
    """Describes a vocabulary in clusters of equal size, of which only the `top_k` that score best are drafted from."""

    centroids: Linear  # [clusters, hidden]
    token_ordering: Table  # [vocabulary]: the tokens, cluster by cluster
    top_k: int


@dataclass(frozen=True)
class Assistant:
    """Describes what joins Gemma 4's assistant to its target. The `kv_source_layer` of its layers is the target's."""

    input_projection: Linear  # of the target's embedding of a token and its final hidden state, side by side
    output_projection: Linear  # stands in for that hidden state in the next pass
    clusters: TokenClusters | None
