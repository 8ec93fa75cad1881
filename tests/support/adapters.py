"""LoRA adapters that PEFT writes, and PEFT as the judge of what a model computes with one."""

import json
import warnings
from functools import lru_cache

import peft
import torch
import transformers

from tests.support.oracle import TOLERANCE


def _base_model(folder):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def write_adapter(base, folder, seed=0, strength=0.3, **options):
    """Write an adapter for the checkpoint in `base` into `folder`, and return that. `options` go to `LoraConfig`.

    PEFT starts B at zero, which would change nothing. Here each update is about `strength` times its input's size.
    """
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # PEFT warns of tied heads and of Conv1D.
        torch.manual_seed(seed)
        model = peft.get_peft_model(_base_model(base), config)
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer) and "default" in layer.lora_B:
                spread = strength * (3 / layer.r["default"]) ** 0.5 / layer.scaling["default"]
                layer.lora_B["default"].weight.normal_(std=spread)
        model.save_pretrained(folder)
    return folder


@lru_cache(maxsize=4)
def adapted(base, adapter):
    """Return PEFT's model, or transformers' own if `adapter` is None."""
    with warnings.catch_warnings(action="ignore"):
        model = _base_model(base)
        return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def logprobs(base, adapter, prompt, reply):
    """[len(reply), vocabulary]"""
    with torch.no_grad():
        logits = adapted(base, adapter)(input_ids=torch.tensor([[*prompt, *reply[:-1]]]), use_cache=False).logits
    return logits[0, -len(reply) :].log_softmax(-1)


def check(base, adapter, prompt, reply, reported):
    """Each token of a greedy reply is PEFT's best or ties with it, and `reported` are their log-probabilities."""
    scores = logprobs(base, adapter, prompt, reply)
    chosen = scores.gather(1, torch.tensor(reply)[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(reported), chosen, atol=TOLERANCE, rtol=0)
    assert (scores.max(dim=1).values - chosen).max() <= TOLERANCE
