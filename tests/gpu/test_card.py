"""What only a GPU can show. The other tests of this folder use one too, if there is one."""

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu.serving import check_that_only_the_fetch_waits
from tests.support.engines import generate_and_check, rebuild, running
from tests.support.models import tokens
from workers.spec import DeviceKind

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def test_no_step_and_no_free_waits_for_the_card_but_to_fetch_tokens(tiny):
    for family in ("gemma3", "gpt_oss"):
        check_that_only_the_fetch_waits(tiny(family))


def test_a_shrink_gives_memory_back_to_the_driver_and_the_graphs_go_on(tiny):
    with running(tiny("llama"), kind=DeviceKind.GPU, num_tokens=1 << 19) as engine:
        torch.cuda.empty_cache()
        large = engine.cache.geometry
        before = torch.cuda.memory_reserved()
        rebuild(engine, full_pages=large.full_pages // 4)
        assert before - torch.cuda.memory_reserved() == pytest.approx(0.75 * large.bytes, rel=0.05)
        generate_and_check(engine, tiny("llama"), [tokens(20, seed=0)], 8)
