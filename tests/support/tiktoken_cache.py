"""Gives tiktoken, and so LangChain, the vocabulary that it would otherwise download."""

import lzma

from cluster.serving.tiktoken_ids import VOCABULARY

_CACHED_NAME = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"


def fill_tiktoken_cache(folder, monkeypatch):
    """tiktoken takes the file only if it has the digest of OpenAI's. It is kept from fetching another."""
    (folder / _CACHED_NAME).write_bytes(lzma.decompress(VOCABULARY.read_bytes()))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(folder))
    monkeypatch.delattr("tiktoken.load.read_file")
