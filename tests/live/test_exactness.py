"""Real weights, in float32, through HTTP, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from transformers import AutoTokenizer

from tests.support import oracle
from tests.support.cases import sampled
from tests.support.models import GPT2, GPT_NEO, SMOLLM, download
from tests.support.ray_cluster import ROOT

LENGTHS = [1, 2, 3, 5, 8, 15, 16, 17, 31, 32, 33, 48, 64, 100, 257, 1500]
REPLY = 6
VARIANTS = {f"{model}-tp{tp_size}": (model, tp_size) for model, tp_size in product([SMOLLM, GPT2, GPT_NEO], [1, 2])}
WAYS = {"chunked-together": {100: True, 4096: False}, "chunked-alone": {100: False, 4096: True}}
"""For each prefill length, whether the prompts go all at once."""

ALWAYS = [(f"{GPT2}-tp2", "chunked-together")]


@pytest.fixture
def client(ray):
    common = {"dtype": "float32", "max_running_requests": 16}
    models = [
        {"name": name, "model": model, "tensor_parallel_size": tp_size, **common}
        for name, (model, tp_size) in VARIANTS.items()
    ]
    return ray.deploy({"cpu_devices": 2, "models": models})


@pytest.mark.parametrize(("name", "way"), sampled(product(VARIANTS, WAYS), ALWAYS))
def test_greedy_tokens_and_logprobs_equal_those_of_transformers(client, name, way):
    folder = download(VARIANTS[name][0])
    text = AutoTokenizer.from_pretrained(folder).encode((ROOT / "tests/support/prose.txt").read_text() * 8)
    room = 1024 - REPLY if VARIANTS[name][0] == GPT2 else 1500  # GPT-2 has 1,024 positions
    prompts = [text[start : start + min(length, room)] for start, length in enumerate(LENGTHS)]

    def ask(prompt, salt):
        return client.complete(name, prompt, REPLY, logprobs=0, cache_salt=salt)["choices"][0]

    client.load(name)
    choices = []
    for chunk, together in WAYS[way].items():
        assert client.resize(name, max_prefill_length=chunk)["effective_prefill_tokens"] == chunk
        with ThreadPoolExecutor(len(prompts) if together else 1) as pool:
            choices += pool.map(ask, prompts, [str(chunk)] * len(prompts))
    client.unload(name)
    for prompt, choice in zip(prompts * 2, choices, strict=True):
        oracle.check(folder, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
