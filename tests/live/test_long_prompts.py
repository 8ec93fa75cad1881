"""Long prompts through a real cluster hold nobody up."""

from concurrent.futures import ThreadPoolExecutor

from tests.support import oracle
from tests.support.client import wait_for
from tests.support.models import tokens


def test_a_short_request_ends_before_the_long_prompts_that_were_sent_before_it(ray, tiny):
    folder, short, ended = tiny("long_gemma3"), tokens(20, seed=0), []
    sizes = {"max_model_len": 32_768, "num_tokens": 32_768, "max_prefill_length": 16}  # One long prompt fits at a time.
    client = ray.deploy(
        {"cpu_devices": 1, "models": [{"name": "long", "model": str(folder), "dtype": "float32"} | sizes]}
    )
    client.load("long")

    def ask(name, prompt):
        reply = client.complete("long", prompt)["choices"][0]["token_ids"]
        ended.append(name)
        return reply

    def both_are_in_the_engine():
        (replica,) = client.cache("long")["replicas"]
        return replica["running"] + replica["waiting"] == 2 or ended

    with ThreadPoolExecutor(2) as pool:
        long_replies = [pool.submit(ask, "long", tokens(30_000, seed)) for seed in (1, 2)]
        wait_for(both_are_in_the_engine)
        oracle.check(folder, short, ask("short", short))
    assert [len(reply.result()) for reply in long_replies] == [4, 4]
    assert ended == ["short", "long", "long"]
