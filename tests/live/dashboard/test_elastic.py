"""How the page shows memory and replicas that follow demand."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import CHAT, HYBRID, PINNED, button, card_of, poll_now, remove

ELASTIC = "elastic"
MIB = 1 << 20


@pytest.fixture
def elastic(client, tiny):
    """Add a model whose cache nobody has sized, and load it beside the pinned one."""
    client.unload(HYBRID, CHAT)
    keys = {"name": ELASTIC, "model": str(tiny("llama")), "max_model_len": 4096, "max_replicas": 3}
    client.http.post("/v1/models", json=keys).raise_for_status()
    client.load(ELASTIC)
    yield
    remove(client, ELASTIC)


def test_an_automatic_resize_shows_in_the_chart_and_renews_an_open_preview(page, client, elastic):
    def full_tokens():
        return client.cache(ELASTIC)["geometry"]["num_tokens"]

    poll_now(page)
    card = card_of(page, ELASTIC)
    expect(card).to_contain_text(re.compile("1 replica ready, 1 wanted of at most 3 .* the cache follows demand"))
    button(card, "Rebuild…").click()
    dialog = page.get_by_role("dialog")
    field, row = dialog.get_by_label("Full pool"), dialog.get_by_role("row", name="Full pool")
    field.fill("4096")
    field.press("Enter")
    before = full_tokens()
    expect(row).to_have_text(f"Full pool{before:,}4,096")

    client.load(CHAT)  # It fits only if the elastic cache shrinks.
    after = full_tokens()
    assert 4096 < after < before
    poll_now(page)
    expect(row).to_have_text(f"Full pool{after:,}4,096")
    expect(field).to_have_value("4096")
    expect(page.locator("#events li", has_text=f"from {before:,} to {after:,}").locator(".pill")).to_have_text(
        "rebalanced"
    )
    expect(page.locator("#nodes .memory")).to_have_accessible_name(
        re.compile(rf"{ELASTIC} has (\d+) MiB, and had from \1 MiB to \d+ MiB")
    )
    button(dialog, "Apply").click()
    expect(card).to_contain_text("the cache is fixed")
    assert full_tokens() == 4096


def test_a_chart_stacks_each_models_bytes_over_time_among_hundreds_of_devices(page, client):
    data = client.get("/dashboard/data")
    now, (node,), (device,) = data["time"], data["nodes"], data["devices"]
    shares = {2000: {HYBRID: 80}, 600: {HYBRID: 20, PINNED: 60}, 300: {PINNED: 40}}
    changes = [
        {"time": now - age, "bytes": {model: mib * MIB for model, mib in share.items()}}
        for age, share in shares.items()
    ]
    nodes = [node | {"id": f"n{index}"} for index in range(64)]
    devices = [device | {"id": f"{each['id']}/cpu{index}", "node": each["id"]} for each in nodes for index in range(8)]
    data |= {"nodes": nodes, "devices": devices, "groups": []}
    data["memory_history"] = {each["id"]: changes for each in devices}
    page.route("**/dashboard/data", lambda route: route.fulfill(json=data))
    poll_now(page)

    chart = page.locator("#nodes .memory").nth(511)
    summary = f"{HYBRID} had up to 80 MiB, and has left. {PINNED} has 40 MiB, and had from 40 MiB to 60 MiB."
    expect(chart).to_have_accessible_name(f"Memory of n63/cpu7 over the last 15 min. {summary}")
    expect(chart.locator("path")).to_have_count(0)  # It is far below the window.
    chart.scroll_into_view_if_needed()
    expect(chart.locator("path")).to_have_count(2)
    box = chart.bounding_box()

    def model_at(age, mib):
        point = [box["x"] + box["width"] * (1 - age / 900), box["y"] + box["height"] * (1 - mib / 100)]
        tooltip = page.evaluate("(point) => document.elementFromPoint(...point).textContent", point)
        return next((model for model in (HYBRID, PINNED) if tooltip.startswith(model)), None)

    assert [model_at(750, mib) for mib in (10, 70, 90)] == [HYBRID, HYBRID, None]
    assert [model_at(450, mib) for mib in (10, 30, 70, 90)] == [HYBRID, PINNED, PINNED, None]
    assert [model_at(150, mib) for mib in (10, 30, 50)] == [PINNED, PINNED, None]
