"""A back end on its own, over a small cache, with seeded inputs. Needs no pytest, since the GPU benchmark uses it."""

from dataclasses import replace
from functools import partial
from math import prod
from unittest.mock import patch

import numpy as np
import torch

from kvcache.dtype import DType
from kvcache.geometry import CapacitySource, Geometry, PageCost, pages_for
from kvcache.layout import FULL_POOL, CacheLayout, Entry, LayerCache, PoolSpec
from kvcache.slabs import KVStorage
from workers.batch import NO_PAGE_CHANGES, Batch, PageChanges
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.distributed.collectives import ProcessGroup
from workers.kernels.gpu.backend import TritonKernels
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.graphs import StepGraphs, graph_shapes, pooling_graph_shapes, verification_graph_shapes
from workers.kernels.gpu.pages import DevicePageTables
from workers.kernels.interface import NormWeights
from workers.kernels.reference import ReferenceKernels
from workers.kernels.selection import device_of
from workers.model.sharding import WINDOW_POOL, Shard
from workers.spec import DeviceKind, Seat

MAX_LENGTH = 320
REQUESTS = 3
SLOTS = np.array([38, 0, 7], np.int32)
POOLS = FULL_POOL, WINDOW_POOL
STATE_POOL = 1
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""The allowed error, relative to the largest value of a row."""

_GPU = device_of(Seat(DeviceKind.GPU))


def dtypes():
    """Return the dtypes in which every case can run on this machine."""
    before_ampere = torch.cuda.is_available() and Chip.of(_GPU).capability < (8, 0)
    return ["float16"] if before_ampere else ["float32", "float16", "bfloat16"]


def layout_of(layers, dtype, window=None, page_size=16):
    """Return a layout that always has both pools, so that a kernel that reads the wrong one is found out."""
    dtype = DType(str(dtype).removeprefix("torch."))
    return CacheLayout((PoolSpec("full", dtype), PoolSpec("window", dtype, window)), tuple(layers), page_size)


def storage_of(layout, pages, device):
    cost = PageCost(layout.page_size, layout.pools, tuple(map(layout.page_bytes, range(len(layout.pools)))))
    return KVStorage(layout, Geometry(cost, (pages,) * len(layout.pools), CapacitySource.DERIVED, 1, 1), device)


def one_rank(device):
    return ProcessGroup(PlanChannel(Shard(), Rendezvous()), device)


class Rig:
    """Drives the Triton or the reference back end. The same calls give the same inputs on both."""

    def __init__(self, dtype, reference=False, device=None, chip=None):
        self.max_span = 1
        self.dtype = dtype
        self.device = device or _GPU
        self.is_reference = reference
        self._chip = chip or Chip.of(self.device)
        self.generator = torch.Generator().manual_seed(0)

    def start(self, *entries, window=None, page_size=16, cache_dtype=None):
        """Start a back end for a layer that stores `entries`. Pages lie in many slabs, out of order, and hold NaN."""
        before = LayerCache(tuple(Entry(pool, (16,)) for pool in POOLS))
        self.layout = layout_of([before, LayerCache(entries)], cache_dtype or self.dtype, window, page_size)
        pages = REQUESTS * pages_for(MAX_LENGTH, page_size)
        with patch("kvcache.slabs.slab_pages", return_value=5):
            self.storage = storage_of(self.layout, pages, self.device)
        for _, slabs in self.storage.parts:
            for page in range(pages):
                slabs.page(page).view(torch.int16).fill_(-1)
        self._ids = np.stack([torch.randperm(pages, generator=self.generator).int().numpy() for _ in POOLS])
        return self._start_kernels()

    def start_uncached(self):
        """Start a back end without a KV cache, as a pooling model has it."""
        self.storage = storage_of(CacheLayout(pools=(), layers=(), page_size=16), pages=0, device=self.device)
        return self._start_kernels()

    def start_recurrent(self, *shapes, slots):
        """Start a back end for a layer that keeps states of these shapes. Slots lie in many slabs, and hold NaN."""
        pools = PoolSpec("full", DType.FLOAT32), PoolSpec("state", DType.FLOAT32, is_recurrent=True)
        before = LayerCache((Entry(FULL_POOL, (16,)), Entry(STATE_POOL, (16,), tokens=16)))
        layer = LayerCache(tuple(Entry(STATE_POOL, shape, tokens=16) for shape in shapes))
        self.layout = CacheLayout(pools, (before, layer), page_size=16)
        with patch("kvcache.slabs.slab_pages", return_value=3):
            self.storage = storage_of(self.layout, slots, self.device)
        for slot in range(slots):
            self.storage.pools[STATE_POOL].page(slot).fill_(torch.nan)
        return self._start_kernels()

    def _start_kernels(self):
        if self.is_reference:
            self.kernels = ReferenceKernels(self.storage, one_rank(self.device), self.dtype, self.device)
        else:
            page_tables = DevicePageTables(self.storage, slots=40, max_length=MAX_LENGTH)
            self.kernels = TritonKernels(page_tables, one_rank(self.device), self.dtype, self._chip)
        return self.kernels

    def random(self, *shape, scale=1.0):
        """Return float32 values that are exact in the model's dtype."""
        return (scale * torch.randn(shape, generator=self.generator)).to(self.dtype).to(self.device, torch.float32)

    def norm(self, width, centred=False):
        return NormWeights(1 + self.random(width, scale=0.2), self.random(width) if centred else None, 1e-5)

    def cos_sin(self, width, right_angles=False):
        """Return a RoPE table of random angles. Rotating by `right_angles` involves no rounding."""
        angles = self.random(MAX_LENGTH, width // 2, scale=3)
        if right_angles:
            angles = angles.round() * torch.pi / 2
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        return table.round() if right_angles else table

    def inputs(self, *shape):
        """Return a table for `look_up`, with a row for each position of each request."""
        return self.random(REQUESTS * MAX_LENGTH, prod(shape))

    def run(self, forward, width, steps):
        """Run `steps`, which give each request's row count, and return all the rows. Short steps are padded."""
        computed = np.cumsum(steps, axis=0) - steps
        return self.run_cached(forward, width, map(self._batch, computed, steps))

    def run_cached(self, forward, width, batches):
        shapes = [shape._replace(sampled=shape.rows) for shape in graph_shapes(running=REQUESTS + 1, prefill=28)]
        if self.max_span > 1:
            shapes += verification_graph_shapes(running=REQUESTS + 1, max_span=self.max_span)
        return self._run_batches(forward, width, batches, shapes)

    def run_inputs(self, forward, width, steps):
        """Do the same without a KV cache. Each step gives the lengths of its inputs."""
        return self.run_uncached(forward, width, map(self.whole_inputs, steps))

    def run_uncached(self, forward, width, batches):
        shapes = pooling_graph_shapes(running=12, most_rows=32, reads_one_token=False)
        return self._run_batches(forward, width, batches, shapes)

    def whole_inputs(self, lengths):
        """Return a pooling model's batch. Its tokens are the numbers of their rows."""
        rows = np.arange(sum(lengths), dtype=np.int32)
        return Batch(
            tokens=rows,
            positions=np.concatenate([rows[:length] for length in lengths]),
            slots=rows[: len(lengths)].repeat(lengths),
            sampled=rows,
            page_changes=NO_PAGE_CHANGES,
            token_types=rows // 3 % 2,
        )

    def _run_batches(self, forward, width, batches, shapes):
        run = self.kernels.compile(forward)
        if not self.is_reference:
            self.kernels.graphs = StepGraphs(
                partial(self.kernels.run, forward), shapes, self.kernels.page_tables, width
            )
        results = [run(batch).clone() for batch in batches]
        if not self.is_reference:  # Left to the garbage collector, the graphs could be freed during a later capture.
            self.kernels.graphs.close()
        return torch.cat(results)

    def _batch(self, computed, counts):
        ids = self._ids.reshape(2, REQUESTS, -1).copy()
        size = self.layout.page_size
        window = self.layout.pools[WINDOW_POOL].window or MAX_LENGTH
        for request, start in enumerate(computed):
            pages_behind_window = max(0, start - window + 1) // size
            ids[WINDOW_POOL, request, :pages_behind_window] = -1
        requests = np.repeat(np.arange(REQUESTS, dtype=np.int32), counts)
        positions = np.concatenate([np.arange(a, a + n, dtype=np.int32) for a, n in zip(computed, counts, strict=True)])
        rows = np.arange(len(requests), dtype=np.int32)
        return Batch(
            tokens=requests * MAX_LENGTH + positions,
            positions=positions,
            slots=SLOTS[requests],
            sampled=rows,
            page_changes=PageChanges(
                slots=SLOTS.repeat(ids.shape[2]),
                indices=np.tile(np.arange(ids.shape[2]), REQUESTS),
                ids=ids.reshape(2, -1),
            ),
        )


def with_spans(rig, case, max_span, **options):
    """Run a case as a model that speculates would: where no request has more than `max_span` rows, all decode.

    The chip has enough SMs for their attention to be split, which the interpreter's single one has not.
    """
    rig.max_span = max_span
    rig._chip = replace(rig._chip, sm_count=max(4, rig._chip.sm_count))
    return case(rig, **options)


def check(case, dtype):
    """Check that Triton and the reference agree on a case. Return the largest error, relative to its row."""
    ours, exact = (case(Rig(dtype, reference)).float().cpu() for reference in (False, True))
    assert ours.shape == exact.shape and exact.isfinite().any()
    assert torch.equal(ours.isfinite(), exact.isfinite()), "other values are finite than in the reference"
    ours = ours.nan_to_num(0, 0, 0)
    exact = exact.nan_to_num(0, 0, 0)
    error = ((ours - exact).abs().amax(1) / exact.abs().amax(1).clamp(min=1e-6)).max().item()
    assert error <= TOLERANCES[dtype], f"the error is {error:.2g}"
    return error
