"""A key that has nothing running is admitted next, whatever another key has queued, also when pages are short."""

import random

import pytest

from tests.support.simulation import Simulation, geometry


def fresh(length, seed):
    return random.Random(seed).choices(range(8, 40_000), k=length)


@pytest.mark.parametrize("head_start", [50, 300, 700])
@pytest.mark.parametrize(
    ("num_tokens", "places", "flood_prompt", "own_prompt"),
    [
        pytest.param(200_000, 8, 20, 20, id="places are short"),
        pytest.param(200_000, 8, 3000, 3000, id="long prompts"),
        pytest.param(200_000, 8, 20, 3000, id="a long prompt among short ones"),
        pytest.param(2048, 32, 20, 20, id="the flood is being preempted"),
        pytest.param(2048, 32, 20, 900, id="a long prompt while the flood is being preempted"),
        pytest.param(8192, 32, 2000, 2000, id="few prompts fit"),
        pytest.param(4096, 32, 100, 3000, id="a prompt that needs most of the pool"),
    ],
)
def test_none_of_200_long_requests_is_admitted_before_it(num_tokens, places, flood_prompt, own_prompt, head_start):
    server = Simulation(geometry(num_tokens // 16, running=places, prefill=128))
    for index in range(200):
        server.add(fresh(flood_prompt, index), reply=300 + index * 37 % 100, tenant="flood")
    for _ in range(head_start):
        server.step()
    own = server.add(fresh(own_prompt, "own"), tenant="single")
    admitted = []
    while not admitted:
        before = set(server.scheduler.running)
        server.step()
        admitted = [request for request in server.scheduler.running if request not in before]
    assert admitted[0] == own


def test_keys_that_preempt_each_other_all_finish():
    server = Simulation(geometry(64, running=16, prefill=128))
    requests = [server.add(fresh(10 + index * 7, index), reply=200, tenant="abc"[index % 3]) for index in range(30)]
    server.run()
    assert [len(server.outputs[request].tokens) for request in requests] == [200] * 30


def test_a_preempted_request_resumes_before_the_new_requests_of_keys_that_have_no_fewer_running():
    server = Simulation(geometry(1000, running=1))
    preempted = server.add(fresh(20, 0), reply=50, tenant="first")
    server.step()
    for index in range(1, 5):
        server.add(fresh(20, index), tenant=f"key {index}")
    server.scheduler.preempt_newest()
    server.step()
    assert list(server.scheduler.running) == [preempted]
