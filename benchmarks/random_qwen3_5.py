"""A checkpoint of random bfloat16 weights in the shape of Qwen3.5-0.8B's text model."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

from benchmarks.client import SMOLLM

SHAPE = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,  # of which every fourth has full attention
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
}


def write_random_qwen3_5(folder: Path) -> None:
    """Write the model, which takes 1.5 GB. It has SmolLM2's chat template and tokenizer, with made-up words added."""
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(**SHAPE, eos_token_id=2)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    tokenizer = json.loads(Path(hf_hub_download(SMOLLM, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"word{index}": index for index in range(len(vocabulary), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(hf_hub_download(SMOLLM, "tokenizer_config.json"), folder / "tokenizer_config.json")
