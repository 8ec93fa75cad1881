"""DeepSeek-V4: compressed attention, an MoE with hash routing and a shared expert, and hyper-connections (mHC).

A layer has compressed sparse attention (CSA), heavily compressed attention (HCA), or only a sliding window. Tensors
are named as in the published checkpoints.
"""

from dataclasses import replace
from functools import partial

from workers.model.description import (
    CompressedAttention,
    Compressor,
    DenseMLP,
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
from workers.model.mtp import MTPLayer
from workers.model.tensors import ExpertMatrices, Linear, StoredAs, Table

CSA = "compressed_sparse_attention"
HCA = "heavily_compressed_attention"
LAYER_TYPE_BY_RATIO = {0: SLIDING, 4: CSA, 128: HCA}
SCORING_FUNCTIONS = (ScoringFunction.SIGMOID.value, ScoringFunction.SQRT_SOFTPLUS.value)
RENAMES = (
    (r"\.scale$", ".weight_scale_inv"),
    # These are the names that transformers writes.
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    # And these are the names of its modules in memory, which an adapter's tensors have.
    (r"\.self_attn\.", ".attn."),
    (r"\.compressor\.indexer\.(kv_proj|gate_proj)\.", r".indexer.compressor.\1."),
    (r"\.compressor\.indexer\.(scorer\.)?", ".indexer."),
    (r"\.(q_a|q_b|o_b|kv)_proj\.", r".w\1."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.mlp\.shared_experts\.gate_proj\.", ".ffn.shared_experts.w1."),
    (r"\.mlp\.shared_experts\.down_proj\.", ".ffn.shared_experts.w2."),
    (r"\.mlp\.shared_experts\.up_proj\.", ".ffn.shared_experts.w3."),
)


def describe(config: Config) -> ModelDescription:
    config.refuse("mlp_bias")
    layer_types = _layer_types(config)
    num_hash_layers = config.get("num_hash_layers", 3)
    mlp_types = config.per_layer(
        "mlp_layer_types",
        supported=("hash_moe", "moe"),
        default=lambda index: "hash_moe" if index < num_hash_layers else "moe",
    )
    hidden = config.count("hidden_size")
    vocabulary = config.count("vocab_size")
    return ModelDescription(
        max_length=config.count("max_position_embeddings", 1 << 20),
        embedding=Linear("embed", outputs=vocabulary, inputs=hidden),
        layers=tuple(
            _layer(config, f"layers.{index}", layer_type, hash_routed=mlp_types[index] == "hash_moe")
            for index, layer_type in enumerate(layer_types)
        ),
        final_norm=llama.norm(config, "norm"),
        head=None if config.get("tie_word_embeddings") else Linear("head", outputs=vocabulary, inputs=hidden),
        merge=_hyper_connection(config, "hc_head", only_reads=True),
        overflows_float16=True,
        renames=RENAMES,
    )


def describe_mtp(config: Config) -> MTPLayer:
    """Describe the first MTP layer, which makes every token of a draft."""
    hidden = config.count("hidden_size")
    if any(config.get("compress_ratios", [])[config.count("num_hidden_layers") :][:1]):
        raise ModelError("config.json: compress_ratios gives the MTP layer a compressor, which is not supported")
    return MTPLayer(
        embedding_norm=llama.norm(config, "mtp.0.enorm"),
        embedding_projection=Linear("mtp.0.e_proj", outputs=hidden, inputs=hidden),
        stream_norm=llama.norm(config, "mtp.0.hnorm"),
        stream_projection=Linear("mtp.0.h_proj", outputs=hidden, inputs=hidden),
        layer=_layer(config, "mtp.0", SLIDING, hash_routed=False),
        merge=_hyper_connection(config, "mtp.0.hc_head", only_reads=True),
        final_norm=llama.norm(config, "mtp.0.norm"),
    )


def _layer(config: Config, prefix: str, layer_type: str, hash_routed: bool) -> Layer:
    return Layer(
        attention_norm=llama.norm(config, f"{prefix}.attn_norm"),
        attention=_attention(config, f"{prefix}.attn", layer_type),
        feed_forward_norm=llama.norm(config, f"{prefix}.ffn_norm"),
        feed_forward=_moe(config, f"{prefix}.ffn", hash_routed),
        hyper_connections=(
            _hyper_connection(config, f"{prefix}.hc_attn"),
            _hyper_connection(config, f"{prefix}.hc_ffn"),
        ),
    )


def _layer_types(config: Config) -> list[str]:
    """Return each layer's type of attention. Older files give its compression ratio instead."""
    if ratios := config.get("compress_ratios"):
        from_ratios = [LAYER_TYPE_BY_RATIO.get(ratio, ratio) for ratio in ratios]
        config = config.with_values(layer_types=config.get("layer_types", from_ratios))
    return config.per_layer(
        "layer_types",
        supported=LAYER_TYPE_BY_RATIO.values(),
        default=lambda index: CSA if index > 2 and index % 2 else HCA,
    )


def _hyper_connection(config: Config, prefix: str, only_reads: bool = False) -> HyperConnection:
    streams = config.count("hc_mult", 4)
    num_weights = streams if only_reads else streams * (2 + streams)
    return HyperConnection(
        streams=streams,
        matrix=Table(f"{prefix}_fn", shape=(num_weights, streams * config.count("hidden_size"))),
        bias=Table(f"{prefix}_base", shape=(num_weights,)),
        scales=Table(f"{prefix}_scale", shape=(1 if only_reads else 3,)),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        epsilon=config.positive("hc_eps", 1e-6),
        sinkhorn_iterations=config.count("hc_sinkhorn_iters", 20),
    )


def _attention(config: Config, prefix: str, layer_type: str) -> CompressedAttention:
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim")
    q_lora_rank = config.count("q_lora_rank")
    groups = config.count("o_groups")
    o_lora_rank = config.count("o_lora_rank")
    if heads % groups:
        raise ModelError(f"config.json: {heads} attention heads do not make {groups} equal o_groups")
    output_down = Linear(f"{prefix}.wo_a", outputs=groups * o_lora_rank, inputs=heads // groups * head_dim)
    output_up = Linear(f"{prefix}.wo_b", outputs=hidden, inputs=groups * o_lora_rank)
    group_slices = [range(group * o_lora_rank, (group + 1) * o_lora_rank) for group in range(groups)]
    return CompressedAttention(
        heads=heads,
        head_dim=head_dim,
        window=config.count("sliding_window", 128),
        rope=_rope(config, "main" if layer_type == SLIDING else "compress"),
        latent=Linear(f"{prefix}.wq_a", outputs=q_lora_rank, inputs=hidden),
        latent_norm=llama.norm(config, f"{prefix}.q_norm", q_lora_rank),
        query=Linear(f"{prefix}.wq_b", outputs=heads * head_dim, inputs=q_lora_rank),
        entry=Linear(f"{prefix}.wkv", outputs=head_dim, inputs=hidden),
        entry_norm=llama.norm(config, f"{prefix}.kv_norm", head_dim),
        sinks=Table(f"{prefix}.attn_sink", shape=(heads,)),
        outputs=tuple((output_down.with_rows(part), output_up.with_columns(part)) for part in group_slices),
        compressor=None if layer_type == SLIDING else _compressor(config, f"{prefix}.compressor", layer_type, head_dim),
        indexer=_indexer(config, f"{prefix}.indexer") if layer_type == CSA else None,
    )


def _compressor(config: Config, prefix: str, layer_type: str, head_dim: int) -> Compressor:
    rates = Config(config.get("compress_rates", {}))  # Older files have a key for each rate, which wins.
    if layer_type == CSA:
        rate = config.count("compress_rate_csa", rates.count(CSA, 4))
        outputs = 2 * head_dim  # Its entries overlap.
    else:
        rate = config.count("compress_rate_hca", rates.count(HCA, 128))
        outputs = head_dim
    rotary_dim = _rope(config, "compress").rotary_dim
    if head_dim < rotary_dim:
        raise ModelError(
            f"config.json: the rotary embedding takes {rotary_dim} elements, and {prefix} has only {head_dim}"
        )
    hidden = config.count("hidden_size")
    return Compressor(
        rate=rate,
        values=Linear(f"{prefix}.wkv", outputs=outputs, inputs=hidden),
        gates=Linear(f"{prefix}.wgate", outputs=outputs, inputs=hidden),
        position_gates=Table(f"{prefix}.ape", shape=(rate, outputs)),
        norm=llama.norm(config, f"{prefix}.norm", head_dim),
    )


def _indexer(config: Config, prefix: str) -> Indexer:
    heads = config.count("index_n_heads")
    head_dim = config.count("index_head_dim")
    return Indexer(
        heads=heads,
        top_k=config.count("index_topk"),
        query=Linear(f"{prefix}.wq_b", outputs=heads * head_dim, inputs=config.count("q_lora_rank")),
        head_weights=Linear(f"{prefix}.weights_proj", outputs=heads, inputs=config.count("hidden_size")),
        keys=_compressor(config, f"{prefix}.compressor", CSA, head_dim),
    )


def _rope(config: Config, section: str) -> RoPE:
    """Describe the RoPE of sliding-window layers ("main") or of compressed ones ("compress").

    Older files have one set of parameters, whose scaling holds for compressed layers alone.
    """
    head_dim = config.count("head_dim")
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    rotary_share = config.get("partial_rotary_factor", config.get("qk_rope_head_dim", head_dim / 8) / head_dim)
    if section in given:
        params = Config(given[section])
    elif section == "main":
        params = Config({"rope_theta": config.get("rope_theta")})
    else:
        params = Config({"attention_factor": 1} | given | {"rope_theta": config.get("compress_rope_theta", 160_000)})
    rotary_dim = int(head_dim * params.number("partial_rotary_factor", rotary_share))
    return rope.describe(params.with_values(partial_rotary_factor=1), rotary_dim)


def _moe(config: Config, prefix: str, hash_routed: bool) -> MoE:
    hidden = config.count("hidden_size")
    intermediate = config.count("moe_intermediate_size")
    num_experts = config.count("n_routed_experts")
    top_k = config.count("num_experts_per_tok")
    activation = replace(config.activation("hidden_act", "silu"), limit=config.positive("swiglu_limit", 10))
    hash_table = Table(f"{prefix}.gate.tid2eid", shape=(config.count("vocab_size"), top_k), stored_as=StoredAs.INTEGERS)
    router = MoERouter(
        linear=Linear(f"{prefix}.gate", outputs=num_experts, inputs=hidden),
        top_k=top_k,
        scoring_function=ScoringFunction(config.choice("scoring_func", SCORING_FUNCTIONS, "sqrtsoftplus")),
        routed_scaling_factor=config.number("routed_scaling_factor", 1.5),
        correction_bias=None if hash_routed else Table(f"{prefix}.gate.bias", shape=(num_experts,)),
        experts_by_token=hash_table if hash_routed else None,
    )
    experts = partial(ExpertMatrices, count=num_experts, experts=range(num_experts))
    expert_prefix = prefix + ".experts.{}"
    return MoE(
        router=router,
        activation=activation,
        gates=experts(f"{expert_prefix}.w1.weight", outputs=intermediate, inputs=hidden, rows=range(intermediate)),
        ups=experts(f"{expert_prefix}.w3.weight", outputs=intermediate, inputs=hidden, rows=range(intermediate)),
        downs=experts(f"{expert_prefix}.w2.weight", outputs=hidden, inputs=intermediate, rows=range(hidden)),
        shared=DenseMLP(
            activation=activation,
            gate=Linear(f"{prefix}.shared_experts.w1", outputs=intermediate, inputs=hidden),
            up=Linear(f"{prefix}.shared_experts.w3", outputs=intermediate, inputs=hidden),
            down=Linear(f"{prefix}.shared_experts.w2", outputs=hidden, inputs=intermediate),
        ),
    )
