"""Qwen3.5 at its published sizes, as far as planning needs them, and a simulated cluster that serves one."""

from dataclasses import replace

from tests.support.fleet import GIB, SOURCE
from tests.support.simulated_cluster import World
from workers.model.families import describe


def _config(layers, hidden, heads, kv_heads, value_heads, **others):
    return {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "max_position_embeddings": 262_144,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "linear_num_value_heads": value_heads,
    } | others


_MOE = {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8}
_MOE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}

CONFIGS = {
    "0.8B": _config(24, 1024, heads=8, kv_heads=2, value_heads=16, intermediate_size=3584, tie_word_embeddings=True),
    "4B": _config(32, 2560, heads=16, kv_heads=4, value_heads=32, intermediate_size=9216, tie_word_embeddings=True),
    "27B": _config(64, 5120, heads=24, kv_heads=4, value_heads=48, intermediate_size=17_408),
    "35B-A3B": _config(40, 2048, heads=16, kv_heads=2, value_heads=32, **_MOE),
}


def recurrent_world(models, size="0.8B", memory=8 * GIB, **options):
    world = World(models, memory=memory, **options)
    world.source = replace(SOURCE, description=describe(CONFIGS[size]))
    return world
