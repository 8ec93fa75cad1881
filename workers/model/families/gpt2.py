"""GPT-2: learned position embeddings, LayerNorm, a fused QKV projection, and matrices that are stored transposed."""

from workers.model.description import Attention, DenseMLP, Layer, ModelDescription
from workers.model.families.config import Config
from workers.model.tensors import Linear, Norm, Table


def describe(config: Config) -> ModelDescription:
    config.refuse("add_cross_attention")
    hidden = config.count("n_embd")
    heads = config.count("n_head")
    vocabulary = config.count("vocab_size")
    intermediate = config.count("n_inner", 4 * hidden)
    max_length = config.count("n_positions", 1024)
    head_dim = hidden // heads
    scale = head_dim**-0.5 if config.get("scale_attn_weights", True) else 1.0

    def norm(name: str) -> Norm:
        return Norm(name, width=hidden, epsilon=config.positive("layer_norm_epsilon", 1e-5), centred=True)

    def conv1d(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(name, outputs=outputs, inputs=inputs, bias=True, transposed=True)

    def layer(index: int) -> Layer:
        prefix = f"transformer.h.{index}"
        qkv = conv1d(f"{prefix}.attn.c_attn", outputs=3 * hidden, inputs=hidden)
        attention = Attention(
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            scale=scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale,
            query=qkv.with_rows(range(hidden)),
            key=qkv.with_rows(range(hidden, 2 * hidden)),
            value=qkv.with_rows(range(2 * hidden, 3 * hidden)),
            output=conv1d(f"{prefix}.attn.c_proj", outputs=hidden, inputs=hidden),
        )
        mlp = DenseMLP(
            activation=config.activation("activation_function", "gelu_new"),
            up=conv1d(f"{prefix}.mlp.c_fc", outputs=intermediate, inputs=hidden),
            down=conv1d(f"{prefix}.mlp.c_proj", outputs=hidden, inputs=intermediate),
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
        layers=tuple(layer(index) for index in range(config.count("n_layer"))),
        final_norm=norm("transformer.ln_f"),
        head=None if config.get("tie_word_embeddings", True) else Linear("lm_head", outputs=vocabulary, inputs=hidden),
    )
