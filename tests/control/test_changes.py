"""The real controller while its configuration is changed. All times here are virtual."""

from asyncio import gather, sleep

import pytest

from cluster.config import parse, parse_model
from cluster.errors import ApiError
from cluster.rebuild_request import RebuildRequest
from tests.support.fleet import GIB
from tests.support.simulated_cluster import World

SMALL = {"num_tokens": 4096, "max_running_requests": 4}
PIN = SMALL | {"pinned": True}


def add(world, name, token=None, ignore_room=False, **keys):
    model = parse_model({"name": name, "model": "hub/model"} | keys)
    world.fingerprints[name] = model.fingerprint
    return world.begin("add_model", model, token or f"{name} at {world.now()}", ignore_room)


def apply(world, models, **keys):
    config = world.configuration(models).config
    return world.begin("apply", config.model_copy(update=keys), False)


async def names(world):
    return {model["name"]: model["added"] for model in (await world.call("cluster"))["models"]}


async def refusal(call):
    with pytest.raises(ApiError) as raised:
        await call
    return raised.value


def groups(world, model):
    return {replica.spec.id for replica in world.replicas(model)}


async def test_adding_changing_and_removing_leave_the_other_models_groups_alone():
    world = World({"kept": PIN, "changed": PIN, "dropped": PIN}, nodes=(4,))
    await sleep(20)
    kept, changed = groups(world, "kept"), groups(world, "changed")
    assert (await add(world, "new", **SMALL))["state"] == "unloaded"
    assert (await world.acquire("new")).ready
    report = await apply(world, {"kept": PIN, "changed": PIN | {"num_tokens": 8192}, "fresh": PIN})
    assert [report[key] for key in ("added", "changed", "removed", "kept")] == [
        ["fresh"],
        ["changed"],
        ["dropped"],
        ["new"],
    ]
    await world.call("remove_model", "new", "token")
    assert not groups(world, "new")
    await sleep(20)
    assert {replica.spec.model for replica in world.replicas()} == {"kept", "changed", "fresh"}
    assert groups(world, "kept") == kept and groups(world, "changed").isdisjoint(changed)
    assert not world.violations


async def test_a_file_that_names_an_added_model_takes_it_over_without_a_reload():
    world = World({"m": SMALL}, nodes=(2,))
    await add(world, "new", **PIN)
    await sleep(20)
    before = groups(world, "new")
    assert (await apply(world, {"m": SMALL, "new": PIN}))["summary"] == "'new' now belongs to the file"
    await sleep(20)
    assert (await names(world), groups(world, "new")) == ({"m": False, "new": False}, before)


async def test_a_change_of_pinned_replicas_or_idle_timeout_reloads_nothing():
    world = World({"m": PIN}, nodes=(2,))
    await sleep(20)
    before = groups(world, "m")
    await apply(world, {"m": SMALL | {"replicas": 2, "idle_timeout": 600}})
    await sleep(20)
    assert before < groups(world, "m")
    assert (await apply(world, {"m": SMALL | {"replicas": 2, "idle_timeout": 600}}))["summary"] == "nothing has changed"


@pytest.mark.parametrize(
    ("keys", "code", "cause"),
    [
        ({"name": "m"}, "model_exists", "already"),
        ({"model": "hub/broken"}, "model_rejected", "its files are wrong"),
        ({"num_tokens": 100}, "model_rejected", "num_tokens is 100"),
        ({"tensor_parallel_size": 2}, "model_rejected", "no node has more than 1"),
        (PIN | {"replicas": 2}, "model_rejected", "its own other replicas"),
        ({"device": "gpu"}, "model_rejected", "no GPU device"),
        ({"num_tokens": 100_000, "swa_num_tokens": 50_000}, "model_rejected", "beside the pinned models 'm'"),
    ],
)
async def test_a_refused_model_changes_nothing(keys, code, cause):
    world = World({"m": {"pinned": True, "num_tokens": 100_000}})
    await sleep(20)
    before = await world.call("live_config"), groups(world, "m"), dict(world.records)
    error = await refusal(add(world, **{"name": "new"} | keys))
    assert error.code == code and cause in error.message
    await sleep(20)
    assert (await world.call("live_config"), groups(world, "m"), world.records) == before


