"""Describes linear attention: layers that keep a recurrent state of a fixed size in place of keys and values."""

from dataclasses import dataclass

from workers.model.tensors import Linear, Norm, Table


@dataclass(frozen=True)
class GatedDeltaNet:
    """Describes a Gated DeltaNet layer. It is data, not a module: `GatedDeltaNetBlock` runs it.

    Queries, keys and values pass a short causal convolution and SiLU, and queries and keys are then L2-normalised.
    Each value head has a state S of [key_dim, value_dim], which every token updates by the gated delta rule:

        S = S * exp(-exp(A_log) * softplus(a + dt_bias))
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        output = norm(q @ S / sqrt(key_dim)) * silu(z)
    """

    key_heads: int  # each has a query and a key, which several value heads may share
    value_heads: int
    key_dim: int  # of one head
    value_dim: int
    query: Linear
    key: Linear
    value: Linear
    output_gate: Linear  # makes z
    beta: Linear  # makes b, one for each value head
    decay: Linear  # makes a, likewise
    convolution: Table  # [channels of all queries, then keys, then values, ..., taps]; the last tap is the token's own
    a_log: Table  # [value heads]
    dt_bias: Table  # [value heads]
    norm: Norm  # over one value head
    output: Linear
    has_tiled_heads: bool = False  # the value heads take the key heads in turn, and do not lie in a group for each
    is_rearranged: bool = False  # its file does not lay out the projections as transformers does, nor as adapters do

    @property
    def taps(self) -> int:
        """How many tokens the convolution spans."""
        return self.convolution.shape[-1]

    def key_head_of(self, value_head: int) -> int:
        if self.has_tiled_heads:
            return value_head % self.key_heads
        return value_head // (self.value_heads // self.key_heads)
