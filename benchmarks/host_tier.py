"""The first token after a 1,500-token GPT-Neo prompt: computed, and loaded from the host tier.

The six prompts are over four times what the device holds, so none is still there when it is asked again.
"""

import time
from statistics import median

from benchmarks.client import GPT_NEO, call, tokens
from benchmarks.server import SPARE_SECONDS, URL, serving

PROMPTS = 6
LENGTH = 1500
POOL = 2048


def _ask(model: str, prompt: list[int]) -> tuple[float, int]:
    start = time.perf_counter()
    reply = call(f"{URL}/v1/completions", model=model, prompt=prompt, max_tokens=1, temperature=0)
    return time.perf_counter() - start, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def main() -> None:
    keys = {"model": GPT_NEO, "pinned": True, "num_tokens": POOL, "host_cache": "1GiB"}
    models = [keys | {"name": dtype, "dtype": dtype} for dtype in ("bfloat16", "float32")]
    with serving({"models": models}):
        time.sleep(SPARE_SECONDS)
        for model in (model["name"] for model in models):
            _ask(model, tokens(32))
            prompts = [tokens(LENGTH) for _ in range(PROMPTS)]
            computed, loaded = ([_ask(model, prompt) for prompt in prompts] for _ in range(2))
            slow, fast = (1000 * median(seconds for seconds, _ in round) for round in (computed, loaded))
            hits = sum(cached for _, cached in loaded) / (PROMPTS * LENGTH)
            print(f"{model}: computed {slow:.0f} ms, loaded {fast:.0f} ms, {slow / fast:.1f} times; {hits:.1%} cached")


if __name__ == "__main__":
    main()
