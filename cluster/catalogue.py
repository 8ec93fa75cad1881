"""The configuration that is in force: the last file that was deployed or applied, and the changes made since.

The controller owns it, and the gateways and model deployments follow it. So a change restarts no process.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from cluster.config import ClusterConfig, DeployedConfig, ModelConfig
from cluster.errors import ApiError, no_such_model
from cluster.identity import deployment_name

FIXED_KEYS = ("gateways", "cpu_devices", "cpu_device_memory")
"""The keys that only a deployment can change, since they replace Serve's replicas or every model's groups."""

TOKENS_KEPT = 32


@dataclass(frozen=True)
class Catalogue:
    """Each method returns the catalogue after one change, or raises the `ApiError` that refuses it."""

    config: ClusterConfig
    built_at: float  # of the Serve application
    own_deployments: frozenset[str]  # the models that were pinned then. All others share one deployment.
    added: frozenset[str] = frozenset()  # the models that are in no file
    changed_at: float = 0.0  # it differs after every change, so followers compare only this
    tokens: tuple[str, ...] = ()  # of the latest calls that changed it, which Ray repeats if the controller restarts

    @classmethod
    def of(cls, deployment: DeployedConfig) -> Self:
        pinned = frozenset(model.name for model in deployment.config.models if model.pinned)
        return cls(
            config=deployment.config,
            built_at=deployment.built_at,
            own_deployments=pinned,
            changed_at=deployment.built_at,
        )

    @cached_property
    def models(self) -> dict[str, ModelConfig]:
        return {model.name: model for model in self.config.models}

    def deployment_of(self, model: str) -> str:
        """Return the name of the Serve deployment that takes a model's requests."""
        return deployment_name(model, pinned=model in self.own_deployments)

    def stamped(self, now: float, token: str | None = None) -> Self:
        """Mark a changed catalogue as new to its followers. `token` names the call that changed it."""
        tokens = (*self.tokens, token)[-TOKENS_KEPT:] if token else self.tokens
        return replace(self, changed_at=max(now, self.changed_at + 0.001), tokens=tokens)

    def redeployed(self, deployment: DeployedConfig) -> Self:
        own_deployments = self.of(deployment).own_deployments
        return replace(
            self._with_file(deployment.config), built_at=deployment.built_at, own_deployments=own_deployments
        )

    def applied(self, config: ClusterConfig) -> Self:
        if fixed := [key for key in FIXED_KEYS if getattr(config, key) != getattr(self.config, key)]:
            message = f"A running server cannot change {' or '.join(fixed)}; restart or redeploy it for that."
            raise ApiError(409, "restart_required", message, field=fixed[0])
        if self.config.keys_file and not config.keys_file:
            message = "The file has no keys_file, which could open the server to all; restart or redeploy it for that."
            raise ApiError(409, "restart_required", message, field="keys_file")
        return self._with_file(config)

    def with_model(self, model: ModelConfig) -> Self:
        if model.name in self.models:
            message = f"There is a model {model.name!r} already; remove it first, or give this one another name."
            raise ApiError(409, "model_exists", message, field="name")
        config = _with_models(self.config, [*self.config.models, model])
        return replace(self, config=config, added=self.added | {model.name})

    def without_model(self, name: str) -> Self:
        if name not in self.models:
            raise no_such_model(name, known=self.models)
        if len(self.models) == 1:
            message = f"Model {name!r} is the only one, and a server needs one; add another first."
            raise ApiError(409, "last_model", message, field="model")
        config = _with_models(self.config, [model for model in self.config.models if model.name != name])
        return replace(self, config=config, added=self.added - {name})

    def _with_file(self, config: ClusterConfig) -> Self:
        """Replace all but the added models. One that the file names belongs to the file from now on."""
        added = self.added - {model.name for model in config.models}
        kept = [model for model in self.config.models if model.name in added]
        return replace(self, config=_with_models(config, [*config.models, *kept]), added=added)


def _with_models(config: ClusterConfig, models: list[ModelConfig]) -> ClusterConfig:
    return config.model_copy(update={"models": tuple(models)})
