"""Tiny checkpoints for `method: mtp`, and oracles for their drafters that are built from transformers' layers."""

import copy
import shutil
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.folders import edit_config, edit_weights
from tests.support.models import VOCABULARY, randomised
from workers.model.drafters import describe_assistant
from workers.model.folder import describe
from workers.speculation import Drafter, Speculation, SpeculationMethod

NOISY = {"temperature": 4.0, "seed": 1}
"""The noise, which target and drafter share, then decides so much that a random drafter is often right."""

TOLERANCE = 0.01
"""Of a logit. Each pass starts from the hidden state of the one before, so rounding builds up along a draft."""

_PUBLISHED_SPELLINGS = {"model.": "", "layers.0.": "", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
_MTP_BLOCK = "mtp_block"
"""A subfolder with the MTP layer's block, stream merge and norm as a whole model, which transformers can load."""


def write_with_mtp_layer(deepseek, folder):
    """Copy a tiny DeepSeek-V4 into `folder`, and add an MTP layer under the names of the published checkpoints."""
    torch.manual_seed(1)
    shutil.copytree(deepseek, folder)
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    config = transformers.AutoConfig.from_pretrained(deepseek, **layers)
    randomised(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder / _MTP_BLOCK)
    hidden = config.hidden_size
    added = {f"{name}_proj.weight": 0.15 * torch.randn(hidden, hidden) for name in "eh"}
    added |= {f"{name}norm.weight": 1 + 0.2 * torch.randn(hidden) for name in "eh"}
    for name, tensor in load_file(folder / _MTP_BLOCK / "model.safetensors").items():
        for saved, published in _PUBLISHED_SPELLINGS.items():
            name = name.replace(saved, published)
        if not name.startswith(("embed", "head.", "lm_head.")):
            added[name] = tensor
    edit_weights(folder, lambda weights: weights | {f"mtp.0.{name}": tensor for name, tensor in added.items()})
    edit_config(folder, num_nextn_predict_layers=1)
    return folder


def write_assistant(gemma, folder, clusters=False, hidden_size=48):
    """Write an assistant for a tiny Gemma 4. With `clusters`, it drafts from only 3 of 7 parts of the vocabulary."""
    torch.manual_seed(1)
    target = transformers.AutoConfig.from_pretrained(gemma)
    is_unified = "unified" in target.model_type
    keys = {
        "vocab_size": VOCABULARY,
        "hidden_size": hidden_size,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": target.sliding_window,
        "final_logit_softcapping": 3.0,  # which an assistant never applies
        "initializer_range": 0.15,
    }
    if target.attention_k_eq_v:
        keys |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    if not is_unified:
        keys |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    prefix = "Gemma4UnifiedAssistant" if is_unified else "Gemma4Assistant"
    config = getattr(transformers, f"{prefix}Config")(
        text_config=type(target)(**keys, num_kv_shared_layers=3),
        backbone_hidden_size=target.hidden_size,
        use_ordered_embeddings=clusters,
        num_centroids=7,
        centroid_intermediate_top_k=3,
    )
    model = getattr(transformers, f"{prefix}ForCausalLM")(config)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.ndim == 2:
                tensor.normal_(std=0.15)
            else:
                tensor += 0.2 * torch.randn_like(tensor)
        for layer in model.model.layers:
            layer.layer_scalar += 0.2 * torch.randn(1)
    if clusters:
        model.masked_embedding.token_ordering = torch.randperm(VOCABULARY)
    model.save_pretrained(folder)
    return folder


def mtp(target, assistant=None, max_tokens=3):
    """Return the `speculation` for a model's own MTP layer, or for an assistant."""
    drafter = Drafter(assistant, describe_assistant(assistant, describe(target))) if assistant else None
    return Speculation(SpeculationMethod.MTP, max_tokens, drafter)


class Pair(NamedTuple):
    folder: Path  # the target's
    speculation: Speculation
    judge: "MTPLayerOracle | AssistantOracle"


def write_pair(tiny, family, root):
    """Write the drafter of a tiny DeepSeek-V4 or Gemma 4."""
    folder = root / family
    if family == "deepseek_v4":
        return Pair(write_with_mtp_layer(tiny(family), folder), mtp(folder), MTPLayerOracle(folder))
    write_assistant(tiny(family), folder, clusters=family == "gemma4")
    return Pair(tiny(family), mtp(tiny(family), folder), AssistantOracle(tiny(family), folder))


class MTPLayerOracle:
    """Computes what DeepSeek's reference code does, over whole texts and without a cache."""

    def __init__(self, folder):
        self._target = oracle.model(str(folder), torch.float32)
        self._block = oracle.model(str(folder / _MTP_BLOCK), torch.float32).model
        weights = load_file(folder / "model.safetensors")
        self._projections = {name: weights[f"mtp.0.{name}_proj.weight"] for name in "eh"}
        self._norms = {name: copy.deepcopy(self._block.norm) for name in "eh"}
        for name, norm in self._norms.items():
            norm.weight.data = weights[f"mtp.0.{name}norm.weight"]
        self._target_streams = cache(lambda text: _run(self._target.model, text)[0])

    @torch.no_grad()
    def logits(self, text, known, guess):
        """Return the logits of each token of a guess, and of the next, after the first `known` tokens of `text`."""
        streams = self._target_streams(tuple(text))[:, : known - 1]
        rows = []
        for length in range(len(guess) + 1):
            later_tokens = [*text[1:known], *guess[:length]]
            embedded = self._target.model.embed_tokens(torch.tensor([later_tokens]))
            first_streams = self._project("e", embedded)[:, :, None] + self._project("h", streams)
            outputs, normed = _run(self._block, later_tokens, first_streams)
            streams = torch.cat([streams, outputs[:, -1:]], dim=1)
            rows.append(self._target.lm_head(normed[0, -1]))
        return torch.stack(rows)

    def _project(self, name, values):
        return self._norms[name](values) @ self._projections[name].T


def _run(model, tokens, first_streams=None):
    """Return a DeepSeek-V4's streams after its last layer, and their merged and normed form."""
    streams = []
    with (
        model.layers[0].register_forward_pre_hook(lambda *_: first_streams),
        model.layers[-1].register_forward_hook(lambda _layer, _inputs, output: streams.append(output)),
    ):
        normed = model(torch.tensor([tokens]), use_cache=False).last_hidden_state
    return streams[0], normed


class AssistantOracle:
    """Calls the assistant's own `forward` as transformers' candidate generator does after a step of one token."""

    def __init__(self, folder, assistant):
        self._target = oracle.model(str(folder), torch.float32).model
        self._assistant = oracle.model(str(assistant), torch.float32)
        options = {"use_cache": False, "return_shared_kv_states": True}
        self._target_outputs = cache(lambda text: self._target(torch.tensor([text]), **options))

    @torch.no_grad()
    def logits(self, text, known, guess):
        target = self._target_outputs(tuple(text))
        cached = known - 1
        firsts = {"full_attention": 0, "sliding_attention": max(0, cached - self._target.config.sliding_window)}
        shared = {
            kind: tuple(each[:, :, firsts[kind] : cached] for each in pair)
            for kind, pair in target.shared_kv_states.items()
        }
        hidden = target.last_hidden_state[:, cached - 1 : cached]
        rows = []
        for token in (text[cached], *guess):
            joined = torch.cat([self._target.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
            output = self._assistant(
                inputs_embeds=joined, position_ids=torch.tensor([[cached]]), shared_kv_states=shared
            )
            hidden = output.last_hidden_state
            rows.append(output.logits[0, 0])
        logits = torch.stack(rows)
        if self._assistant.config.use_ordered_embeddings:  # It gives the other clusters a low logit, and we give none.
            logits[logits == logits.min(dim=1, keepdim=True).values] = -torch.inf
        return logits


class DraftWitness:
    """Records the logits of every pass of an engine's drafter, for an oracle to judge once the texts are complete."""

    def __init__(self, engine):
        def record_and_sample(result, guesses):
            for row, state in enumerate(result.states):
                guess = list(guesses[state].tokens) if state in guesses else []
                _, rows = self.drafts.get((state, len(state.tokens)), (None, []))
                self.drafts[state, len(state.tokens)] = guess, [*rows[: len(guess)], result.logits[row].clone()]
            return sample(result, guesses)

        self.drafts = {}  # by request and its length at the time: the last pass's guess, and every pass's logits
        proposer = engine.scheduler.speculator.proposer
        sample, proposer._sample = proposer._sample, record_and_sample

    def accepted_lengths(self):
        """Return how many tokens have been accepted between two drafts of a request."""
        ordered = sorted((state.request.id, known) for state, known in self.drafts)
        return {later - earlier - 1 for (one, earlier), (other, later) in pairwise(ordered) if one == other}

    def check(self, judge):
        """Compare the drafts since the last call with the oracle's. Return the most passes of any."""
        drafts, self.drafts = self.drafts, {}
        for (state, known), (guess, rows) in drafts.items():
            expected = judge.logits([max(0, token) for token in state.tokens], known, guess)
            torch.testing.assert_close(torch.stack(rows).cpu(), expected, atol=TOLERANCE, rtol=0)
        return max(len(rows) for _, rows in drafts.values())
