"""Measures the time from a request for an evicted model to its first token, with GPT-Neo evicted on the way."""

import argparse
import time

from benchmarks.client import GPT_NEO, SMOLLM, call, complete, tokens
from benchmarks.server import SPARE_SECONDS, URL, serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--memory", default="2GiB", help="of the device, which must hold either model but not both")
    options = parser.parse_args()
    models = [{"model": options.model}, {"model": GPT_NEO}]
    # Elastic caches would shrink until both models fit.
    with serving({"cpu_device_memory": options.memory, "elastic_cache": False, "models": models}):
        complete(URL, options.model, tokens(32), 1)
        for _ in range(5):
            time.sleep(SPARE_SECONDS)
            complete(URL, GPT_NEO, tokens(32), 1)
            time.sleep(SPARE_SECONDS)
            seconds = complete(URL, options.model, tokens(32), 1).first_token
            states = [model["state"] for model in call(f"{URL}/v1/cluster")["models"]]
            assert states == ["ready", "unloaded"], states
            print(f"first token after {seconds:.2f} s")


if __name__ == "__main__":
    main()
