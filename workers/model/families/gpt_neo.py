"""GPT-Neo: full-attention and sliding-window layers in turn, and attention scores that are not scaled."""

from workers.model.description import Attention, DenseMLP, Layer, ModelDescription
from workers.model.families.config import Config
from workers.model.tensors import Linear, Norm, Table


def describe(config: Config) -> ModelDescription:
    hidden = config.count("hidden_size")
    heads = config.count("num_heads")
    vocabulary = config.count("vocab_size")
    intermediate = config.count("intermediate_size", 4 * hidden)
    max_length = config.count("max_position_embeddings", 2048)
    layer_types: list[str] = []
    for pattern, repeats in config.get("attention_types"):
        layer_types += pattern * repeats

    def norm(name: str) -> Norm:
        return Norm(name, width=hidden, epsilon=config.positive("layer_norm_epsilon", 1e-5), centred=True)

    def layer(index: int) -> Layer:
        prefix = f"transformer.h.{index}"
        attention = Attention(
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            scale=1.0,
            query=Linear(f"{prefix}.attn.attention.q_proj", outputs=hidden, inputs=hidden),
            key=Linear(f"{prefix}.attn.attention.k_proj", outputs=hidden, inputs=hidden),
            value=Linear(f"{prefix}.attn.attention.v_proj", outputs=hidden, inputs=hidden),
            output=Linear(f"{prefix}.attn.attention.out_proj", outputs=hidden, inputs=hidden, bias=True),
            window=config.count("window_size", 256) if layer_types[index] == "local" else None,
        )
        mlp = DenseMLP(
            activation=config.activation("activation_function", "gelu_new"),
            up=Linear(f"{prefix}.mlp.c_fc", outputs=intermediate, inputs=hidden, bias=True),
            down=Linear(f"{prefix}.mlp.c_proj", outputs=hidden, inputs=intermediate, bias=True),
        )
        return Layer(
            attention_norm=norm(f"{prefix}.ln_1"),
            attention=attention,
            feed_forward_norm=norm(f"{prefix}.ln_2"),
            feed_forward=mlp,
        )

    return ModelDescription(
        max_length=max_length,
        embedding=Linear("transformer.wte", outputs=vocabulary, inputs=hidden),
        positions=Table("transformer.wpe.weight", shape=(max_length, hidden)),
        layers=tuple(layer(index) for index in range(config.count("num_layers"))),
        final_norm=norm("transformer.ln_f"),
        head=None if config.get("tie_word_embeddings", True) else Linear("lm_head", outputs=vocabulary, inputs=hidden),
    )
