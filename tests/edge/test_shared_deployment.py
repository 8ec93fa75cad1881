"""Unpinned models share a deployment, and one of them must not hold up the others."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from cluster.config import parse
from cluster.lanes import Lanes
from cluster.serving.calls import Sender, TokenizeCall
from cluster.serving.service import ModelService
from tests.support.parsers import write_family


def test_a_model_whose_download_stalls_does_not_keep_another_from_reading_its_tokenizer(tmp_path):
    folder = write_family("qwen3", tmp_path)
    released = threading.Event()

    def start(fetch):
        description = SimpleNamespace(limited_to=lambda _: SimpleNamespace(vocabulary=400, max_length=100, pooler=None))
        source = SimpleNamespace(
            location=str(folder), description=description, fetch_text_files=fetch, tokenizer_path=None, local_paths=[]
        )

        async def call(method, *_):
            return source if method == "source" else await asyncio.Event().wait()

        (config,) = parse({"models": [{"model": "m"}]}).models
        return ModelService(config, SimpleNamespace(call=call), Lanes(), load_timeout=600)

    async def scenario():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(max_workers=1))
        stalled = start(fetch=released.wait)
        healthy = start(fetch=lambda: folder)
        try:
            async with asyncio.timeout(60):
                tokenized = await healthy.tokenize(TokenizeCall("Hi", add_special_tokens=False), Sender())
            assert len(tokenized.tokens) == 2 and not stalled.is_idle
        finally:
            released.set()

    asyncio.run(scenario())
