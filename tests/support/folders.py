"""Edits a checkpoint's folder, and finds the published files that some tests read."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def edit_weights(folder, edit):
    """Rewrite the folder's weights with `edit`, which maps one dict of tensors to another."""
    file = folder / "model.safetensors"
    save_file(edit(load_file(file)), file, metadata={"format": "pt"})


def with_own_head(folder):
    """Give a tied model a stored head that differs from its embedding in one row, enough to change its scores."""

    def add_head(weights):
        (embedding,) = (tensor for name, tensor in weights.items() if name.endswith(("wte.weight", "tokens.weight")))
        head = embedding.clone()
        head[77] *= 30
        return weights | {"lm_head.weight": head}

    edit_weights(folder, add_head)
    return folder


def published():
    """Return the folder of published files, or skip the test if there is none."""
    if not (path := os.environ.get("MUNTIN_PUBLISHED")):
        pytest.skip("MUNTIN_PUBLISHED does not name a folder of published configs")
    return Path(path)
