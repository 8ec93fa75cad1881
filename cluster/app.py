"""Builds the Ray Serve application: one gateway, and one deployment for each model.

A Serve config names it as `import_path: cluster.app:build`.
"""

import hashlib
import re
import time
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from cluster.config import ConfigError, DeployedConfig, ModelConfig, parse
from cluster.http.gateway import Gateway
from cluster.http.turnstile import Turnstile
from cluster.identity import ON_THE_HEAD
from cluster.serving.deployment import ModelDeployment

__all__ = ["build"]

IDLE_DEPLOYMENT_SECONDS = 1800
"""How long an unpinned model keeps its deployment after its last request, so that it can return quickly."""

_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0, "resources": ON_THE_HEAD},
    "max_ongoing_requests": 1_000_000,  # the gateway limits each model's queue, and control calls must never wait
    "graceful_shutdown_timeout_s": 3600,  # any change to `args` replaces every replica; their streams finish first
    "graceful_shutdown_wait_loop_s": 0.5,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},  # the gateway logs each request once
}


def build(args: dict[str, Any]) -> serve.Application:
    """Return the application for `args`, whose keys `docs/configuration.md` lists."""
    try:
        deployment = DeployedConfig(parse(args), built_at=time.time())
    except ConfigError as error:
        # Serve would retry the build after any other type of exception.
        raise RayServeException(f"Muntin's configuration is wrong:\n{error}") from None
    models = {model.name: _bind_model(model, deployment) for model in deployment.config.models}
    turnstile: dict[str, Any] = {"request_router_class": Turnstile}
    gateway: serve.Deployment = serve.deployment(
        serve.ingress()(Gateway), name="gateway", request_router_config=turnstile, **_DEPLOYMENT_OPTIONS
    )
    return gateway.bind(deployment, models)


def _bind_model(model: ModelConfig, deployment: DeployedConfig) -> serve.Application:
    """Return a model's deployment. That of an unpinned model scales to zero while it is idle."""
    scale_from_zero = {
        "min_replicas": 0,
        "max_replicas": 1,
        "upscale_delay_s": 0,
        "downscale_to_zero_delay_s": IDLE_DEPLOYMENT_SECONDS,
    }
    scaling: dict[str, Any] = {} if model.pinned else {"autoscaling_config": scale_from_zero}
    name = _deployment_name(model.name)
    return serve.deployment(ModelDeployment, name=name, **_DEPLOYMENT_OPTIONS, **scaling).bind(model, deployment)


def _deployment_name(model: str) -> str:
    """Return a name that Serve can put in file names and metric labels.

    The hash keeps apart models whose names differ only in punctuation.
    """
    readable = re.sub("[^A-Za-z0-9.]+", "-", model)[-48:].strip("-")
    digest = hashlib.sha256(model.encode()).hexdigest()[:6]
    return f"{readable}-{digest}"
