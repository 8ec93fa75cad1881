"""Renders the live configuration, and the difference between two, as JSON. The field names are public."""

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
    """List the models that a change has added, changed and removed, and the cluster keys that it has changed."""
    old, new = before.models, after.models
    lists = {
        "added": [name for name in new if name not in old],
        "changed": [name for name in new if name in old and new[name] != old[name]],
        "removed": [name for name in old if name not in new],
    }
    keys = [key for key in CLUSTER_KEYS if getattr(before.config, key) != getattr(after.config, key)]
    parts = [f"{verb} {', '.join(map(repr, names))}" for verb, names in lists.items() if names]
    parts += [f"{name!r} now belongs to the file" for name in sorted(before.added - after.added)]
    parts += [f"set {', '.join(keys)}"] if keys else []
    kept = [name for name in new if name in after.added]
    return lists | {"keys": keys, "kept": kept, "summary": "; ".join(parts) or "nothing has changed"}
