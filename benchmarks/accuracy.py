"""The mean error of bfloat16 log-probabilities against float32 in transformers: the engine's, and transformers' own."""

import torch
from transformers import AutoModelForCausalLM, logging

from benchmarks.client import GPT_NEO, SMOLLM
from benchmarks.engine import start
from workers.messages import Request, Sampling

PROMPT = list(range(1000, 1020))
REPLY = 400


def _logprobs(name: str, reply: list[int], dtype: torch.dtype) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + reply[:-1]]), logits_to_keep=REPLY).logits[0]
    return logits.float().log_softmax(-1)[range(REPLY), reply]


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for name in (SMOLLM, GPT_NEO):
        engine = start(name)
        output = engine.generate([Request("", PROMPT, REPLY, Sampling(temperature=1.0, seed=0, logprobs=0))])[""]
        engine.close()
        exact, theirs = (_logprobs(name, output.tokens, dtype) for dtype in (torch.float32, torch.bfloat16))
        ours = torch.tensor([each.chosen for each in output.logprobs])
        print(f"{name}: {(ours - exact).abs().mean():.4f}, and {(theirs - exact).abs().mean():.4f} in transformers")


if __name__ == "__main__":
    main()
