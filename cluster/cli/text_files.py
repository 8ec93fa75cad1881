"""Finding, before Ray starts, the faults that a model's deployment would find in its tokenizer and settings."""

from cluster.hub import Source
from cluster.serving.model import ServedModel


def check_text_files(source: Source) -> str | None:
    """Raises `ModelError` for a tokenizer or `generation_config.json` that cannot be used.

    An error in the chat template is returned instead, since the model still serves completions.
    """
    return ServedModel(
        source.fetch_text_files(), source.description.vocabulary, source.description.max_length
    ).template_error
