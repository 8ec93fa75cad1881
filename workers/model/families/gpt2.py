"""GPT-2: learned positions, and matrices stored transposed with query, key and value in one."""

from workers.model.description import Attention, FeedForward, Layer, ModelDescription
from workers.model.families.config import Config
from workers.model.tensors import Linear, Norm, Table


def describe(config: Config) -> ModelDescription:
    config.refuse("add_cross_attention")
    hidden, heads, vocabulary = config.count("n_embd"), config.count("n_head"), config.count("vocab_size")
    inner, length = config.count("n_inner", 4 * hidden), config.count("n_positions", 1024)
    scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.positive("layer_norm_epsilon", 1e-5), centred=True)

    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(name, outputs, inputs, bias=True, transposed=True)

    def layer(index: int) -> Layer:
        at = f"transformer.h.{index}"
        all_three = linear(f"{at}.attn.c_attn", 3 * hidden, hidden)
        query, key, value = (all_three.with_rows(range(i * hidden, (i + 1) * hidden)) for i in range(3))
        output = linear(f"{at}.attn.c_proj", hidden, hidden)
        layer_scale = scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale
        feed_forward = FeedForward(
            config.activation("activation_function", "gelu_new"),
            up=linear(f"{at}.mlp.c_fc", inner, hidden),
            down=linear(f"{at}.mlp.c_proj", hidden, inner),
        )
        attention = Attention(heads, heads, hidden // heads, layer_scale, query, key, value, output)
        return Layer(norm(f"{at}.ln_1"), attention, norm(f"{at}.ln_2"), feed_forward)

    return ModelDescription(
        max_length=length,
        embedding=Linear("transformer.wte", vocabulary, hidden),
        positions=Table("transformer.wpe.weight", (length, hidden)),
        layers=tuple(layer(index) for index in range(config.count("n_layer"))),
        final_norm=norm("transformer.ln_f"),
        head=None if config.get("tie_word_embeddings", True) else Linear("lm_head", vocabulary, hidden),
    )
