"""DeepSeek-V4: compressed attention, hash-routed and shared experts, and several residual streams.

Tensors are named as in the published checkpoints.
"""

from dataclasses import replace
from functools import partial

from workers.model.description import (
    CompressedAttention,
    Compressor,
    FeedForward,
    HyperConnection,
    Indexer,
    Layer,
    ModelDescription,
    ModelError,
    MoE,
    MoERouter,
    RoPE,
    ScoringFunction,
)
from workers.model.families import llama, rope
from workers.model.families.config import SLIDING, Config
from workers.model.tensors import ExpertMatrices, Linear, Stored, Table

SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
KINDS = {0: SLIDING, 4: SPARSE, 128: HEAVY}
RENAMES = (
    (r"\.scale$", ".weight_scale_inv"),
    # as transformers writes them
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
)


def describe(config: Config) -> ModelDescription:
    config.refuse("mlp_bias")
    if ratios := config.get("compress_ratios"):
        config = config.with_values(layer_types=config.get("layer_types", [KINDS.get(r, r) for r in ratios]))
    kinds = config.per_layer("layer_types", KINDS.values(), lambda index: SPARSE if index > 2 and index % 2 else HEAVY)
    hashed = config.get("num_hash_layers", 3)
    routings = config.per_layer("mlp_layer_types", ("hash_moe", "moe"), lambda i: "hash_moe" if i < hashed else "moe")
    hidden, vocabulary = config.count("hidden_size"), config.count("vocab_size")

    def layer(at: str, kind: str, routing: str) -> Layer:
        return Layer(
            llama.norm(config, f"{at}.attn_norm"),
            _attention(config, f"{at}.attn", kind),
            llama.norm(config, f"{at}.ffn_norm"),
            _moe(config, f"{at}.ffn", hashed=routing == "hash_moe"),
            connections=(_connection(config, f"{at}.hc_attn"), _connection(config, f"{at}.hc_ffn")),
        )

    return ModelDescription(
        max_length=config.count("max_position_embeddings", 1 << 20),
        embedding=Linear("embed", vocabulary, hidden),
        layers=tuple(layer(f"layers.{index}", kind, routings[index]) for index, kind in enumerate(kinds)),
        final_norm=llama.norm(config, "norm"),
        head=None if config.get("tie_word_embeddings") else Linear("head", vocabulary, hidden),
        merge=_connection(config, "hc_head", only_reads=True),
        overflows_float16=True,
        renames=RENAMES,
    )


def _connection(config: Config, at: str, only_reads: bool = False) -> HyperConnection:
    streams = config.count("hc_mult", 4)
    weights = streams if only_reads else streams * (2 + streams)
    return HyperConnection(
        streams,
        Table(f"{at}_fn", (weights, streams * config.count("hidden_size"))),
        Table(f"{at}_base", (weights,)),
        Table(f"{at}_scale", (1 if only_reads else 3,)),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        epsilon=config.positive("hc_eps", 1e-6),
        iterations=config.count("hc_sinkhorn_iters", 20),
    )


