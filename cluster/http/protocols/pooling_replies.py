"""Writes the replies of `/v1/embeddings` and of the rerank routes."""

import base64
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from cluster.http.protocols.pooling_requests import EmbeddingsBody, RerankBody

FLOAT32_DIGITS = 9
"""Any float32 reads back exactly from this many significant digits. A float64's 17 would double a reply's length."""

_ROWS_AT_ONCE = 64
"""Writing holds the GIL, so a large reply is written in pieces."""


def write_embeddings(body: EmbeddingsBody, request_id: str, vectors: NDArray[np.float32], tokens: int) -> bytes:
    """Return OpenAI's reply."""
    entries = b",".join(
        b'{"object":"embedding","index":%d,"embedding":%b}' % entry
        for entry in enumerate(_written_vectors(vectors, body.encoding_format))
    )
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    others = to_json({"id": request_id, "object": "list", "model": body.model, "usage": usage})
    return b'%b,"data":[%b]}' % (others[:-1], entries)


def write_ranking(body: RerankBody, request_id: str, scores: NDArray[np.float32], tokens: int) -> bytes:
    """Return a reply that Cohere's, Jina's and vLLM's clients all read. Equal scores keep their documents' order."""
    order = np.argsort(-scores, kind="stable")[: body.top_n]
    results = [
        {"index": index, "relevance_score": score}
        for index, score in zip(order.tolist(), _shortened(scores[order]).tolist(), strict=True)
    ]
    if body.return_documents:
        texts = body.texts
        results = [result | {"document": {"text": texts[result["index"]]}} for result in results]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    meta = {"tokens": {"input_tokens": tokens}}
    return to_json({"id": request_id, "model": body.model, "results": results, "usage": usage, "meta": meta})


def _written_vectors(vectors: NDArray[np.float32], encoding_format: str) -> Iterator[bytes]:
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        rows = vectors[start : start + _ROWS_AT_ONCE]
        if encoding_format == "base64":
            yield from (b'"%b"' % base64.b64encode(row.tobytes()) for row in rows.astype("<f4", copy=False))
        else:
            yield from map(to_json, _shortened(rows).tolist())


def _shortened(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """Round to `FLOAT32_DIGITS` significant digits, which are then all that JSON shows."""
    wide = values.astype(np.float64)
    exponents = np.floor(np.log10(np.abs(wide), out=np.zeros_like(wide), where=wide != 0))
    scales = 10.0 ** (FLOAT32_DIGITS - 1 - exponents)
    return np.asarray(np.rint(wide * scales) / scales)
