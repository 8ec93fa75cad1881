"""What the gateway asks of an embedder's or a reranker's deployment, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cluster.serving.timing import ReplyTiming
from workers.model.pooling import ModelTask
from workers.model.weights_identity import WeightsIdentity

TO_THE_LIMIT = -1
"""The `truncate_to` that stands for the model's longest input."""


@dataclass(frozen=True)
class EmbeddingQuery:
    """A request for one vector for each input."""

    task: ClassVar[ModelTask] = ModelTask.EMBED

    inputs: Sequence[str] | Sequence[list[int]]
    truncate_to: int | None = None  # tokens, special ones included; None refuses an input that is too long
    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None
    add_special_tokens: bool | None = None  # by default a text gets them, and token ids have their own
    may_be_tiktoken: bool = False  # the ids came in the form in which LangChain sends OpenAI's

    @property
    def is_plain(self) -> bool:
        """Whether tokenising it is quick if its body is small. The first ids of OpenAI's have a vocabulary to read."""
        return not self.may_be_tiktoken


@dataclass(frozen=True)
class RerankQuery:
    """A request for one score for each of the `inputs`, which are documents."""

    task: ClassVar[ModelTask] = ModelTask.RERANK
    is_plain: ClassVar[bool] = False  # Its query counts once for each document.

    query: str
    inputs: Sequence[str]
    truncate_to: int | None = None  # tokens of a query and a document together
    max_document_tokens: int | None = None


PoolingQuery = EmbeddingQuery | RerankQuery


@dataclass(frozen=True)
class PooledPart:
    """The results of the next inputs of a request. Parts arrive in order."""

    rows: NDArray[np.float32]  # [inputs, dimensions], or a reranker's scores as [inputs]
    tokens: int  # of those inputs
    last: bool
    replica: str
    weights: WeightsIdentity | None
    adapter_key: str | None
    timing: ReplyTiming


@dataclass(frozen=True)
class PoolingProgress:
    """What the gateway has received of a request, which is all that another deployment needs to continue it."""

    inputs: int = 0
    weights: WeightsIdentity | None = None
    adapter_key: str | None = None

    def after(self, part: PooledPart) -> "PoolingProgress":
        return PoolingProgress(self.inputs + len(part.rows), weights=part.weights, adapter_key=part.adapter_key)
