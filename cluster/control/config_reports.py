"""Renders the live configuration, and the difference between two, as JSON. The field names are public."""

from collections.abc import Mapping
from typing import Any

from cluster.catalogue import Catalogue
from cluster.config import CLUSTER_KEYS
from cluster.control.fleet import Fleet
from cluster.control.rebuild.target import config_drift

Json = dict[str, Any]


def live_config(fleet: Fleet) -> Json:
    """Return the `args` under which a new server would have the present models, and the sizes that rebuilds set."""
    models = []
    for model in fleet.models.values():
        keys = model.config.as_written() | config_drift(fleet, model)
        models.append({key: value for key, value in keys.items() if value is not None})
    return fleet.config.as_written() | {"models": models}


def changes(before: Catalogue, after: Catalogue) -> Json:
    """List the models and the adapters that a change has added, changed and removed, and its cluster keys."""
    lists = _differences(
        *({name: keys.with_adapters(()) for name, keys in each.models.items()} for each in (before, after))
    )
    adapters = _differences(before.adapters, after.adapters)
    keys = [key for key in CLUSTER_KEYS if getattr(before.config, key) != getattr(after.config, key)]
    parts = [f"{verb} {', '.join(map(repr, names))}" for verb, names in lists.items() if names]
    parts += [f"{verb} adapter {name!r}" for verb, names in adapters.items() for name in names]
    taken_over = (before.added - after.added) | (before.added_adapters - after.added_adapters)
    parts += [f"{name!r} now belongs to the file" for name in sorted(taken_over & after.names)]
    parts += [f"set {', '.join(keys)}"] if keys else []
    adapters["kept"] = [name for name in after.adapters if name in after.added_adapters]
    kept = [name for name in after.models if name in after.added]
    summary = "; ".join(parts) or "nothing has changed"
    return lists | {"keys": keys, "kept": kept, "adapters": adapters, "summary": summary}


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, list[str]]:
    return {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "removed": [name for name in old if name not in new],
    }
