"""GPT-Neo: full and window layers in turn, and attention scores that are not scaled."""

from workers.model.description import Attention, FeedForward, Layer, ModelDescription
from workers.model.families.config import Config
from workers.model.tensors import Linear, Norm, Table


def describe(config: Config) -> ModelDescription:
    hidden, heads, vocabulary = config.count("hidden_size"), config.count("num_heads"), config.count("vocab_size")
    inner, length = config.count("intermediate_size", 4 * hidden), config.count("max_position_embeddings", 2048)
    kinds = [kind for pattern, repeats in config.get("attention_types") for kind in pattern * repeats]

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.positive("layer_norm_epsilon", 1e-5), centred=True)

    def layer(index: int) -> Layer:
        at = f"transformer.h.{index}"
        query, key, value = (Linear(f"{at}.attn.attention.{part}_proj", hidden, hidden) for part in "qkv")
        output = Linear(f"{at}.attn.attention.out_proj", hidden, hidden, bias=True)
        window = config.count("window_size", 256) if kinds[index] == "local" else None
        attention = Attention(heads, heads, hidden // heads, 1.0, query, key, value, output, window)
        feed_forward = FeedForward(
            config.activation("activation_function", "gelu_new"),
            up=Linear(f"{at}.mlp.c_fc", inner, hidden, bias=True),
            down=Linear(f"{at}.mlp.c_proj", hidden, inner, bias=True),
        )
        return Layer(norm(f"{at}.ln_1"), attention, norm(f"{at}.ln_2"), feed_forward)

    return ModelDescription(
        max_length=length,
        embedding=Linear("transformer.wte", vocabulary, hidden),
        positions=Table("transformer.wpe.weight", (length, hidden)),
        layers=tuple(layer(index) for index in range(config.count("num_layers"))),
        final_norm=norm("transformer.ln_f"),
        head=None if config.get("tie_word_embeddings", True) else Linear("lm_head", vocabulary, hidden),
    )
