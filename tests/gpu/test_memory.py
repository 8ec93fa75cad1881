"""What slabs and steps take of a card's memory."""

import weakref
from unittest.mock import patch

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvcache.slab_size import gpu_slab_overhead, slab_pages
from tests.support.engines import engine_spec, running
from tests.support.models import TINY
from tests.support.simulation import cost_of
from workers.kernels.working_memory import GpuWorkingMemory
from workers.spec import DeviceKind

MIB = 1 << 20


@given(st.integers(1, 40_000), st.integers(1, 40_000) | st.integers(1, 250_000), st.integers(1, 200), st.floats(0, 1))
def test_the_ledger_covers_the_allocators_rounding_and_a_slab_held_twice(page_kib, page_or_slot_kib, gibibytes, share):
    sizes = [page_kib << 10, page_or_slot_kib << 10]
    memory = gibibytes << 30
    lost = 0
    largest = 0
    for size, room in zip(sizes, (share * memory, (1 - share) * memory), strict=True):
        per_slab = slab_pages(size, on_gpu=True)
        whole, rest = divmod(int(room) // size, per_slab)
        lost += whole * (-per_slab * size % (2 * MIB)) + (20 * MIB if rest else 0)  # a short slab may take a segment
        largest = max(largest, per_slab * size)
    overhead = gpu_slab_overhead(cost_of(16, 128, *sizes), memory)
    assert lost + largest <= overhead <= 300 * MIB + memory // (100 if max(sizes) < 50 * MIB else 64)


class PeakMemory(TorchDispatchMode):
    """Finds the most bytes that the tensors made meanwhile hold at one time."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **kwargs or {})
        if not operation.is_view:
            self._live.update(each.untyped_storage() for each in tree_leaves(results) if torch.is_tensor(each))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return results


@pytest.mark.parametrize("value_heads", [16, 64])
def test_the_estimate_covers_what_a_row_takes_in_a_recurrent_layer_of_a_published_shape(tmp_path, value_heads):
    pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    from workers.kernels.gpu.graphs import dummy_batch

    config = TINY["qwen3_5"]()
    config.update({"linear_num_key_heads": 16, "linear_num_value_heads": value_heads})
    config.update({"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    options = {"dtype": "float16", "kind": DeviceKind.GPU, "max_running_requests": 1, "max_prefill_length": 16}
    with (
        patch.object(InterpretedFunction, "run", lambda *arguments, **keys: None),
        running(tmp_path, **options, num_state_slots=2) as engine,
        PeakMemory() as taken,
    ):
        engine.runner.run(dummy_batch(engine.runner.kernels.page_tables, rows=64, sampled=1))
    spec = engine_spec(tmp_path, **options)
    memory = GpuWorkingMemory(spec.model, tp_size=1, dtype=spec.dtype, cost=spec.geometry.cost, card=1 << 34)
    estimate = memory.eager_bytes(running=1, prefill=200 + 64) - memory.eager_bytes(running=1, prefill=200)
    assert taken.peak <= estimate <= 1.6 * taken.peak  # It counts a key head for each value head.