def _attention(config: Config, at: str, kind: str) -> CompressedAttention:
    hidden, heads, width = config.count("hidden_size"), config.count("num_attention_heads"), config.count("head_dim")
    latent, groups, rank = config.count("q_lora_rank"), config.count("o_groups"), config.count("o_lora_rank")
    if heads % groups:
        raise ModelError(f"config.json: {heads} attention heads do not make {groups} equal o_groups")
    first = Linear(f"{at}.wo_a", groups * rank, heads // groups * width)
    second = Linear(f"{at}.wo_b", hidden, groups * rank)
    parts = [range(group * rank, (group + 1) * rank) for group in range(groups)]
    attention = CompressedAttention(
        heads,
        width,
        config.count("sliding_window", 128),
        _rope(config, "main" if kind == SLIDING else "compress"),
        latent=Linear(f"{at}.wq_a", latent, hidden),
        latent_norm=llama.norm(config, f"{at}.q_norm", latent),
        query=Linear(f"{at}.wq_b", heads * width, latent),
        entry=Linear(f"{at}.wkv", width, hidden),
        entry_norm=llama.norm(config, f"{at}.kv_norm", width),
        sinks=Table(f"{at}.attn_sink", (heads,)),
        outputs=tuple((first.with_rows(part), second.with_columns(part)) for part in parts),
    )
    if kind != SLIDING:
        attention = replace(attention, compressor=_compressor(config, f"{at}.compressor", kind, width))
    return replace(attention, indexer=_indexer(config, f"{at}.indexer")) if kind == SPARSE else attention


def _compressor(config: Config, at: str, kind: str, width: int) -> Compressor:
    older_key, usual = ("compress_rate_csa", 4) if kind == SPARSE else ("compress_rate_hca", 128)
    rate = config.count(older_key, Config(config.get("compress_rates", {})).count(kind, usual))
    if width < (turning := _rope(config, "compress").rotary_dim):
        raise ModelError(f"config.json: the rotary embedding takes {turning} elements, and {at} has only {width}")
    outputs = 2 * width if kind == SPARSE else width
    values, gates = (Linear(f"{at}.{name}", outputs, config.count("hidden_size")) for name in ("wkv", "wgate"))
    return Compressor(rate, values, gates, Table(f"{at}.ape", (rate, outputs)), llama.norm(config, f"{at}.norm", width))


def _indexer(config: Config, at: str) -> Indexer:
    heads, width = config.count("index_n_heads"), config.count("index_head_dim")
    return Indexer(
        heads,
        config.count("index_topk"),
        Linear(f"{at}.wq_b", heads * width, config.count("q_lora_rank")),
        Linear(f"{at}.weights_proj", heads, config.count("hidden_size")),
        _compressor(config, f"{at}.compressor", SPARSE, width),
    )


def _rope(config: Config, use: str) -> RoPE:
    """Older files have one set of keys, whose scaling holds for compressed layers alone."""
    width, given = config.count("head_dim"), config.get("rope_scaling") or config.get("rope_parameters", {})
    share = config.get("partial_rotary_factor", config.get("qk_rope_head_dim", width / 8) / width)
    if use in given:
        keys = Config(given[use])
    elif use == "main":
        keys = Config({"rope_theta": config.get("rope_theta")})
    else:
        keys = Config({"attention_factor": 1} | given | {"rope_theta": config.get("compress_rope_theta", 160_000)})
    turning = int(width * keys.number("partial_rotary_factor", share))
    return rope.rope(keys.with_values(partial_rotary_factor=1), turning)


def _moe(config: Config, at: str, hashed: bool) -> MoE:
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    count, chosen = config.count("n_routed_experts"), config.count("num_experts_per_tok")
    activation = replace(config.activation("hidden_act", "silu"), limit=config.positive("swiglu_limit", 10))
    router = MoERouter(
        Linear(f"{at}.gate", count, hidden),
        chosen,
        ScoringFunction(
            config.choice(
                "scoring_func", [ScoringFunction.SIGMOID.value, ScoringFunction.SQRT_SOFTPLUS.value], "sqrtsoftplus"
            )
        ),
        config.number("routed_scaling_factor", 1.5),
        choice_bias=None if hashed else Table(f"{at}.gate.bias", (count,)),
        by_token=Table(f"{at}.gate.tid2eid", (config.count("vocab_size"), chosen), Stored.INTEGERS) if hashed else None,
    )
    matrices = partial(ExpertMatrices, count=count, experts=range(count), packing=config.expert_packing())
    shapes = {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}
    gates, ups, downs = (
        matrices(f"{at}.experts.{{}}.{name}.weight", outputs=outputs, inputs=inputs, rows=range(outputs))
        for name, (outputs, inputs) in shapes.items()
    )
    gate, up, down = (Linear(f"{at}.shared_experts.{name}", *shape) for name, shape in shapes.items())
    return MoE(router, activation, gates, ups, downs, shared=FeedForward(activation, up, down, gate))
