"""Embedders and rerankers for tests: the real ones, and tiny random ones with tokenizers that read any English text.

transformers writes a tiny model. The files of sentence-transformers are written here, in the older format that nearly
all published models have and that it can no longer write. That also spares most tests its slow import.
"""

import json
import random
import string
from functools import lru_cache

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.models import VOCABULARY, randomised

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

WORDS = tuple("the of and to in is it that was for on are with as they have this from cat dog query passage".split())  # noqa: SIM905
"""Each is one token of the tiny encoders. Other words take a token for each letter, as all do in the decoders."""

_SHARED = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "intermediate_size": 150, "initializer_range": 0.15}
_ENCODER = _SHARED | {"hidden_size": 96, "num_attention_heads": 3}
_BERT = _ENCODER | {"max_position_embeddings": 512}
_XLM_ROBERTA = _ENCODER | {"max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_DECODER = _SHARED | {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 1,
}
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
POOLING_MODES = tuple(_FLAGS)

TINY_POOLING = {
    # name: the class, its config, and the options of `write_modules` for one that has those files
    "bert": ("BertModel", _BERT, {"max_seq_length": 256}),
    "xlm_roberta": ("XLMRobertaModel", _XLM_ROBERTA, {"modes": ["cls"], "normalise": False}),
    "bert_dense": ("BertModel", _BERT, {"modes": ["mean", "max"], "dense": [(48, "Tanh"), (24, "Identity")]}),
    "qwen3_embedder": (
        "Qwen3Model",
        _DECODER,
        {"modes": ["lasttoken"], "prompts": {"query": "query: ", "document": ""}},
    ),
    "mistral_embedder": ("MistralModel", _DECODER | {"sliding_window": 40}, {"modes": ["weightedmean"]}),
    "bert_reranker": ("BertForSequenceClassification", _BERT | {"num_labels": 1}, None),
    "xlm_roberta_reranker": ("XLMRobertaForSequenceClassification", _XLM_ROBERTA | {"num_labels": 1}, None),
    "two_label_reranker": ("BertForSequenceClassification", _BERT | {"num_labels": 2}, None),
    "qwen3_reranker": ("Qwen3ForSequenceClassification", _DECODER | {"num_labels": 1}, None),
}


def write_pooling(name, folder, **options):
    """Write one of `TINY_POOLING` into `folder`, and return that. `options` override its own for `write_modules`."""
    class_name, config, modules = TINY_POOLING[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    randomised(model_class(model_class.config_class(**config))).save_pretrained(folder)
    _tokenizer(model_class.config_class.model_type).save_pretrained(folder)
    if modules is not None:
        write_modules(folder, **modules | options)
    return folder


def write_modules(
    folder,
    modes=("mean",),
    dense=(),
    normalise=True,
    max_seq_length=None,
    lower_case=False,
    prompts=None,
    default_prompt=None,
    include_prompt=True,
):
    """Add sentence-transformers' files to a checkpoint. `dense` gives each layer's outputs and activation."""
    size = json.loads((folder / "config.json").read_text())["hidden_size"]
    pooling = {flag: mode in modes for mode, flag in _FLAGS.items()}
    files = {
        "sentence_bert_config.json": {"max_seq_length": max_seq_length, "do_lower_case": lower_case},
        "config_sentence_transformers.json": {"prompts": prompts or {}, "default_prompt_name": default_prompt},
        "1_Pooling/config.json": pooling | {"word_embedding_dimension": size, "include_prompt": include_prompt},
    }
    size *= len(modes)
    for index, (outputs, activation) in enumerate(dense, start=2):
        function = getattr(torch.nn, activation)
        files[f"{index}_Dense/config.json"] = {
            "in_features": size,
            "out_features": outputs,
            "bias": True,
            "activation_function": f"{function.__module__}.{activation}",
        }
        weights = {"linear.weight": torch.randn(outputs, size) / size**0.5, "linear.bias": torch.randn(outputs)}
        (folder / f"{index}_Dense").mkdir(exist_ok=True)
        save_file(weights, folder / f"{index}_Dense/model.safetensors")
        size = outputs
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalise]
    files["modules.json"] = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    return folder


def _tokenizer(family):
    characters = string.ascii_lowercase + string.digits + string.punctuation
    if family == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *characters]
        pieces += [f"##{character}" for character in characters]
        vocabulary = {piece: index for index, piece in enumerate(_filled(pieces))}
        return transformers.BertTokenizer(vocab=vocabulary, model_max_length=512)
    if family == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *(f"▁{word}" for word in WORDS)]
        pieces += characters + string.ascii_uppercase
        return transformers.XLMRobertaTokenizer(vocab=[(each, -1.0) for each in _filled(pieces)], model_max_length=512)
    pieces = _filled(["<end>", "<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <end>", pair="$A <end> $B <end>", special_tokens=[("<end>", 0)]
    )
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>")


def _filled(pieces):
    return pieces + [f"unused{index}" for index in range(VOCABULARY - len(pieces))]


def text_of(words, seed=0):
    """Return a text of so many `WORDS`."""
    return " ".join(random.Random(seed).choices(WORDS, k=words))


@lru_cache(maxsize=4)
def embedder(folder):
    """Return sentence-transformers' model, which is the judge of an embedding."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True, model_kwargs={"dtype": torch.float32})


@lru_cache(maxsize=4)
def cross_encoder(folder):
    """Return sentence-transformers' reranker. Its `predict` gives logits."""
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu", local_files_only=True, activation_fn=torch.nn.Identity())
