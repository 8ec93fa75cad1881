"""Learns from the autoscaler's configuration whether it could add a node with GPUs.

Ray has no way to ask. Its GCS has a record of the node types, but neither version of the autoscaler writes it.
"""

import os
from functools import lru_cache
from pathlib import Path

import yaml

LAUNCHER_CONFIG = "~/ray_bootstrap_config.yaml"
"""Where `ray up` puts the configuration on the head, with each node type's resources filled in.

KubeRay has no such file, so the Helm chart resolves `device: auto` itself.
"""


def autoscaler_offers_gpus() -> bool:
    """Say whether a type of worker has GPUs and may be started. Call this on the head, where the controller runs."""
    try:
        return _offers_gpus(Path(os.path.expanduser(LAUNCHER_CONFIG)).read_bytes())
    except (OSError, yaml.YAMLError):  # Then no autoscaler runs on this file either.
        return False


@lru_cache(maxsize=1)  # The controller asks at every survey, and YAML is slow to parse.
def _offers_gpus(text: bytes) -> bool:
    config = yaml.safe_load(text) or {}
    most_in_all = config.get("max_workers", 1)
    for name, node_type in config.get("available_node_types", {}).items():
        most = node_type.get("max_workers", 0 if name == config.get("head_node_type") else most_in_all)
        if node_type.get("resources", {}).get("GPU") and most and most_in_all:
            return True
    return False
