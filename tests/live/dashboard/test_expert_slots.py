"""Expert slots and HiSparse, as an operator sees and resizes them in the browser and the commands."""

import re

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from cluster.cli.main import app
from tests.support.dashboard import PINNED, button, card_of, poll_now, remove, tab
from tests.support.models import tokens

NAME = "offloaded"
KEYS = {"name": NAME, "max_model_len": 512, "num_tokens": 1024, "max_running_requests": 2, "max_prefill_length": 128}
TRAFFIC = re.compile(r"% hits.*% misses.*iB fetched")


@pytest.fixture
def with_six_slots(client, tiny):
    """Add a model that has two layers of five experts, and use it."""
    entry = KEYS | {"model": str(tiny("mixtral")), "moe_cache_size": 6}
    client.http.post("/v1/models", json=entry).raise_for_status()
    client.complete(NAME, tokens(100, seed=0), 8)
    yield
    remove(client, NAME)


def test_only_a_moe_model_has_expert_slots_in_its_dialog(page):
    button(card_of(page, PINNED), "Rebuild…").click()
    expect(page.get_by_label("Full pool")).to_be_visible()
    expect(page.get_by_label("Expert slots")).to_be_hidden()


def test_expert_slots_are_shown_on_the_card_and_rebuilt_from_the_dialog_and_the_command(page, client, with_six_slots):
    poll_now(page)
    card = card_of(page, NAME)
    expect(card).to_contain_text("slots for 6 of 10 experts")
    expect(card.locator(".pool", has_text="Expert slots")).to_have_text(TRAFFIC)

    button(card, "Rebuild…").click()
    dialog = page.get_by_role("dialog")
    field = dialog.get_by_label("Expert slots, 5 to 10")
    expect(field).to_have_attribute("placeholder", "now 6")
    field.fill("4")
    field.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text("The number of expert slots is 4; it must be from 5 (the")
    field.fill("9")
    field.press("Enter")
    expect(dialog.get_by_role("row", name="Expert slots")).to_have_text("Expert slots69")
    expect(dialog.locator(".changed")).to_have_text(["9"])
    button(dialog, "Apply").click()
    expect(card).to_contain_text(re.compile("slots for 9 of 10 experts.*differs from the configuration"))

    result = CliRunner().invoke(app, ["rebuild", NAME, "--moe-cache-size", "10", "--url", client.url])
    assert result.exit_code == 0 and re.search("expert slots +all 10 experts", result.stdout)
    refused = client.http.post("/v1/cache/rebuild", json={"model": NAME, "moe_cache_size": 0})
    assert refused.status_code == 422 and "the experts of one layer" in refused.json()["error"]
    assert client.get("/v1/config")["models"][-1]["moe_cache_size"] == 10


@pytest.mark.slow
def test_hisparse_is_shown_on_its_card_and_its_node(browser, ray, tiny):
    client = ray.deploy({"models": [KEYS | {"model": str(tiny("deepseek_v4")), "hisparse_config": "on"}]})
    client.complete(NAME, tokens(100, seed=0), 8)
    with tab(browser, client.url) as page:
        card = card_of(page, NAME)
        expect(card).to_contain_text("HiSparse keeps 48 entries of each request on the device")
        expect(card.locator(".pool", has_text="Hot buffers")).to_have_text(TRAFFIC)
        expect(page.locator("#nodes")).to_contain_text("models offload")
