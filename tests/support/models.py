"""The real models that tests download, and tiny random ones that transformers writes."""

import random
from functools import cache
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT_NEO = "EleutherAI/gpt-neo-125m"
GPT2 = "distilbert/distilgpt2"

VOCABULARY = 301  # divides by nothing that a kernel or a shard would like
_ENDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.15}
_LLAMA = _ENDS | {
    "hidden_size": 64,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 32,
    "max_position_embeddings": 4096,
}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = _LLAMA | {
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_hidden_layers": 3,
    "sliding_window": 40,
    "query_pre_attn_scalar": 24,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 256}
_ALTERNATING = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 40, "global_head_dim": 64}
_DEEPSEEK = _ENDS | {
    "hidden_size": 64,
    "num_attention_heads": 6,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 48,
    "o_groups": 3,
    "o_lora_rank": 24,
    "index_n_heads": 24,  # with few, many scores are exactly 0, and top-k would have ties
    "index_head_dim": 16,
    "index_topk": 12,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "swiglu_limit": 1.5,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "max_position_embeddings": 131_072,
}
_QWEN3_5 = _LLAMA | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 3,  # so that two ranks share one
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 72}
TINY = {
    "llama": lambda: transformers.LlamaConfig(
        **_LLAMA | {"hidden_size": 96},
        attention_bias=True,
        mlp_bias=True,
        rope_parameters=_LLAMA3 | {"original_max_position_embeddings": 64},
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **_GEMMA, layer_types=["sliding_attention", "full_attention", "sliding_attention"]
    ),
    "long_gemma3": lambda: transformers.Gemma3TextConfig(
        **_GEMMA | {"num_attention_heads": 1, "sliding_window": 512, "max_position_embeddings": 65_536},
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "windows_only": lambda: transformers.Gemma3TextConfig(
        **_GEMMA | {"head_dim": 256, "intermediate_size": 77}, layer_types=["sliding_attention"] * 3
    ),
    "qwen2": lambda: transformers.Qwen2Config(
        **_LLAMA, use_sliding_window=True, sliding_window=40, max_window_layers=1, tie_word_embeddings=True
    ),
    "qwen3": lambda: transformers.Qwen3Config(**_LLAMA, sliding_window=40, rope_parameters=dict(_YARN)),
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(**_QWEN3_5),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeTextConfig(**_QWEN3_5_MOE),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(**_QWEN3_5_MOE, mlp_only_layers=[1]),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**_LLAMA | _EXPERTS, decoder_sparse_step=2, norm_topk_prob=False),
    "mixtral": lambda: transformers.MixtralConfig(
        **_LLAMA | {"intermediate_size": 72}, num_local_experts=5, sliding_window=40
    ),
    "granite": lambda: transformers.GraniteConfig(
        **_LLAMA,
        embedding_multiplier=3.0,
        attention_multiplier=0.1,
        residual_multiplier=0.4,
        logits_scaling=0.7,
        tie_word_embeddings=True,
    ),
    "mistral": lambda: transformers.MistralConfig(**_LLAMA, sliding_window=40),
    "ministral": lambda: transformers.MinistralConfig(**_LLAMA, **_ALTERNATING),
    "ministral3": lambda: transformers.Ministral3Config(
        **_LLAMA, rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3}
    ),
    "gemma2": lambda: transformers.Gemma2Config(
        **_LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2},
        sliding_window=40,
        query_pre_attn_scalar=24,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
    ),
    "gemma4": lambda: transformers.Gemma4TextConfig(
        **_GEMMA4 | {"num_hidden_layers": 5},
        layer_types=[f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=16,
        vocab_size_per_layer_input=VOCABULARY,
        final_logit_softcapping=3.0,
    ),
    "gemma4_experts": lambda: transformers.Gemma4TextConfig(
        **_GEMMA4 | _ALTERNATING,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=40,
    ),
    "gemma4_unified": lambda: transformers.Gemma4UnifiedTextConfig(**_GEMMA4 | _ALTERNATING),
    "gpt_oss": lambda: transformers.GptOssConfig(
        **_LLAMA | {"intermediate_size": 96},
        sliding_window=40,
        num_local_experts=5,
        num_experts_per_tok=2,
        swiglu_limit=1.5,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "deepseek_v4": lambda: transformers.DeepseekV4Config(
        **_DEEPSEEK, rope_parameters=_YARN | {"factor": 32.0, "original_max_position_embeddings": 4096}
    ),
    "gpt2": lambda: transformers.GPT2Config(
        **_ENDS, n_embd=96, n_head=3, n_layer=2, n_positions=1024, scale_attn_by_inverse_layer_idx=True
    ),
    "gpt_neo": lambda: transformers.GPTNeoConfig(
        **_ENDS, hidden_size=96, num_heads=3, num_layers=2, attention_types=[[["global", "local"], 1]], window_size=33
    ),
}
VARIANTS = {
    "deep_moe": lambda: transformers.Qwen3MoeConfig(**_LLAMA | _EXPERTS | {"num_hidden_layers": 4, "num_experts": 12}),
    # As in the published model, an entry is four times as wide as the indexer's key, and most layers are of rate 4.
    "sparse_deepseek_v4": lambda: transformers.DeepseekV4Config(
        **_DEEPSEEK
        | {"head_dim": 64, "num_attention_heads": 3, "index_topk": 8}
        | {"layer_types": ["compressed_sparse_attention"] * 2 + ["heavily_compressed_attention"]},
        rope_parameters=_YARN | {"factor": 32.0, "original_max_position_embeddings": 4096},
    ),
}
"""Further shapes of those families, which the tests of every family leave out."""


@cache
def download(name):
    """Fetch the commit that a server would pin, which is that of `config.json`. A mirror's listing may name another."""
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    return Path(snapshot_download(name, revision=commit, allow_patterns=["*.json", "*.jinja", "model.safetensors"]))


@torch.no_grad()
def randomised(model):
    """Norms, biases, sinks and routing tables start as ones or zeros, which hides mistakes."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.random_(model.config.n_routed_experts)
        elif name.endswith(("sinks", "position_bias")):
            tensor.normal_()
        elif name.endswith("A_log"):  # Some heads remember for thousands of tokens, so that a wrong state shows.
            tensor.copy_(torch.linspace(-8, 1, len(tensor))[torch.randperm(len(tensor))])
        elif tensor.ndim == 1 or name.endswith("bias"):
            tensor += 0.2 * torch.randn_like(tensor)
    return model


def write_tiny(name, folder):
    torch.manual_seed(0)
    model = randomised(transformers.AutoModelForCausalLM.from_config((TINY | VARIANTS)[name]()))
    model.save_pretrained(folder, max_shard_size="200KB" if name == "llama" else "1GB")
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"word{index}" for index in range(VOCABULARY - len(symbols))]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}" if name == "llama" else None
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return folder


def tokens(count, seed, below=VOCABULARY):
    generator = random.Random(seed)
    return [generator.randrange(1, below) for _ in range(count)]
