"""Describes how an embedder or a reranker turns the hidden states of one input into a vector or a score."""

from dataclasses import dataclass
from enum import Enum, StrEnum

from workers.model.tensors import Table


class ModelTask(StrEnum):
    """What a model is served for. One that embeds or reranks is a pooling model, and has no KV cache."""

    GENERATE = "generate"
    EMBED = "embed"
    RERANK = "rerank"


class PoolingMode(Enum):
    """How the hidden states of an input's tokens become one vector."""

    FIRST_TOKEN = "cls"
    LAST_TOKEN = "lasttoken"
    MAX = "max"
    MEAN = "mean"
    MEAN_SQRT_LENGTH = "mean_sqrt_len_tokens"  # the sum, divided by the root of the number of tokens
    WEIGHTED_MEAN = "weightedmean"  # each token weighs its position plus one


class HeadActivation(Enum):
    IDENTITY = "identity"
    TANH = "tanh"
    RELU = "relu"
    GELU = "gelu"
    SIGMOID = "sigmoid"


@dataclass(frozen=True)
class HeadDense:
    """Describes a dense layer over pooled vectors. It is held whole and in float32."""

    weight: Table  # [outputs, inputs]
    bias: Table | None = None
    activation: HeadActivation = HeadActivation.IDENTITY


@dataclass(frozen=True)
class HeadNormalise:
    """Describes the scaling of a pooled vector to length 1."""


@dataclass(frozen=True)
class Pooler:
    """Describes what follows a pooling model's last layer. It is data, not a module: `PoolingHead` runs it.

    The vectors of all `modes` are joined end to end, and then pass through `steps`. A reranker's result is its logits.
    """

    task: ModelTask
    modes: tuple[PoolingMode, ...]
    steps: tuple[HeadDense | HeadNormalise, ...] = ()

    @property
    def is_normalised(self) -> bool:
        return bool(self.steps) and isinstance(self.steps[-1], HeadNormalise)

    @property
    def reads_one_token(self) -> bool:
        """Whether only one token of each input is pooled."""
        return self.modes in ((PoolingMode.FIRST_TOKEN,), (PoolingMode.LAST_TOKEN,))

    def dimensions(self, hidden: int) -> int:
        """Return the length of a result, for a model of that hidden size."""
        dense_layers = [step for step in self.steps if isinstance(step, HeadDense)]
        return dense_layers[-1].weight.shape[0] if dense_layers else len(self.modes) * hidden
