"""What only a GPU can show. The other tests of this folder use one too, if there is one."""

import pytest
import torch

pytest.importorskip("triton")

from tests.gpu import on_card
from tests.gpu.serving import check_that_only_the_fetch_waits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]


def test_no_step_and_no_free_waits_for_the_card_but_to_fetch_tokens(tiny):
    for family in ("gemma3", "gpt_oss", "qwen3_5"):
        check_that_only_the_fetch_waits(tiny(family))


def test_a_shrink_gives_memory_back_to_the_driver_and_the_graphs_go_on(tiny):
    on_card.check_that_a_shrink_returns_memory(tiny("llama"))


def test_pages_return_from_the_pinned_host_tier(tiny):
    on_card.check_the_pinned_host_tier(tiny("gemma3"))
