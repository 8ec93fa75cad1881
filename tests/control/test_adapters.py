"""The real controller and the nodes' real `AdapterSupply`, while adapters come and go. All times here are virtual."""

from asyncio import create_task, sleep

import pytest

from cluster.config import parse, parse_model
from tests.support.adapter_world import PIN, SMALL, add, apply, entries, groups, held, refusal, states, world_with
from tests.support.simulated_cluster import AdapterFiles
from workers.model.lora import MAX_ADAPTERS


async def routes(world, model="m"):
    return await world.call("watch", model, world.fingerprints[model], None)


async def test_a_group_has_its_adapters_before_it_is_ready_and_again_after_a_crash():
    world = world_with({"m": SMALL | {"adapters": "a=/a,b=/b"}})
    world.stalls["/b"] = 3
    assert await states(world) == {"a": "unloaded", "b": "unloaded"}
    (route,) = (await world.acquire("m")).ready
    assert route.adapters == {"a": "key a", "b": "key b"}
    world.replicas("m")[0].crash()
    (again,) = (await world.call("acquire", "m", world.fingerprints["m"], frozenset({route.group}))).ready
    assert again.group != route.group and again.adapters == route.adapters
    assert (await entries(world))["a"] == {
        "name": "a", "model": "/a", "state": "ready", "error": None, "rank": 8, "bytes": 1 << 20, "added": False
    }  # fmt: skip


async def test_adding_replacing_and_removing_reload_nothing_and_reach_every_replica():
    world = world_with({"m": PIN | {"replicas": 2}}, nodes=(1, 1))
    await sleep(20)
    before = groups(world)
    report = await add(world, "a")
    assert (report["state"], report["base_model"], report["added"]) == ("ready", "m", True)
    assert held(world) == [{"key a"}] * 2
    assert (await refusal(add(world, "a"))).code == "model_exists"
    world.adapters["/a"] = AdapterFiles("retrained")
    await add(world, "a", replace=True)
    assert [route.adapters for route in (await routes(world)).ready] == [{"a": "retrained"}] * 2
    await world.call("remove_model", "a", "token")
    await sleep(1)
    assert (held(world), groups(world)) == ([set()] * 2, before)
    assert (await refusal(world.call("remove_adapter", "a", "another"))).status == 404
    kinds = [event["kind"] for event in (await world.call("cluster"))["events"] if "adapter" in event["kind"]]
    assert kinds == ["adapter_added", "adapter_replaced", "adapter_removed"]
    assert "adapters" not in (await world.call("live_config"))["models"][0]


async def test_a_file_changes_adapters_without_a_reload_and_keeps_those_that_were_added():
    world = world_with({"m": PIN | {"adapters": "a=/a,b=/b"}})
    await sleep(20)
    before = groups(world)
    await add(world, "c")
    report = await apply(world, {"m": PIN | {"adapters": "a=/d,e=/e"}})
    assert report["adapters"] == {"added": ["e"], "changed": ["a"], "removed": ["b"], "kept": ["c"]}
    assert report["changed"] == []
    await sleep(1)
    assert held(world) == [{"key c", "key d", "key e"}]
    await world.call("configure", world.configuration({"m": PIN | {"adapters": "b=/b"}}))
    await sleep(5)
    assert (held(world), groups(world)) == ([{"key b", "key c"}], before)
    assert (await apply(world, {"m": PIN | {"adapters": "b=/b,c=/c"}}))["summary"] == "'c' now belongs to the file"


@pytest.mark.parametrize("upheaval", ["restart", "upgrade", "reload"])
async def test_added_adapters_survive_and_are_in_the_live_configuration(upheaval):
    models = {"m": PIN | {"adapters": "a=/a"}}
    world = world_with(models)
    await sleep(20)
    await add(world, "b")
    before, checks = groups(world), world.calls["check_adapter"]
    if upheaval == "restart":
        world.adapters.clear()  # The groups have them already.
        world.crash_controller()
    elif upheaval == "upgrade":
        world.upgrade("next", models)
    else:
        await apply(world, {"m": models["m"] | {"num_tokens": 8192}})
    await sleep(30)
    assert held(world) == [{"key a", "key b"}]
    assert (upheaval == "restart") == (groups(world) == before) == (world.calls["check_adapter"] == checks)
    assert [each["added"] for each in (await entries(world)).values()] == [False, True]
    assert parse(await world.call("live_config")).models[0].names == ["m", "a", "b"]


