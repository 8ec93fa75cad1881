"""A GGUF file of random Q4_0 weights, in the shape of twelve of Qwen3-30B-A3B's layers. It takes 4.3 GB."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.client import SMOLLM
from tests.support.gguf_files import add_metadata, finish
from tests.support.gguf_metadata import model_metadata, tokenizer_metadata
from tests.support.models import download

LAYERS, EXPERTS, HIDDEN, INNER, VOCABULARY = 12, 128, 2048, 768, 49_152
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 6144,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": INNER,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}

_NORMS = {"attn_norm": HIDDEN, "ffn_norm": HIDDEN, "attn_q_norm": 128, "attn_k_norm": 128}
_MATRICES = {
    "attn_q": (4096, HIDDEN),
    "attn_k": (512, HIDDEN),
    "attn_v": (512, HIDDEN),
    "attn_output": (HIDDEN, 4096),
    "ffn_gate_exps": (EXPERTS, INNER, HIDDEN),
    "ffn_up_exps": (EXPERTS, INNER, HIDDEN),
    "ffn_down_exps": (EXPERTS, HIDDEN, INNER),
}
_LEVEL_DEVIATION = 4.6  # of a uniform code of 4 bits


def write_random_moe(file: Path) -> None:
    """Write the file, with SmolLM2's tokenizer. The embeddings outweigh the layers, so routing follows the tokens."""
    luck = np.random.default_rng(0)
    writer = gguf.GGUFWriter(file, "qwen3moe")
    add_metadata(writer, model_metadata(CONFIG) | tokenizer_metadata(download(SMOLLM), CONFIG))

    def add_matrix(name: str, shape: tuple[int, ...], deviation: float) -> None:
        blocks = _random_blocks(shape, deviation, luck)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    add_matrix("token_embd", (VOCABULARY, HIDDEN), deviation=1.0)
    add_matrix("output", (VOCABULARY, HIDDEN), deviation=HIDDEN**-0.5)
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    for layer in range(LAYERS):
        for name, width in _NORMS.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        router = luck.normal(scale=HIDDEN**-0.5, size=(EXPERTS, HIDDEN)).astype(np.float32)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        for name, shape in _MATRICES.items():
            add_matrix(f"blk.{layer}.{name}", shape, deviation=shape[-1] ** -0.5)
    finish(writer)


def _random_blocks(shape: tuple[int, ...], deviation: float, luck: np.random.Generator) -> NDArray[Any]:
    """Return blocks of 32 weights in 18 bytes: a float16 scale, and then the codes."""
    blocks = luck.integers(256, size=(*shape[:-1], shape[-1] // 32, 18), dtype=np.uint8)
    scales = blocks[..., :2].view(np.float16)
    scales[:] = np.where(blocks[..., 2:3] & 1, deviation, -deviation) / _LEVEL_DEVIATION
    return blocks.reshape(*shape[:-1], -1)
