"""The bodies of `/v1/embeddings` and of the rerank routes."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from cluster.errors import invalid
from cluster.http.protocols.fields import Count, ModelBody, Tokens
from cluster.http.protocols.unsupported import IN_A_RERANKING, IN_AN_EMBEDDING, unless_empty
from cluster.http.tolerance import TolerantObject
from cluster.serving import limits
from cluster.serving.pooling_messages import TO_THE_LIMIT, EmbeddingQuery, RerankQuery

INPUT_LIST = Field(max_length=limits.POOLING_INPUTS, fail_fast=True)

InputType = Literal["query", "search_query", "document", "passage", "search_document", "classification", "clustering"]


def _check_not_zero(tokens: int) -> int:
    if tokens == 0:
        raise ValueError(f"it must be at least 1, or {TO_THE_LIMIT} for the model's limit")
    return tokens


Truncation = Annotated[int, Field(ge=TO_THE_LIMIT, lt=2**31), AfterValidator(_check_not_zero)]


class PoolingBody(ModelBody):
    """The fields that embedding and reranking share."""

    truncate_prompt_tokens: Truncation | None = None


class EmbeddingsBody(PoolingBody):
    """A request to embed one input or several, each given as text or as token ids."""

    input: str | Annotated[list[str], INPUT_LIST] | Tokens | Annotated[list[Tokens], INPUT_LIST]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None
    input_type: InputType | None = None
    add_special_tokens: bool | None = None

    unsupported = IN_AN_EMBEDDING

    def pooling_query(self) -> EmbeddingQuery:
        if self.input == []:
            raise invalid("input", "input is an empty list.")
        is_one = isinstance(self.input, str) or isinstance(self.input[0], int)
        inputs: Any = [self.input] if is_one else self.input
        return EmbeddingQuery(
            inputs=inputs,
            truncate_to=self.truncate_prompt_tokens,
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            input_type=self.input_type,
            add_special_tokens=self.add_special_tokens,
            may_be_tiktoken=not is_one and isinstance(inputs[0], list),
        )


class RerankDocument(TolerantObject):
    text: str

    unsupported = unless_empty("image content")


class RerankBody(PoolingBody):
    """A request to order documents by their relevance to a query."""

    query: str
    documents: Annotated[list[str | RerankDocument], INPUT_LIST]
    top_n: Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: Count | None = None

    unsupported = IN_A_RERANKING
    mixed_lists = ("documents",)

    @property
    def texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]

    def pooling_query(self) -> RerankQuery:
        if not self.documents:
            raise invalid("documents", "documents is an empty list.")
        if not self.query.strip():
            raise invalid("query", "query is empty.")
        return RerankQuery(
            query=self.query,
            inputs=self.texts,
            truncate_to=self.truncate_prompt_tokens,
            max_document_tokens=self.max_tokens_per_doc,
        )
