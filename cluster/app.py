"""Builds the Ray Serve application: the gateways, a deployment for each pinned model, and one for all other models.

A Serve config names it as `import_path: cluster.app:build`.
"""

import time
from typing import Any

from ray import serve
from ray.serve.exceptions import RayServeException

from cluster.config import ConfigError, DeployedConfig, parse
from cluster.http.gateway import Gateway
from cluster.identity import ON_DEMAND, ON_THE_HEAD, deployment_name
from cluster.serving.deployment import ModelDeployment

__all__ = ["build"]

_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 1_000_000,  # each model limits its own queue, and control calls must never wait
    "graceful_shutdown_timeout_s": 3600,  # any change to `args` replaces every replica; their streams finish first
    "graceful_shutdown_wait_loop_s": 0.5,
    "health_check_period_s": 2,  # Serve replaces a dead replica at the next check, and a hung one after three
    "health_check_timeout_s": 5,
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},  # the gateway logs each request once
}
_ON_THE_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": ON_THE_HEAD}
_ON_ANY_NODE: dict[str, Any] = {"num_cpus": 0, "memory": 1 << 20}
"""Ray gives these replicas to the nodes in turn. It would place them at random if they asked for no resource at all.

`max_replicas_per_node` would spread them for certain, but a replica that then finds no node blocks every later deploy
for `graceful_shutdown_timeout_s`.
"""


def build(args: dict[str, Any]) -> serve.Application:
    """Return the application for `args`, whose keys `docs/configuration.md` lists."""
    try:
        deployment = DeployedConfig(parse(args), built_at=time.time())
    except ConfigError as error:
        # Serve would retry the build after any other type of exception.
        raise RayServeException(f"Muntin's configuration is wrong:\n{error}") from None
    config = deployment.config

    names = [*(deployment_name(model.name, model.pinned) for model in config.models), ON_DEMAND]
    handles = {name: _bind_models(name, deployment) for name in dict.fromkeys(names)}

    gateway: serve.Deployment = serve.deployment(
        serve.ingress()(Gateway),
        name="gateway",
        num_replicas=config.gateways,
        ray_actor_options=_ON_THE_HEAD if config.gateways == 1 else _ON_ANY_NODE,
        **_DEPLOYMENT_OPTIONS,
    )
    return gateway.bind(deployment, handles)


def _bind_models(name: str, deployment: DeployedConfig) -> serve.Application:
    host = serve.deployment(ModelDeployment, name=name, ray_actor_options=_ON_THE_HEAD, **_DEPLOYMENT_OPTIONS)
    return host.bind(name, deployment)
