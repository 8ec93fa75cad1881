"""Which failures a client is told to retry, and how the fleet takes in what only the weights can tell."""

from dataclasses import replace

import pytest

from cluster.control.ledger import Ledger
from cluster.control.rebuild.transaction import ModelSize
from tests.support.fleet import GIB, SOURCE, Stage


@pytest.mark.parametrize(
    ("keys", "worth_retrying"),
    [
        ({"max_model_len": 1_000_000}, False),
        ({"memory_ratio": 0.01}, False),
        ({"tensor_parallel_size": 2}, True),  # a wider node may join
        ({"device": "gpu"}, True),
    ],
    ids=str,
)
def test_a_model_without_room_is_worth_retrying_unless_no_device_could_hold_it(keys, worth_retrying):
    stage = Stage({"m": keys})
    stage.ask("m")
    assert stage.settle() == []
    assert stage["m"].failure.retry_after(stage.now) == (2 if worth_retrying else None)


@pytest.mark.parametrize(("permanent", "retry_after"), [(False, 2), (True, None)])
def test_even_a_load_that_failed_for_good_is_tried_again_when_asked(permanent, retry_after):
    stage = Stage({"m": {}})
    stage.ask("m")
    stage.settle()
    stage.end(*stage.groups("m"), failure="no", permanent=permanent)
    assert stage["m"].failure.retry_after(stage.now) == retry_after
    stage.now += 2
    stage.load("m")
    assert stage["m"].failure is None


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_head_that_a_fetch_finds_is_counted_before_the_model_is_placed(rebuilt):
    stage = Stage({"m": {"num_tokens": 4096}}, memory=8 * GIB)
    stage.settle()
    model, tied = stage["m"], SOURCE.description
    before = Ledger(stage.fleet, model).expected_plan()
    model.rebuilt = ModelSize(model.config, before) if rebuilt else None
    untied = replace(tied, head=replace(tied.embedding, name="lm_head"))
    stage.fleet.note_fetch(model, "node0", replace(SOURCE, description=untied))
    stage.load("m")
    (group,) = stage.groups("m")
    assert stage.last_order.source.description.head
    assert stage.fleet.bytes_of(group) - before.bytes == 50_257 * 768 * 2