async def test_ignore_room_accepts_a_model_that_waits_for_a_node_but_no_impossible_size():
    world = World({"m": PIN})
    assert "num_tokens is 100" in (await refusal(add(world, "wrong", ignore_room=True, num_tokens=100))).message
    await add(world, "wide", ignore_room=True, tensor_parallel_size=2, **PIN)
    world.add_node(2)
    await sleep(30)
    assert (await world.model("wide"))["state"] == "ready"


async def test_a_file_is_checked_as_a_whole():
    large = {"pinned": True, "num_tokens": 100_000}
    world = World({"old": large})
    await sleep(20)
    assert "beside the pinned models 'one'" in (await refusal(apply(world, {"one": large, "two": large}))).message
    assert (await refusal(apply(world, {"old": large}, cpu_devices=2))).code == "restart_required"
    await apply(world, {"one": large})  # It has room once `old` has gone.
    await sleep(20)
    assert [replica.spec.model for replica in world.replicas()] == ["one"] and not world.violations


async def test_a_pin_that_would_shut_another_model_out_is_refused_and_so_is_a_model_that_a_pin_shuts_out():
    world = World({"old": {}}, memory=GIB)
    await world.call("load", "old")
    error = await refusal(add(world, "pin", pinned=True, num_tokens=32_000))
    assert error.message.startswith("model 'old': it could no longer be loaded")

    world = World({"pin": {"pinned": True}}, memory=GIB, elastic_cache=False)
    await sleep(20)
    assert "shrink a pinned model's KV cache" in (await refusal(add(world, "new", **SMALL))).message
    assert (await world.call("rebuild", RebuildRequest("pin", "token", num_tokens=4096)))["status"] == "ok"
    await add(world, "new", **SMALL)
    assert (await world.acquire("new")).ready


async def test_a_model_whose_files_could_not_be_read_is_checked_when_it_is_pinned():
    broken = {"model": "hub/broken"}
    world = World({"m": broken})
    await apply(world, {"m": broken, "other": {}})
    assert (await refusal(apply(world, {"m": broken | {"pinned": True}}))).code == "model_rejected"


async def test_a_file_whose_check_is_slow_does_not_replace_a_later_one():
    world = World({"m": {}})
    world.check_seconds = 30
    slow = apply(world, {"first": {}})
    await sleep(5)
    world.check_seconds = 1
    await apply(world, {"second": {}})
    assert (await refusal(slow)).code == "superseded" and await names(world) == {"second": False}


async def test_a_file_cannot_take_the_keys_away():
    world = World({"m": {}}, keys_file="keys.yaml")
    assert (await refusal(apply(world, {"m": {}}, keys_file=None))).code == "restart_required"
    assert (await apply(world, {"m": {}}, keys_file="other.yaml"))["keys"] == ["keys_file"]


async def test_the_last_model_and_an_unknown_one_cannot_be_removed():
    world = World({"m": {}})
    assert (await refusal(world.call("remove_model", "m", "a"))).code == "last_model"
    assert (await refusal(world.call("remove_model", "other", "b"))).status == 404


async def test_removing_a_model_ends_its_load_and_tells_those_who_wait():
    world = World({"m": {}, "other": {}})
    world.load_seconds = 30
    request = world.acquire("m")
    await sleep(10)
    await world.call("remove_model", "m", "token")
    assert (await refusal(request)).status == 503
    await sleep(60)
    assert not world.replicas()


async def test_changes_that_overlap_all_take_effect_and_one_name_is_given_once():
    world = World({"m": {}})
    calls = [add(world, "a"), add(world, "b", "first"), add(world, "b", "second"), apply(world, {"n": {}})]
    outcomes = await gather(*calls, return_exceptions=True)
    assert [outcome.code for outcome in outcomes if isinstance(outcome, ApiError)] == ["model_exists"]
    assert await names(world) == {"n": False, "a": True, "b": True}


@pytest.mark.parametrize("moment", [1, 2.5, 3.5], ids=["during the check", "before the reply", "later"])
async def test_a_call_that_ray_repeats_after_a_restart_succeeds(moment):
    world = World({"m": SMALL, "gone": PIN})
    await sleep(20)
    await world.call("watch_catalogue", "a follower that has died", None)
    world.drain_seconds = 10
    calls = [add(world, "new", **SMALL), world.begin("remove_model", "gone", "token")]
    await sleep(moment)
    world.crash_controller()
    await gather(*calls)
    assert await names(world) == {"m": False, "new": True} and not groups(world, "gone")


