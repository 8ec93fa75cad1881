"""Adds to a model's source what its `speculative_config` needs, or refuses a drafter that cannot work with it.

No weights are downloaded for this, so a wrong drafter is refused before anything is fetched or evicted.
"""

from dataclasses import replace

from cluster import hub
from cluster.model_source import ModelSource, naming_the_drafter
from cluster.speculative_config import SpeculativeConfig
from workers.model.description import ModelError
from workers.model.draft_vocabulary import check_same_tokens
from workers.model.drafters import has_dspark, with_mtp_layer
from workers.speculation import SpeculationMethod


def with_drafter(source: ModelSource, keys: SpeculativeConfig | None) -> ModelSource:
    """Return `source` with its drafter pinned and described. `keys` is None where the key was left out."""
    model = source.description
    if model.compressed_tokens > 1:  # Only DeepSeek-V4 has DSpark.
        source = replace(source, has_dspark=has_dspark(source.fetch_text_files()))
    if keys is None or keys.method is SpeculationMethod.OFF:
        return source
    if model.pooler:
        raise ModelError(f"its task is {model.task}, so it generates no tokens to draft; remove speculative_config")
    if keys.method is SpeculationMethod.NGRAM:
        return source
    folder = source.fetch_text_files()
    with naming_the_drafter(keys.model):
        if keys.location is None:
            return replace(source, description=with_mtp_layer(folder, model))
        if keys.method is SpeculationMethod.MTP:
            return replace(source, drafter=hub.resolve_drafter(keys.location, keys.model_revision, assists=model))
        drafter = hub.resolve_drafter(keys.location, keys.model_revision)
        if drafter.description.pooler:
            raise ModelError(f"its task is {drafter.description.task}, and a draft model must generate")
        check_same_tokens(target=source.tokenizer_path or folder, drafter=drafter.fetch_text_files())
        return replace(source, drafter=drafter)
