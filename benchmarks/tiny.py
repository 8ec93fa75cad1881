"""A random Llama so small that the engine costs almost nothing, which leaves the layers around it to be measured.

It is written without torch, whose pages the server would otherwise share with the benchmark, and so count less of.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from benchmarks.client import SMOLLM

SMOLLM_VOCABULARY = 49_152
HIDDEN = 64
LAYERS = 2


def write_tiny(folder: Path, vocabulary: int = SMOLLM_VOCABULARY, context: int = 4096) -> Path:
    """Write the model, with SmolLM2's chat template and the first `vocabulary` tokens of its tokenizer."""
    folder.mkdir(parents=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": context,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_weights(vocabulary), folder / "model.safetensors")
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(vocabulary)))
    shutil.copy(hf_hub_download(SMOLLM, "tokenizer_config.json"), folder)
    return folder


def _weights(vocabulary: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)

    def matrix(rows: int) -> np.ndarray:
        return generator.normal(scale=0.15, size=(rows, HIDDEN)).astype(np.float32)

    weights = {"model.embed_tokens.weight": matrix(vocabulary), "model.norm.weight": np.ones(HIDDEN, np.float32)}
    for layer in range(LAYERS):
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
            weights[f"model.layers.{layer}.{name}_proj.weight"] = matrix(HIDDEN)
        for name in ("input", "post_attention"):
            weights[f"model.layers.{layer}.{name}_layernorm.weight"] = np.ones(HIDDEN, np.float32)
    return weights


def _tokenizer(vocabulary: int) -> dict:
    tokenizer = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer.json")).read_text())
    model = tokenizer["model"]
    model["vocab"] = {token: index for token, index in model["vocab"].items() if index < vocabulary}
    model["merges"] = [merge for merge in model["merges"] if "".join(merge).replace(" ", "") in model["vocab"]]
    return tokenizer