async def test_a_change_is_answered_once_every_follower_has_it():
    async def follow(name, delay):
        seen = None
        while True:
            if catalogue := await world.call("watch_catalogue", name, seen):
                await sleep(delay)
                seen, known[name] = catalogue.changed_at, list(catalogue.models)

    world, known = World({"m": {}}), {}
    followers = [world.loop.create_task(follow(name, delay)) for name, delay in (("quick", 0), ("slow", 1))]
    await sleep(100)
    await add(world, "new")
    assert known == {"quick": ["m", "new"], "slow": ["m", "new"]}
    for follower in followers:
        follower.cancel()


async def test_an_added_model_outlives_redeploys_until_a_file_takes_it_over():
    async def redeploy(*models):
        await sleep(1)
        await world.call("configure", world.configuration(dict.fromkeys(models, SMALL)))

    world = World({"m": SMALL, "removed": SMALL})
    await add(world, "new", **SMALL)
    await world.call("remove_model", "removed", "token")
    await world.call("configure", world.deployment)  # as each replica does that Serve restarts
    assert await names(world) == {"m": False, "new": True}
    await redeploy("removed")
    assert await names(world) == {"removed": False, "new": True}
    await redeploy("m", "new")
    assert await names(world) == {"m": False, "new": False}
    await redeploy("m")
    assert await names(world) == {"m": False}


@pytest.mark.parametrize(
    "sizes",
    [{"num_tokens": 8192}, {"swa_full_tokens_ratio": 0.75}, {"num_swa_pages": 170}, {"max_prefill_length": 64}],
    ids=lambda sizes: next(iter(sizes)),
)
async def test_a_new_server_on_the_live_configuration_has_the_same_models_and_sizes(sizes):
    window = {"swa_num_tokens": 3200} if "swa_full_tokens_ratio" in sizes else {}
    world = World({"m": PIN | window | {"host_cache": "64Mi"}}, nodes=(2,), weight_cache="off")
    await add(world, "new", idle_timeout=60, **SMALL)
    assert (await world.call("rebuild", RebuildRequest("m", "token", **sizes)))["status"] == "ok"
    live = await world.call("live_config")
    assert parse(live).weight_cache is None and parse(live).models[1].idle_timeout == 60
    before = await world.call("cache", "m")

    fresh = World({keys["name"]: keys for keys in live["models"]}, nodes=(2,))
    await fresh.call("load", "m")
    after = await fresh.call("cache", "m")
    for field in ("geometry", "effective_prefill_tokens", "max_running_requests"):
        assert after[field] == before[field]


async def test_a_model_with_fewer_replicas_than_it_asks_for_says_why():
    large = {"num_tokens": 100_000}
    world = World({"other": large, "m": large | {"replicas": 2}}, nodes=(2,))
    await world.call("load", "other")
    await sleep(10)
    await apply(world, {"other": large, "m": large})
    await world.call("load", "m")
    assert (await world.model("m"))["shortfall"] is None
    await apply(world, {"other": large, "m": large | {"replicas": 2}})
    await sleep(10)
    assert "would have to evict 'other'" in (await world.model("m"))["shortfall"]
    await apply(world, {"other": large | {"pinned": True}, "m": large | {"replicas": 2}})
    assert "beside the pinned models 'other' and its own other replicas" in (await world.model("m"))["shortfall"]
    world.add_node(1)
    await sleep(30)
    assert ((await world.model("m"))["shortfall"], len(groups(world, "m"))) == (None, 2)


async def test_a_model_says_why_it_was_unloaded_until_it_is_wanted_again():
    wide = {"tensor_parallel_size": 2}
    world = World({"a": wide, "b": wide}, nodes=(2,))
    await world.call("load", "a")
    await world.call("load", "b")
    assert (await world.model("a"))["why_unloaded"] == "it was evicted to make room for 'b'"
    assert (await world.call("unload", "b"))["why_unloaded"] == "an operator unloaded it"
    assert (await world.call("load", "a"))["why_unloaded"] is None
