"""Reads a model's tokenizer and settings, for its deployment and for the check that comes before it is served."""

from pathlib import Path

from cluster.hub import ModelSource
from cluster.serving.model import ServedModel
from cluster.serving.pooling_model import ServedPoolingModel

TextSide = ServedModel | ServedPoolingModel


def read_text_side(source: ModelSource, folder: Path, max_model_len: int | None = None) -> TextSide:
    """Load the text files that were fetched to `folder`."""
    description = source.description.limited_to(max_model_len)
    if description.pooler:
        return ServedPoolingModel(folder, description, tokenizer=source.tokenizer_path)
    return ServedModel(
        folder, vocabulary=description.vocabulary, max_length=description.max_length, tokenizer=source.tokenizer_path
    )


def check_text_files(source: ModelSource, max_model_len: int | None = None) -> str | None:
    """Load the tokenizer, the settings and any chat template, and return the template's error, if any.

    A model with a broken template still serves completions. A fault in the other files raises `ModelError`.
    """
    model = read_text_side(source, source.fetch_text_files(), max_model_len)
    return model.template_error if isinstance(model, ServedModel) else None
