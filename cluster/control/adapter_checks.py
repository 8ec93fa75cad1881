"""Checks the LoRA adapters of a change before a running server adopts it: their files, and their room."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import replace

from cluster.adapter_state import CheckedAdapter
from cluster.config import AdapterConfig, ClusterConfig, ModelConfig
from cluster.control.adapter_record import AdapterRecord
from cluster.control.adapter_room import refused_adapters
from cluster.control.fleet import Fleet
from cluster.control.runtime import ClusterRuntime
from cluster.errors import ApiError, HubUnavailable, cause_of, invalid
from cluster.hub import ModelSource

MAX_BASES_TRIED = 8
"""An adapter that names no base model is checked against each, if there are no more than this."""

CheckedAdapters = dict[tuple[str, AdapterConfig], CheckedAdapter]
"""The outcome of a check, by the base model's fingerprint and the adapter's entry."""


class AdapterChecker:
    """Each method returns what it has found, or raises the `ApiError` that refuses the change."""

    def __init__(self, fleet: Fleet, runtime: ClusterRuntime) -> None:
        self._fleet = fleet
        self._runtime = runtime

    async def check_files(
        self, config: ClusterConfig, sources: Mapping[str, ModelSource], again: Collection[str] = ()
    ) -> CheckedAdapters:
        """Read the adapters that are new to their base, and those named in `again`. `sources` describes new bases."""
        due = [
            (model, adapter, source)
            for model in config.models
            for adapter in model.adapters
            if adapter.name in again or not self._present_record(model, adapter)
            if (source := sources.get(model.name) or self._present_source(model))
        ]
        outcomes = await asyncio.gather(*(self._check(*each) for each in due))
        pairs = [(model, adapter, outcome) for (model, adapter, _), outcome in zip(due, outcomes, strict=True)]
        if faults := {adapter.name: outcome for _, adapter, outcome in pairs if isinstance(outcome, str)}:
            raise adapters_rejected(faults)
        return {(model.fingerprint, adapter): each for model, adapter, each in pairs if not isinstance(each, str)}

    async def find_base(self, adapter: AdapterConfig) -> str:
        """Return the name of the one model that the adapter suits."""
        models = list(self._fleet.models.values())
        if len(models) == 1:
            return models[0].name
        if len(models) > MAX_BASES_TRIED:
            raise invalid("base_model", f"Give base_model, since there are {len(models)} models.")
        checks = {model.name: self._check(model.config, adapter, model.source) for model in models if model.source}
        outcomes = dict(zip(checks, await asyncio.gather(*checks.values()), strict=True))
        suited = [name for name, outcome in outcomes.items() if not isinstance(outcome, str)]
        if len(suited) > 1:
            raise invalid("base_model", f"Give base_model, since the adapter suits {', '.join(map(repr, suited))}.")
        if not suited:
            causes = set(outcomes.values())
            each_cause = "; ".join(f"for model {name!r}, {cause}" for name, cause in outcomes.items())
            cause = str(causes.pop()) if len(causes) == 1 else f"it suits no model: {each_cause or 'none can be read'}"
            raise adapters_rejected({adapter.name: cause})
        return suited[0]

    def records_under(self, config: ClusterConfig, checked: CheckedAdapters) -> dict[str, dict[str, AdapterRecord]]:
        """Return the records that each model's adapters would have. Those that do not change are the present ones."""

        def record(model: ModelConfig, adapter: AdapterConfig) -> AdapterRecord:
            if new := checked.get((model.fingerprint, adapter)):
                return AdapterRecord(adapter, checked=new, needs_reload=True)
            return self._present_record(model, adapter) or AdapterRecord(adapter)

        return {model.name: {each.name: record(model, each) for each in model.adapters} for model in config.models}

    def check_room(self, config: ClusterConfig, records: Mapping[str, dict[str, AdapterRecord]]) -> None:
        """Check the new adapters of the models that keep their groups. The forecast checks the other models whole."""
        causes: dict[str, str] = {}
        for keys in config.models:
            model = self._fleet.models.get(keys.name)
            if model and model.source and model.fingerprint == keys.fingerprint:
                adapters = records[keys.name]
                new = {name: each for name, each in adapters.items() if each is not model.adapters.get(name)}
                if new:
                    old = {name: each for name, each in adapters.items() if name not in new}
                    refused = refused_adapters(self._fleet, replace(model, adapters=old | new))
                    causes |= {name: cause for name, cause in refused.items() if name in new}
        if causes:
            raise adapters_rejected(causes)

    async def _check(self, model: ModelConfig, adapter: AdapterConfig, source: ModelSource) -> CheckedAdapter | str:
        """Return the checked adapter, or what is wrong with it."""
        try:
            return await self._runtime.check_adapter(
                adapter, model, source.description, self._fleet.config.load_timeout
            )
        except HubUnavailable as error:
            message = f"adapter {adapter.name!r}: {cause_of(error)}"
            raise ApiError(503, "hub_unavailable", message, field="model", retry_after=5) from None
        except (OSError, ValueError) as error:
            return cause_of(error)

    def _present_source(self, keys: ModelConfig) -> ModelSource | None:
        model = self._fleet.models.get(keys.name)
        return model.source if model and model.fingerprint == keys.fingerprint else None

    def _present_record(self, keys: ModelConfig, adapter: AdapterConfig) -> AdapterRecord | None:
        model = self._fleet.models.get(keys.name)
        record = model.adapters.get(adapter.name) if model and model.fingerprint == keys.fingerprint else None
        return record if record and record.config == adapter else None


def adapters_rejected(causes: Mapping[str, str]) -> ApiError:
    """Return the 422 for a change that names adapters which could not be served, with a line for each."""
    lines = [f"adapter {name!r}: {cause}" for name, cause in causes.items()]
    return ApiError(422, "model_rejected", "\n".join(lines), field="model")
