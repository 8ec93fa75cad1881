"""A recurrent model's state pool, as an operator sees and resizes it in the browser, the metrics and the commands."""

import re

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.http.report_shapes import CacheReport
from tests.support.client import wait_for
from tests.support.dashboard import button, card_of, poll_now, remove
from tests.support.models import tokens

NAME = "recurrent"
KEYS = {"max_model_len": 512, "num_tokens": 4096, "max_running_requests": 2, "num_state_slots": 12}


@pytest.fixture
def with_snapshots(client, tiny):
    """Add the model, and have three prompts leave their snapshots on the device and in the host tier."""
    entry = KEYS | {"name": NAME, "model": str(tiny("qwen3_5")), "host_cache": "8MiB"}
    client.http.post("/v1/models", json=entry).raise_for_status()
    for seed in range(3):
        client.complete(NAME, tokens(200, seed), 2)
    wait_for(lambda: not client.cache(NAME)["replicas"][0]["state"]["locked"])
    yield client.cache(NAME)
    remove(client, NAME)


def test_the_state_pool_is_shown_everywhere_and_rebuilt_from_its_dialog(page, client, with_snapshots):
    report = with_snapshots
    TypeAdapter(CacheReport).validate_python(report)
    cached, saved = report["replicas"][0]["state"]["cached"], report["host_cache"]["tiers"][0]["snapshots"]
    assert cached > 4 and saved >= 3

    samples = [
        each for family in text_string_to_metric_families(client.http.get("/metrics").text) for each in family.samples
    ]
    of_the_pool = [each for each in samples if each.labels.get("pool") == "state"]
    slots = {each.labels["state"]: each.value for each in of_the_pool if each.name == "muntin_cache_pages"}
    assert slots == {"locked": 0, "cached": cached, "free": 12 - cached}
    assert [each.value for each in samples if each.name == "muntin_host_cache_snapshots"] == [saved]

    dry_run = ["rebuild", NAME, "--num-state-slots", "4", "--dry-run", "--url", client.url]
    printed = CliRunner().invoke(app, dry_run).stdout
    assert re.search(rf"pool +12 slots of .*slots +0 locked, {cached} cached.*pool +4 slots of", printed, re.DOTALL)
    assert re.search(f"evicting +0 full tokens and {cached - 4} snapshots?", printed)

    poll_now(page)
    card = card_of(page, NAME)
    expect(card.locator(".pool", has_text="State slots")).to_contain_text(f"0 locked{cached} cached{12 - cached} free")
    expect(card.locator(".pool", has_text="Host tier")).to_contain_text(f"{saved} snapshots")
    button(card, "Rebuild…").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_label("Window pool")).to_be_hidden()
    field = dialog.get_by_label("State pool")
    field.fill("2")
    field.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("The number of state slots is 2; it must be from 3 (one more")
    field.fill("4")
    field.press("Enter")
    expect(dialog.get_by_role("row", name="State pool")).to_have_text("State pool12 slots4 slots")
    expect(dialog).to_contain_text(f"Evicts {cached - 4} snapshot")
    button(dialog, "Apply").click()
    expect(card.locator(".pool", has_text="State slots")).to_contain_text("0 locked4 cached0 free")
    assert client.get("/v1/config")["models"][-1]["num_state_slots"] == 4
