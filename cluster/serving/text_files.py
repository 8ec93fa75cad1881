"""Finds, before a model is served, the faults that its deployment would find in its tokenizer and settings."""

from cluster.hub import ModelSource
from cluster.serving.model import ServedModel


def check_text_files(source: ModelSource) -> str | None:
    """Load the tokenizer, `generation_config.json` and chat template, and return the template's error, if any.

    A model with a broken template still serves completions. A fault in the other files raises `ModelError`.
    """
    description = source.description
    model = ServedModel(
        source.fetch_text_files(),
        vocabulary=description.vocabulary,
        max_length=description.max_length,
        tokenizer=source.tokenizer_path,
    )
    return model.template_error
