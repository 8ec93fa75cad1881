"""Builds the speculator that an engine's spec asks for."""

from kvcache.cache import HybridKVCache
from workers.engine.model_runner import ModelRunner
from workers.engine.speculation.draft_model import DraftModelProposer
from workers.engine.speculation.mtp import AssistantProposer, MTPLayerProposer
from workers.engine.speculation.ngram import NgramProposer
from workers.engine.speculation.proposer import Proposer
from workers.engine.speculation.speculator import Speculator
from workers.engine.speculation.step_costs import StepCosts
from workers.spec import DeviceKind, EngineSpec
from workers.speculation import SpeculationMethod, max_verified_rows

FREE_ROWS = {DeviceKind.CPU: 8, DeviceKind.GPU: 128}
"""Up to about so many rows, a decode step is bound by memory. This is only where the measuring starts from."""

RECURRENT_ROWS_PER_DRAFT = 1.5
"""A recurrent model computes the accepted part of a draft again if the rest is rejected."""


def choose_speculator(spec: EngineSpec, cache: HybridKVCache, runner: ModelRunner) -> Speculator | None:
    if spec.speculation.method is SpeculationMethod.OFF:
        return None
    costs = StepCosts(
        max_rows=max_verified_rows(spec.geometry.max_running_requests),
        free_rows=FREE_ROWS[spec.seats[0].kind],
        rows_per_draft=RECURRENT_ROWS_PER_DRAFT if spec.model.is_recurrent else 1,
    )
    proposer = _choose_proposer(spec, cache, runner)
    return Speculator(proposer, cache, costs, max_tokens=spec.speculation.max_tokens, vocabulary=spec.model.vocabulary)


def _choose_proposer(spec: EngineSpec, cache: HybridKVCache, runner: ModelRunner) -> Proposer:
    if spec.speculation.method is SpeculationMethod.MTP:
        return MTPLayerProposer(spec, runner, cache) if spec.model.mtp else AssistantProposer(spec, runner, cache)
    if spec.speculation.method is SpeculationMethod.DRAFT_MODEL:
        return DraftModelProposer(spec)
    return NgramProposer()