async def test_a_call_that_ray_repeats_after_a_restart_adds_once():
    world = world_with({"m": PIN})
    await sleep(20)
    world.stalls["/a"] = 2
    adding = add(world, "a")
    await sleep(3)
    world.crash_controller()
    assert (await adding)["state"] == "ready"
    assert len(await world.events("adapter_added")) == 1


async def test_a_removed_adapter_keeps_its_memory_until_its_requests_have_ended():
    world = world_with({"m": PIN | {"adapters": "a=/a"}})
    await sleep(20)

    async def used():
        return (await world.call("cluster"))["devices"][0]["used_bytes"]

    before = await used()
    (replica,) = world.replicas()
    replica.adapters_in_use.add("key a")
    await world.call("remove_adapter", "a", "token")
    await sleep(300)
    assert ((await routes(world)).ready[0].adapters, held(world), await used()) == ({}, [{"key a"}], before)
    replica.adapters_in_use.clear()
    await sleep(1)
    assert (held(world), await used()) == ([set()], before - (1 << 20))


@pytest.mark.parametrize(
    ("name", "keys", "status", "cause"),
    [
        ("missing", {"base": "m"}, 422, "adapter 'missing': /missing holds no adapter"),
        ("missing", {}, 422, "adapter 'missing': /missing holds no adapter"),
        ("nan", {"base": "m"}, 422, "adapter 'nan': it holds NaN"),
        ("nan", {"base": "m", "replace": True}, 422, "it holds NaN"),
        ("a", {"model": "/nan", "replace": True}, 422, "it holds NaN"),
        ("for n", {"base": "m"}, 422, "made for another model"),
        ("b", {}, 400, "Give base_model, since the adapter suits 'm', 'n'"),
        ("b", {"base": "a"}, 404, "There is no model 'a'"),
        ("n", {"base": "m", "model": "/b"}, 409, "There is a model 'n'"),
        ("a", {"base": "n", "replace": True}, 409, "There is an adapter 'a' of 'm'"),
    ],
)
async def test_a_refused_adapter_changes_nothing(name, keys, status, cause):
    world = world_with({"m": PIN | {"adapters": "a=/a"}, "n": SMALL})
    world.adapters |= {"/nan": AdapterFiles("nan", fault="it holds NaN"), "/for n": AdapterFiles("n", base="n")}
    await sleep(20)
    before = await world.call("live_config"), await entries(world), held(world)
    error = await refusal(add(world, name, **keys))
    assert error.status == status and cause in error.message
    await sleep(1)
    assert (await world.call("live_config"), await entries(world), held(world)) == before


async def test_requests_wait_out_a_refused_replacement_and_get_the_former_weights():
    async def follow_routes():
        while True:
            seen.append(await world.call("watch", "m", world.fingerprints["m"], seen[-1].summary))

    world = world_with({"m": PIN | {"adapters": "a=/a"}})
    world.machines["node0"].lacks.add("/b")
    world.stalls["/b"] = 2.5
    await sleep(20)
    seen = [await routes(world)]
    following = create_task(follow_routes())
    await refusal(add(world, "a", model="/b", replace=True))
    await sleep(1)
    following.cancel()
    assert [(each.ready[0].adapters, each.adapter_faults) for each in seen[1:]] == [({}, {}), ({"a": "key a"}, {})]


@pytest.mark.parametrize("lacking", ["node0", "node1"])
async def test_an_adapter_that_one_replica_can_load_is_added_however_soon_another_fails(lacking):
    world = world_with({"m": PIN | {"replicas": 2}}, nodes=(1, 1))
    await sleep(20)
    world.machines[lacking].lacks.add("/a")
    world.machines["node0"].latency = 0.3
    assert (await add(world, "a"))["state"] == "ready"


async def test_the_base_may_be_left_out_if_the_adapter_suits_only_one_model():
    world = world_with({"m": SMALL, "n": SMALL})
    world.adapters["/a"] = AdapterFiles("key a", base="n")
    report = await add(world, "a")
    assert (report["base_model"], report["state"]) == ("n", "unloaded")


