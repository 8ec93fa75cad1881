"""Decides whether a checkpoint generates, embeds or reranks, and gives its description the pooler for that task."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from workers.model import sentence_transformers
from workers.model.description import CompressedAttention, ModelDescription, ModelError
from workers.model.pooling import HeadActivation, HeadDense, ModelTask, Pooler, PoolingMode
from workers.model.tensors import Table

AUTO = "auto"
"""The task is taken from the checkpoint."""

_CLASSIFIER = "ForSequenceClassification"


def requested_task(task: str) -> ModelTask | None:
    """Return the task that the key `task` names, or None if the checkpoint is to tell."""
    if task not in (AUTO, *ModelTask):
        raise ModelError(f"task {task!r} is not supported; these are: {', '.join((AUTO, *ModelTask))}")
    return None if task == AUTO else ModelTask(task)


def with_task(
    model: ModelDescription, folder: Path, config: Mapping[str, Any], task: str, exists: Callable[[str], bool]
) -> ModelDescription:
    """Turn a family's description into that of the model as it is served. `config` is what `config.json` holds."""
    chosen = requested_task(task) or _own_task(model, folder, config)
    if chosen is ModelTask.GENERATE:
        if model.pooler:
            raise ModelError(f"task is generate, but a {config['model_type']} model is an encoder, and cannot generate")
        return model
    _refuse_own_code(config)
    pooler = None
    if sentence_transformers.saved_task(folder) is chosen:
        if _scores_by_logits(folder):
            raise _no_classifier(config)
        pooler = sentence_transformers.read_pooler(folder, chosen, model.hidden, exists)
    sentence_transformers.check_settings(folder)
    limit = sentence_transformers.longest_input(folder)
    pooler = pooler or (_plain_embedder(config) if chosen is ModelTask.EMBED else _classifier(model, config))
    if chosen is ModelTask.RERANK and (labels := pooler.dimensions(model.hidden)) > 2:
        raise ModelError(f"the model is a classifier with {labels} labels; a reranker has one or two")
    return replace(with_pooler(model, pooler), max_length=min(model.max_length, limit or model.max_length))


def with_pooler(model: ModelDescription, pooler: Pooler) -> ModelDescription:
    """Put a pooler in the place of a model's LM head. Raise `ModelError` if its layers need a KV cache."""
    if model.is_recurrent:
        raise ModelError(f"a model with recurrent layers cannot {pooler.task}; it can only generate")
    for attention in model.attentions:
        if isinstance(attention, CompressedAttention):
            raise ModelError(f"a model with compressed attention cannot {pooler.task}; it can only generate")
        if attention.kv_source_layer is not None:
            raise ModelError(f"a model with KV sharing between layers cannot {pooler.task}; it can only generate")
    if model.layer_embeddings:
        raise ModelError(f"a model with per-layer embeddings cannot {pooler.task}; it can only generate")
    final_norm = model.final_norm and replace(model.final_norm, scale=1.0)  # Granite scales its logits there.
    return replace(model, pooler=pooler, head=None, logit_cap=None, final_norm=final_norm)


def _own_task(model: ModelDescription, folder: Path, config: Mapping[str, Any]) -> ModelTask:
    """Return what the checkpoint was saved for. A decoder generates unless its files plainly say otherwise."""
    if _scores_by_logits(folder):
        return model.task
    if saved := sentence_transformers.saved_task(folder):
        return saved
    return ModelTask.RERANK if _architecture(config).endswith(_CLASSIFIER) else model.task


def _scores_by_logits(folder: Path) -> bool:
    """Say whether the checkpoint is a language model that reranks by its logits for "yes" and "no"."""
    return any(module.kind == "LogitScore" for module in sentence_transformers.read_modules(folder))


def _architecture(config: Mapping[str, Any]) -> str:
    """Name the class of transformers that saved the checkpoint."""
    names = config.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _refuse_own_code(config: Mapping[str, Any]) -> None:
    """Refuse a checkpoint that names a served family, but whose own classes compute something else."""
    if "colbert" in _architecture(config).lower():
        raise ModelError(f"config.json: {_architecture(config)} is a multi-vector model, and those are not served")
    if "AutoModel" in str(config.get("auto_map")):
        raise ModelError("config.json: auto_map says that the model needs its own code, which is never run")


def _plain_embedder(config: Mapping[str, Any]) -> Pooler:
    """Pool as sentence-transformers does for a checkpoint that it did not save."""
    is_language_model = _architecture(config).endswith("ForCausalLM")
    return Pooler(ModelTask.EMBED, modes=(PoolingMode.LAST_TOKEN if is_language_model else PoolingMode.MEAN,))


def _classifier(model: ModelDescription, config: Mapping[str, Any]) -> Pooler:
    """Describe the head of one of transformers' classes for sequence classification."""
    if not _architecture(config).endswith(_CLASSIFIER):
        raise _no_classifier(config)
    names = config.get("id2label")
    labels = config.get("num_labels") or (len(names) if isinstance(names, dict) else 2)
    if not isinstance(labels, int) or labels < 1:
        raise ModelError(f"config.json: the number of labels must be a positive integer, not {labels!r}")

    def dense(name: str, outputs: int, activation: HeadActivation = HeadActivation.IDENTITY) -> HeadDense:
        weight = Table(f"{name}.weight", shape=(outputs, model.hidden))
        return HeadDense(weight=weight, bias=Table(f"{name}.bias", shape=(outputs,)), activation=activation)

    if model.task is ModelTask.GENERATE:
        score = replace(dense("score", labels), bias=None)
        return Pooler(ModelTask.RERANK, modes=(PoolingMode.LAST_TOKEN,), steps=(score,))
    is_bert = config["model_type"] == "bert"
    first, second = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    steps = (dense(first, model.hidden, HeadActivation.TANH), dense(second, labels))
    return Pooler(ModelTask.RERANK, modes=(PoolingMode.FIRST_TOKEN,), steps=steps)


def _no_classifier(config: Mapping[str, Any]) -> ModelError:
    architecture = _architecture(config) or "model of no stated class"
    return ModelError(
        f"task is rerank, but the checkpoint is a {architecture}, which has no head that scores. A reranker is saved "
        f'as a *{_CLASSIFIER}; one that answers "yes" or "no" as a language model is not served as a reranker'
    )
