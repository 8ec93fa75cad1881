"""A model with expert slots and HiSparse, as an operator sees and resizes it in the browser and the commands."""

import re

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from cluster.cli.main import app
from tests.support.client import wait_for
from tests.support.dashboard import PINNED, button, card_of, poll_now, remove
from tests.support.models import tokens

NAME = "offloaded"
KEYS = {"max_model_len": 512, "num_tokens": 1024, "max_running_requests": 2, "max_prefill_length": 128}
KEYS |= {"moe_cache_size": 6, "hisparse_config": "on"}


@pytest.fixture
def used(client, tiny):
    client.http.post("/v1/models", json=KEYS | {"name": NAME, "model": str(tiny("deepseek_v4"))}).raise_for_status()
    client.complete(NAME, tokens(100, seed=0), 8)
    wait_for(lambda: client.cache(NAME)["replicas"][0]["moe_cache"]["misses"])
    yield
    remove(client, NAME)


def test_only_a_moe_model_has_expert_slots_in_its_dialog(page):
    button(card_of(page, PINNED), "Rebuild…").click()
    expect(page.get_by_label("Full pool")).to_be_visible()
    expect(page.get_by_label("Expert slots")).to_be_hidden()


@pytest.mark.slow
def test_expert_slots_are_shown_on_the_card_and_rebuilt_from_the_dialog_and_the_command_line(page, client, used):
    poll_now(page)
    card = card_of(page, NAME)
    expect(card).to_contain_text("slots for 6 of 15 experts · HiSparse keeps 48 entries of each request on the device")
    for title in ("Expert slots", "Hot buffers"):
        expect(card.locator(".pool", has_text=title)).to_have_text(re.compile(r"% hits.*% misses.*iB fetched"))
    expect(page.locator("#nodes")).to_contain_text("models offload")

    button(card, "Rebuild…").click()
    dialog = page.get_by_role("dialog")
    field = dialog.get_by_label("Expert slots, 5 to 15")
    expect(field).to_have_attribute("placeholder", "now 6")
    field.fill("4")
    field.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("The number of expert slots is 4; it must be from 5 (the")
    field.fill("9")
    field.press("Enter")
    expect(dialog.get_by_role("row", name="Expert slots")).to_have_text("Expert slots69")
    expect(dialog.locator(".changed")).to_have_text(["9"])
    button(dialog, "Apply").click()
    expect(card).to_contain_text(re.compile("slots for 9 of 15 experts.*differs from the configuration"))

    result = CliRunner().invoke(app, ["rebuild", NAME, "--moe-cache-size", "15", "--url", client.url])
    assert result.exit_code == 0 and re.search("expert slots +all 15 experts", result.stdout)
    refused = client.http.post("/v1/cache/rebuild", json={"model": NAME, "moe_cache_size": 0})
    assert refused.status_code == 422 and "the experts of one layer" in refused.json()["error"]
    assert client.get("/v1/config")["models"][-1]["moe_cache_size"] == 15