async def test_names_stay_unique_and_adapters_stay_within_the_limit():
    full = [f"a{index}=/a" for index in range(MAX_ADAPTERS - 1)]
    world = world_with({"m": SMALL | {"adapters": full}})
    await add(world, "b")
    assert (await refusal(add(world, "c"))).code == "too_many_adapters"
    assert (await refusal(apply(world, {"m": SMALL | {"adapters": [*full, "c=/c"]}}))).code == "too_many_adapters"
    assert (await refusal(apply(world, {"m": SMALL, "b": SMALL}))).code == "model_exists"
    for keys in ({"name": "b"}, {"name": "n", "adapters": "b=/b"}):
        model = parse_model({"model": "hub/model"} | keys)
        assert (await refusal(world.call("add_model", model, "token", False))).code == "model_exists"


async def test_a_file_with_a_broken_adapter_is_refused_but_a_deployed_one_fails_alone_until_it_is_mended():
    world = world_with({"m": PIN})
    world.adapters["/nan"] = AdapterFiles("nan", fault="it holds NaN")
    models = {"m": PIN | {"adapters": "a=/a,gone=/gone,nan=/nan"}}
    assert "adapter 'gone'" in (await refusal(apply(world, models))).message
    await world.call("configure", world.configuration(models))
    await sleep(600)
    assert await states(world) == {"a": "ready", "gone": "failed", "nan": "failed"}
    assert (await routes(world)).adapter_faults == {"gone": "/gone holds no adapter", "nan": "it holds NaN"}
    assert len(await world.events("adapter_failed")) == 2 and world.calls["check_adapter"] < 40
    assert (await apply(world, models))["summary"] == "nothing has changed"
    world.adapters |= {"/gone": AdapterFiles("back"), "/nan": AdapterFiles("mended")}
    await sleep(65)
    assert set((await states(world)).values()) == {"ready"} and not (await routes(world)).adapter_faults
    assert len(world.starts) == 1


async def test_a_stalled_adapter_holds_up_its_base_only_briefly():
    world = world_with({"m": PIN | {"adapters": "a=/a,b=/b"}})
    world.stalls["/b"] = 200
    await sleep(40)
    assert await states(world) == {"a": "ready", "b": "loading"}
    await sleep(200)
    world.replicas()[0].crash()
    await sleep(40)
    assert await states(world) == {"a": "ready", "b": "loading"}
    await sleep(200)
    assert await states(world) == {"a": "ready", "b": "ready"}


@pytest.mark.parametrize("files", [AdapterFiles("retrained"), AdapterFiles("key a", folder="v2")])
async def test_a_file_that_was_overwritten_or_moved_since_its_check_is_read_again_without_a_failure(files):
    world = world_with({"m": SMALL | {"adapters": "a=/a"}})
    await sleep(20)
    world.adapters["/a"] = files
    await world.acquire("m")
    await sleep(1)
    assert (await routes(world)).ready[0].adapters == {"a": files.key}
    assert not await world.events("adapter_failed")


async def test_an_adapter_that_one_node_cannot_read_is_served_by_the_other_until_it_can():
    world = world_with({"m": PIN | {"replicas": 2, "adapters": "a=/a"}}, nodes=(1, 1))
    world.machines["node1"].lacks.add("/a")
    await sleep(100)
    entry = (await entries(world))["a"]
    assert (entry["state"], entry["error"]) == ("ready", "/a is not on this node")
    assert held(world) == [{"key a"}, set()] and not (await routes(world)).adapter_faults
    world.machines["node1"].lacks.clear()
    await sleep(65)
    assert held(world) == [{"key a"}] * 2 and (await entries(world))["a"]["error"] is None


async def test_replacing_a_failed_adapter_tries_it_again_at_once():
    world = world_with({"m": PIN | {"adapters": "a=/a"}})
    world.machines["node0"].lacks.add("/a")
    await sleep(100)
    assert "not on this node" in (await refusal(add(world, "a", replace=True))).message
    world.machines["node0"].lacks.clear()
    assert (await add(world, "a", replace=True))["state"] == "ready"


async def test_adapters_go_with_their_model_and_leave_nothing_stored():
    world = world_with({"m": SMALL})
    await world.call("add_model", parse_model({"model": "hub/model", "name": "new", "adapters": "a=/a"}), "1", False)
    assert (await entries(world, "new"))["a"]["added"]
    assert [key for key in world.records if "|adapters|" in key]
    await world.call("remove_model", "new", "2")
    assert not [key for key in world.records if "|new|" in key]
    assert (await add(world, "a"))["base_model"] == "m"
