"""Runs an MTP drafter on one rank, with the target's kernels, page tables and process group.

Each pass, the target's or the drafter's, leaves hidden states on its rank. The drafter's next pass names those that it
takes, so only their row numbers travel between the ranks.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from kvcache.layout import CacheLayout
from workers.batch import Batch
from workers.kernels.drafter_memory import passed_rows, passed_width
from workers.kernels.interface import Kernels
from workers.kernels.row_store import RowStore
from workers.kernels.transfer import upload
from workers.layers.decoder import Decoder
from workers.layers.loader import WeightLoader
from workers.layers.mtp import AssistedDecoder, DecoderWithMTP, MTPModel
from workers.layers.weight_reader import open_reader
from workers.model.description import Attention, ModelDescription, map_pieces
from workers.model.drafters import check_assistant_shards
from workers.model.sharding import Shard
from workers.spec import EngineSpec


@dataclass(frozen=True)
class DrafterPass:
    """One pass of the drafter, which every rank must run. It has no adapters, so it drafts with the base weights."""

    batch: Batch
    sources: NDArray[np.int32]  # [rows] each row's hidden state, among those that the pass before has left
    source_count: int  # how many that pass has left


class MTPRunner:
    """Compiles both forward passes. `run_target` takes the place of the target's own."""

    def __init__(
        self,
        spec: EngineSpec,
        target: Decoder,
        kernels: Kernels,
        *,
        shard: Shard,
        layout: CacheLayout,
        device: torch.device,
    ) -> None:
        model: MTPModel
        if isinstance(target, DecoderWithMTP):
            model = target
        else:
            model = _load_assistant(spec, target, kernels, shard=shard, layout=layout)
        rows = passed_rows(spec.model, spec.geometry.max_running_requests, spec.geometry.requested_prefill)
        self._inputs, self._outputs = (RowStore(rows, passed_width(spec.model), device) for _ in range(2))
        self._device = device
        self.run_target = kernels.compile(partial(model.verify, self._outputs))
        self._run_drafter = kernels.compile_drafter(partial(model.draft, self._inputs, self._outputs))

    def run_drafter(self, plan: DrafterPass) -> torch.Tensor:
        """Return the drafter's logits, on rank 0. They are valid until its next pass."""
        left = self._outputs.rows(plan.source_count)
        torch.index_select(left, 0, upload(plan.sources, self._device), out=self._inputs.rows(len(plan.batch)))
        return self._run_drafter(plan.batch)


def _load_assistant(
    spec: EngineSpec, target: Decoder, kernels: Kernels, *, shard: Shard, layout: CacheLayout
) -> AssistedDecoder:
    """Load this rank's shard of the assistant. It is too small to gain from the weight cache."""
    drafter = spec.speculation.drafter
    if not (drafter and drafter.model.assistant):
        raise ValueError("method mtp needs a model that is described with its MTP layer, or an assistant")
    check_assistant_shards(drafter.model, spec.model, shard.tp_size)
    loader = WeightLoader(
        shard=shard,
        reader=open_reader(drafter.folder, drafter.model),
        layout=layout,
        kernels=kernels,
        # A row has the position of the last cached token, but its query is rotated as that of the token after it.
        cos_sin=lambda rope: target.cos_sin(rope)[1:],
        matrices=lambda pack, _parts: pack(),
        request_slots=spec.geometry.max_running_requests,
        draft_tokens=spec.speculation.max_tokens,
    )
    return AssistedDecoder(target, shard.part_of(_within_kept_pages(drafter.model, layout.page_size)), loader)


def _within_kept_pages(assistant: ModelDescription, page_size: int) -> ModelDescription:
    """Drop a window's oldest entry if it can be the last of its page, which the target has then let go already."""

    def narrowed(attention: Attention) -> Attention:
        window = attention.window
        return replace(attention, window=window - 1) if window and (window - 1) % page_size == 0 else attention

    fitted: ModelDescription = map_pieces(assistant, Attention, narrowed)
    return fitted
