"""The least that a dense model's step must read and compute, on any device. Its layers may be recurrent."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from workers.model.description import ModelDescription, find
from workers.model.linear_attention import GatedDeltaNet

_STATE_ELEMENT_BYTES = 4


class Work(NamedTuple):
    moved_bytes: float
    flops: float


def total(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


class IdealStep(NamedTuple):
    linear: Work
    attention: Work
    recurrent: Work
    logits: Work


@dataclass(frozen=True)
class DenseCosts:
    element_bytes: int
    layer_weights: int
    head_weights: int
    token_elements: int  # in the KV cache
    pair_flops: int  # for one query position and one key position, in all layers
    state_elements: int  # of one request, in all recurrent layers

    @classmethod
    def of(cls, model: ModelDescription, element_bytes: int) -> "DenseCosts":
        head_weights = model.vocabulary * model.hidden
        attentions = model.attentions
        return cls(
            element_bytes=element_bytes,
            layer_weights=sum(part.bytes(1) for part in model.parts()) - head_weights * (2 if model.head else 1),
            head_weights=head_weights,
            token_elements=sum(2 * each.kv_heads * each.head_dim for each in attentions),
            pair_flops=sum(4 * each.heads * each.head_dim for each in attentions),
            state_elements=sum(net.value_heads * net.key_dim * net.value_dim for net in find(model, GatedDeltaNet)),
        )

    def step(self, *, rows: int, sampled: int, pairs: float, cached_tokens: int) -> IdealStep:
        """Return the work of a step that reads each weight and each cached token once.

        `pairs` counts each row once for every key that it sees. Each sampled row stands for a request, whose
        recurrent state is read and written once. A row multiplies that state by a key and a query, and updates it.
        """
        state_bytes = self.state_elements * _STATE_ELEMENT_BYTES
        return IdealStep(
            linear=Work(self.layer_weights * self.element_bytes, flops=2 * rows * self.layer_weights),
            attention=Work(cached_tokens * self.token_elements * self.element_bytes, flops=pairs * self.pair_flops),
            recurrent=Work(2 * sampled * state_bytes, flops=6 * rows * self.state_elements),
            logits=Work(self.head_weights * self.element_bytes, flops=2 * sampled * self.head_weights),
        )
