"""Embedders, rerankers and LoRA adapters on the dashboard."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.adapters import write_adapter
from tests.support.dashboard import CHAT, ChatPanel, button, card_of, poll_now, remove
from tests.support.pooling_models import write_pooling

AWKWARD = """<img src=x onerror="alert(1)">/it's?a#b%2F"""


@pytest.fixture(autouse=True)
def without_what_was_added(client):
    yield
    for model in client.get("/v1/cluster")["models"]:
        if model["added"]:
            remove(client, model["name"])
        for adapter in model["adapters"]:
            client.http.delete(f"/v1/adapters/{quote(adapter['name'], safe='')}")


def test_an_embedder_is_added_with_its_task_and_shows_its_traffic_but_no_cache(page, client, tmp_path):
    button(page, "Add a model…").click()
    form = page.get_by_role("dialog")
    form.get_by_role("textbox", name="Model", exact=True).fill(str(write_pooling("bert", tmp_path)))
    form.get_by_label("Name").fill("vectors")
    form.get_by_label("Task").select_option("embed")
    button(form, "Add").click()
    card = card_of(page, "vectors")
    expect(card.locator(".task")).to_have_text("embedder")
    assert client.get("/v1/config")["models"][-1]["task"] == "embed"
    expect(card.locator(".facts")).to_have_text(re.compile("^96 dimensions · inputs of up to 256 tokens .*no KV cache"))

    client.post("/v1/embeddings", model="vectors", input="the cat and the dog is")
    poll_now(page)
    expect(page.locator("#nodes .group.ready", has_text="vectors")).to_contain_text("MiB")
    expect(card.locator("figcaption")).to_have_text([re.compile("^Requests/s"), re.compile("^Input"), "Queue"])
    expect(card.get_by_role("figure", name="Input tokens/s")).to_contain_text("peak 1.6")  # 8 tokens in a 5 s bucket
    expect(card.locator(".pool")).to_have_count(0)
    expect(button(card, "Rebuild…")).to_be_hidden()
    expect(card).not_to_contain_text(re.compile("NaN|undefined|null|Prefill|rebuilt"))
    expect(page.get_by_label("Model to talk to").get_by_role("option", name="vectors")).to_have_count(0)


def test_an_adapter_is_added_counted_talked_to_and_removed(page, client, tiny, tmp_path):
    def bytes_on_the_bar():
        (group,) = (group for group in client.get("/dashboard/data")["groups"] if group["model"] == CHAT)
        return group["bytes"]

    client.load(CHAT)
    replicas, before = client.model(CHAT)["replicas"], bytes_on_the_bar()
    card, form = card_of(page, CHAT), page.get_by_role("dialog")
    button(card, "Add adapter…").press("Enter")
    page.keyboard.insert_text("/nowhere/<b>")
    form.get_by_label("Name").fill(AWKWARD)
    page.keyboard.press("Enter")
    expect(form.get_by_role("alert")).to_contain_text("/nowhere/<b> is not a folder")
    form.get_by_label("Adapter").fill(str(write_adapter(tiny("llama"), tmp_path, r=64)))
    page.keyboard.press("Enter")

    row = card.get_by_role("list", name="Adapters").get_by_role("listitem")
    expect(row.locator("b")).to_have_text(AWKWARD)
    expect(row.locator(".pill")).to_have_text("ready")
    expect(row).to_contain_text(re.compile(r"rank 64 · \d+ KiB · added at run time"))
    assert bytes_on_the_bar() >= before + client.model(CHAT)["adapters"][0]["bytes"]
    expect(page.locator("#nodes .group", has_text=CHAT)).to_contain_text(f"{bytes_on_the_bar() / 2**20:.0f} MiB")

    chat = ChatPanel(page, AWKWARD)
    with page.expect_request("**/v1/chat/completions") as sent:
        chat.say("Hello")
    assert sent.value.post_data_json["model"] == AWKWARD
    expect(chat.log).to_contain_text("100 tokens")

    button(row, f"Remove adapter {AWKWARD}").press("Enter")
    button(page.get_by_role("dialog"), "Remove").press("Enter")
    expect(row).to_have_count(0)
    expect(button(card, "Add adapter…")).to_be_focused()
    expect(chat.notice).to_contain_text("This model has been removed.")
    assert [replica["id"] for replica in client.model(CHAT)["replicas"]] == [replica["id"] for replica in replicas]


def test_a_failed_adapter_shows_its_error_as_text(page, client):
    failed = {"name": "lost", "model": "a/b", "state": "failed", "error": AWKWARD, "rank": None, "bytes": None}

    def with_a_failed_adapter(route):
        data = client.get("/dashboard/data")
        data["models"][-1]["adapters"] = [failed | {"added": False}]
        route.fulfill(json=data)

    page.route("**/dashboard/data", with_a_failed_adapter)
    poll_now(page)
    row = card_of(page, CHAT).get_by_role("listitem")
    expect(row.locator("b, .pill, .hint, .error")).to_have_text(["lost", "failed", "a/b", AWKWARD])
