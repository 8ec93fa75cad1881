"""Tells from file names which GGUF files make up a model, and which model a tag such as Q4_K_M means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from workers.model.description import ModelError

DEFAULT_TAGS = ("Q4_K_M", "Q4_K_S", "Q4_0", "MXFP4", "IQ4_XS", "IQ4_NL", "Q5_K_M", "Q6_K", "Q8_0", "BF16", "F16", "F32")
"""Where there are several models and no tag is given, the first of these that there is applies."""

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|[-.])imatrix(_\w+)?\.gguf$|^mtp-|^\.", re.IGNORECASE)
"""Vision projectors, importance matrices, draft heads and hidden files, which lie beside models."""


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_names(name: str) -> list[str]:
    """Name all the files of the model that one file belongs to, in order."""
    if not (split := _SPLIT.search(name)) or not int(split[2]):
        return [name]
    return [_SPLIT.sub(f"-{number:05}-of-{split[2]}", name) for number in range(1, int(split[2]) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """Name each GGUF model among some files by its first split, whether or not that is among them."""
    models = [name for name in names if is_gguf_name(name) and not _NO_MODEL.search(PurePosixPath(name).name)]
    return sorted({_SPLIT.sub(r"-00001-of-\2", name) for name in models})


def choose_model(names: Iterable[str], tag: str | None, where: str) -> str:
    """Name the first file of the model that `tag` means, or of the default one. If it is not clear, list them all."""
    models = models_among(names)
    if not models:
        raise ModelError(f"{where} has no GGUF model")
    if tag in models:
        return tag
    if tag is None or (tag.lower() == "latest" and not _tagged(models, tag)):  # Ollama's name for the default
        defaults = (tagged for default in DEFAULT_TAGS if (tagged := _tagged(models, default)))
        matches = next(defaults, models)
    else:
        matches = _tagged(models, tag)
    whole = {_stem(name) for name in matches if not _SPLIT.search(name)}  # Some publish a file beside its splits.
    matches = [name for name in matches if not (_SPLIT.search(name) and _stem(name) in whole)]
    if len(matches) == 1:
        return matches[0]
    if not matches:
        raise ModelError(f"{where} has no GGUF model with the tag {tag}; it has: {', '.join(models)}")
    raise ModelError(
        f"{where} has several GGUF models{f' with the tag {tag}' if tag else ''}: {', '.join(matches)}. "
        "Choose one by giving its file's name, or the end of it, after a colon"
    )


def _tagged(models: list[str], tag: str) -> list[str]:
    """Return the models that `tag` fits best: as the whole name, as its end, or as any part of it."""
    wanted = re.escape(_stem(tag))
    patterns = (
        rf"^{wanted}$",
        rf"(^|/){wanted}$",
        rf"(?<!-ud)[-.]{wanted}$",  # Unsloth publishes UD-Q4_K_M beside Q4_K_M.
        rf"[-._ ]{wanted}$",
        rf"(^|[-._/]){wanted}[-./]",
    )
    for pattern in patterns:
        if matches := [name for name in models if re.search(pattern, _stem(name))]:
            return matches
    return []


def _stem(name: str) -> str:
    return _SPLIT.sub("", name).lower().removesuffix(".gguf")
