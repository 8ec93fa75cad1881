"""The configuration that is in force: the last file that was deployed or applied, and the changes made since.

The controller owns it, and the gateways and model deployments follow it. So a change restarts no process.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from cluster.config import AdapterConfig, ClusterConfig, DeployedConfig, ModelConfig
from cluster.errors import ApiError, no_such_model
from cluster.identity import deployment_name
from workers.model.lora import MAX_ADAPTERS

FIXED_KEYS = ("gateways", "cpu_devices", "cpu_device_memory")
"""The keys that only a deployment can change, since they replace Serve's replicas or every model's groups."""

TOKENS_KEPT = 32


class ListedAdapter(NamedTuple):
    base: str  # the name of its model
    entry: AdapterConfig


@dataclass(frozen=True)
class Catalogue:
    """Each method returns the catalogue after one change, or raises the `ApiError` that refuses it."""

    config: ClusterConfig
    built_at: float  # of the Serve application
    own_deployments: frozenset[str]  # the models that were pinned then. All others share one deployment.
    added: frozenset[str] = frozenset()  # the models that are in no file
    changed_at: float = 0.0  # it differs after every change, so followers compare only this
    tokens: tuple[str, ...] = ()  # of the latest calls that changed it, which Ray repeats if the controller restarts
    added_adapters: frozenset[str] = frozenset()  # the adapters that are in no file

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

    @cached_property
    def adapters(self) -> dict[str, ListedAdapter]:
        return {each.name: ListedAdapter(model.name, each) for model in self.config.models for each in model.adapters}

    @property
    def names(self) -> set[str]:
        """The names of all models and adapters."""
        return self.models.keys() | self.adapters.keys()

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
        changed = self._with_file(config)
        self._check_nothing_is_lost(changed)
        return changed

    def with_model(self, model: ModelConfig) -> Self:
        for name in model.names:
            self._check_unused(name)
        return replace(
            self,
            config=_with_models(self.config, [*self.config.models, model]),
            added=self.added | {model.name},
            added_adapters=self.added_adapters | {adapter.name for adapter in model.adapters},
        )

    def with_adapter(self, base: str, adapter: AdapterConfig, may_replace: bool) -> Self:
        if base not in self.models:
            raise replace(no_such_model(base, known=self.models), field="base_model")
        entries = {each.name: each for each in self.models[base].adapters}
        if adapter.name not in entries:
            self._check_unused(adapter.name)
        elif not may_replace:
            message = f"There is an adapter {adapter.name!r} already; replace it, or give this one another name."
            raise ApiError(409, "model_exists", message, field="name")
        entries[adapter.name] = adapter
        if len(entries) > MAX_ADAPTERS:
            raise _too_many_adapters(base)
        return self._with_adapters(base, list(entries.values()), added=self.added_adapters | {adapter.name})

    def without_adapter(self, name: str) -> Self:
        if name not in self.adapters:
            known = f"The adapters are {', '.join(map(repr, self.adapters))}." if self.adapters else "There are none."
            raise ApiError(404, "model_not_found", f"There is no adapter {name[:200]!r}. {known}", field="model")
        base = self.adapters[name].base
        others = [adapter for adapter in self.models[base].adapters if adapter.name != name]
        return self._with_adapters(base, others, added=self.added_adapters - {name})

    def without_model(self, name: str) -> Self:
        if name not in self.models:
            raise no_such_model(name, known=[*self.models, *self.adapters])
        if len(self.models) == 1:
            message = f"Model {name!r} is the only one, and a server needs one; add another first."
            raise ApiError(409, "last_model", message, field="model")
        config = _with_models(self.config, [model for model in self.config.models if model.name != name])
        added_adapters = self.added_adapters.difference(self.models[name].names)
        return replace(self, config=config, added=self.added - {name}, added_adapters=added_adapters)

    def _check_unused(self, name: str) -> None:
        if name in self.models or name in self.adapters:
            holder = (
                f"a model {name!r}" if name in self.models else f"an adapter {name!r} of {self.adapters[name].base!r}"
            )
            message = f"There is {holder} already; remove it first, or give this one another name."
            raise ApiError(409, "model_exists", message, field="name")

    def _with_adapters(self, base: str, adapters: list[AdapterConfig], added: frozenset[str]) -> Self:
        models = [model.with_adapters(adapters) if model.name == base else model for model in self.config.models]
        return replace(self, config=_with_models(self.config, models), added_adapters=added)

    def _with_file(self, config: ClusterConfig) -> Self:
        """Replace all but what was added. A name that the file uses belongs to the file from now on.

        An added adapter stays for as long as there is a model with its base's name.
        """
        in_file = {name for model in config.models for name in model.names}
        added = self.added - in_file
        outside = self.added_adapters - in_file
        kept = [model.with_adapters(()) for model in self.config.models if model.name in added]
        models = []
        for model in [*config.models, *kept]:
            former = self.models[model.name].adapters if model.name in self.models else ()
            extra = [adapter for adapter in former if adapter.name in outside]
            models.append(model.with_adapters([*model.adapters, *extra][:MAX_ADAPTERS]) if extra else model)
        staying = outside & {adapter.name for model in models for adapter in model.adapters}
        return replace(self, config=_with_models(config, models), added=added, added_adapters=staying)

    def _check_nothing_is_lost(self, changed: "Catalogue") -> None:
        """Refuse a file that would push out something added. A deployment, which cannot be refused, does so."""
        for name in sorted(self.added - changed.models.keys()):
            self._check_unused(name)
        for name in sorted(self.added_adapters - changed.adapters.keys()):
            if name in changed.models:
                self._check_unused(name)
            if (base := self.adapters[name].base) in changed.models:
                raise _too_many_adapters(base)


def _too_many_adapters(base: str) -> ApiError:
    message = f"Model {base!r} would have more than {MAX_ADAPTERS} adapters, which is the most; remove some first."
    return ApiError(409, "too_many_adapters", message, field="base_model")


def _with_models(config: ClusterConfig, models: list[ModelConfig]) -> ClusterConfig:
    return config.model_copy(update={"models": tuple(models)})
