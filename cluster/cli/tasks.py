"""What the commands say of the models that generate no text, by the `task` in their reports."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PoolingTask:
    noun: str
    route: str
    example: dict[str, Any]  # a request's body, but for `model`


POOLING_TASKS = {
    "embed": PoolingTask(noun="an embedder", route="/v1/embeddings", example={"input": "Hello!"}),
    "rerank": PoolingTask(
        noun="a reranker",
        route="/v1/rerank",
        example={"query": "What do cats eat?", "documents": ["Paris is in France.", "Cats eat fish."]},
    ),
}
