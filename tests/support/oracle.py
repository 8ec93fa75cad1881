"""transformers as the judge of a reply. The reply is fed back to it, so a near tie cannot send the two apart."""

from functools import lru_cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from workers.kernels.noise import sample_key, token_bits
from workers.kernels.selection import settle_vector_math

TOLERANCE = 1e-3

settle_vector_math()


@lru_cache(maxsize=4)
def model(folder, dtype):
    capped = getattr(AutoConfig.from_pretrained(folder), "attn_logit_softcapping", None)  # which only "eager" applies
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=capped and "eager").eval()


@lru_cache(maxsize=40)
def _logprobs(folder, prompt, reply, dtype):
    with torch.no_grad():
        output = model(folder, dtype)(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply), use_cache=False)
    return output.logits[0].float().log_softmax(-1)


def logprobs(folder, prompt, reply, dtype=torch.float32):
    """[len(reply), vocabulary]"""
    return _logprobs(str(folder), tuple(prompt), tuple(reply), dtype)


def check(folder, prompt, reply, reported=None, temperature=0, seed=0):
    """Each token is the one that transformers' scores choose, or ties with it; and `reported` are their values."""
    assert reply
    scores = logprobs(folder, prompt, reply)
    chosen = torch.tensor(reply)[:, None]
    if reported is not None:
        torch.testing.assert_close(torch.tensor(reported), scores.gather(1, chosen)[:, 0], atol=TOLERANCE, rtol=0)
    if temperature:
        vocabulary = torch.arange(scores.shape[1])
        bits = torch.stack([token_bits(sample_key(seed, len(prompt) + i), vocabulary) for i in range(len(reply))])
        scores = scores / temperature - (-(1 - (bits.double() + 0.5) / 2**32).log()).log()
    behind = scores.max(dim=1).values - scores.gather(1, chosen)[:, 0]
    assert behind.max() <= TOLERANCE, f"token {behind.argmax()} of the reply is not the best"
