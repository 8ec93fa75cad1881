"""BERT and RoBERTa: encoders with learned positions, attention in both directions, and a LayerNorm after each sum.

XLM-RoBERTa and CamemBERT are RoBERTa with other vocabularies.
"""

from dataclasses import replace

from workers.model.description import Attention, DenseMLP, Layer, ModelDescription, ModelError
from workers.model.families.config import Config
from workers.model.pooling import ModelTask, Pooler, PoolingMode
from workers.model.tensors import Linear, Norm, Table

_RENAMES = (
    (r"^(bert|roberta)\.", ""),  # A checkpoint with a head has the encoder under its family's name.
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),  # These two spellings come from TensorFlow.
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
)


def describe(config: Config) -> ModelDescription:
    config.refuse("is_decoder", "add_cross_attention")
    config.choice("position_embedding_type", ("absolute",), default="absolute")
    hidden = config.count("hidden_size")
    positions = config.count("max_position_embeddings", 512)
    token_types = config.count("type_vocab_size", 2)
    return ModelDescription(
        max_length=positions,
        embedding=Linear("embeddings.word_embeddings", outputs=config.count("vocab_size"), inputs=hidden),
        positions=Table("embeddings.position_embeddings.weight", shape=(positions, hidden)),
        token_types=Table("embeddings.token_type_embeddings.weight", shape=(token_types, hidden)),
        embedding_norm=_norm(config, "embeddings.LayerNorm"),
        layers=tuple(_layer(config, f"encoder.layer.{index}") for index in range(config.count("num_hidden_layers"))),
        final_norm=None,
        head=None,
        pooler=Pooler(ModelTask.EMBED, modes=(PoolingMode.MEAN,)),
        renames=_RENAMES,
    )


def describe_roberta(config: Config) -> ModelDescription:
    """Describe RoBERTa, whose positions begin after the padding token's id."""
    model = describe(config)
    padding = config.get("pad_token_id", 1)
    if not isinstance(padding, int) or not 0 <= padding < model.max_length - 1:
        raise ModelError(f"config.json: pad_token_id must be from 0 to {model.max_length - 2}, not {padding!r}")
    return replace(model, first_position=padding + 1, max_length=model.max_length - padding - 1)


def _layer(config: Config, prefix: str) -> Layer:
    hidden = config.count("hidden_size")
    intermediate = config.count("intermediate_size")
    heads = config.count("num_attention_heads")
    if hidden % heads:
        raise ModelError(f"config.json: {heads} attention heads cannot share a hidden_size of {hidden} evenly")

    def linear(name: str, outputs: int = hidden, inputs: int = hidden) -> Linear:
        return Linear(f"{prefix}.{name}", outputs=outputs, inputs=inputs, bias=True)

    attention = Attention(
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        scale=(hidden // heads) ** -0.5,
        query=linear("attention.self.query"),
        key=linear("attention.self.key"),
        value=linear("attention.self.value"),
        output=linear("attention.output.dense"),
        is_causal=False,
    )
    mlp = DenseMLP(
        activation=config.activation("hidden_act", "gelu"),
        up=linear("intermediate.dense", outputs=intermediate),
        down=linear("output.dense", inputs=intermediate),
    )
    return Layer(
        attention=attention,
        attention_norm=_norm(config, f"{prefix}.attention.output.LayerNorm"),
        feed_forward=mlp,
        feed_forward_norm=_norm(config, f"{prefix}.output.LayerNorm"),
        is_post_norm=True,
    )


def _norm(config: Config, name: str) -> Norm:
    epsilon = config.positive("layer_norm_eps", 1e-12)
    return Norm(name, width=config.count("hidden_size"), epsilon=epsilon, centred=True)
