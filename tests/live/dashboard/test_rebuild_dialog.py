"""The dialog that previews and applies a rebuild."""

import re
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.client import wait_for
from tests.support.dashboard import CHAT, PINNED, button, card_of, holding_calls, poll_now
from tests.support.models import tokens

API_WORDS = re.compile(r"[a-z]_[a-z]|bytes|pages")


@pytest.fixture
def dialog(page, client):
    client.resize(PINNED, num_tokens=4096)
    poll_now(page)
    expect(card_of(page, PINNED)).to_contain_text(f"revision {client.cache(PINNED)['revision']}")
    button(card_of(page, PINNED), "Rebuild…").press("Enter")
    return page.get_by_role("dialog")


def preview(dialog, full_tokens):
    dialog.get_by_label("Full pool").fill(str(full_tokens))
    dialog.get_by_label("Full pool").press("Enter")
    expect(button(dialog, "Apply")).to_be_enabled()


@contextmanager
def busy(ray, client):
    """Run requests that hold more of the full pool than its smallest size."""
    with ray.holding_streams():
        streams = [client.stream(PINNED, tokens(400, seed), 12).begun() for seed in range(2)]
        yield
    for stream in streams:
        stream.finish()
    wait_for(lambda: client.cache(PINNED)["state"] == "serving")


def apply_a_rebuild_that_waits(dialog, client):
    preview(dialog, 512)
    button(dialog, "Apply").press("Enter")
    wait_for(lambda: client.cache(PINNED)["state"] == "deferred")
    poll_now(dialog.page)


def test_it_says_what_a_rebuild_waits_for_and_closes_when_that_is_done(page, dialog, ray, client):
    with busy(ray, client):
        apply_a_rebuild_that_waits(dialog, client)
        waiting = "The rebuild is waiting: running requests hold 832 tokens of the full pool, and only 512 fit."
        expect(dialog.get_by_role("status")).to_contain_text(waiting)
    expect(dialog).to_be_hidden()
    expect(card_of(page, PINNED)).to_contain_text(f"Rebuilt as revision {client.cache(PINNED)['revision']}.")


def test_it_says_that_a_rollback_worked(dialog, ray, client):
    with busy(ray, client):
        apply_a_rebuild_that_waits(dialog, client)
        button(dialog, "Roll back").click()
        expect(dialog.get_by_role("status")).to_contain_text("was rolled back, and the sizes are as before")
        expect(dialog.get_by_role("alert")).to_be_hidden()
    assert client.cache(PINNED)["geometry"]["num_tokens"] == 4096


def test_opened_again_it_follows_the_rebuild_that_is_under_way(page, dialog, ray, client):
    with busy(ray, client):
        apply_a_rebuild_that_waits(dialog, client)
        page.keyboard.press("Escape")
        button(card_of(page, PINNED), "Rebuild…").click()
        expect(dialog.get_by_role("status")).to_contain_text("The rebuild is waiting")
    poll_now(page)
    expect(dialog.get_by_role("status")).to_contain_text("Rebuilt as revision")
    expect(button(dialog, "Roll back")).to_be_hidden()
    expect(dialog.get_by_label("Full pool")).to_have_attribute("placeholder", "now 512")


def test_a_rebuilds_end_goes_to_its_card_and_not_to_another_models_dialog(page, dialog, ray, client):
    with busy(ray, client):
        apply_a_rebuild_that_waits(dialog, client)
        button(dialog, "Close").click()
        button(card_of(page, CHAT), "Rebuild…").click()
        dialog.get_by_label("Full pool").fill("8192")
        with page.expect_response(lambda response: response.status == 503):
            client.post("/v1/cache/rebuild/cancel", model=PINNED)
        expect(page.locator("article", has_text="rolled back").or_(dialog.get_by_role("alert"))).to_be_visible()
        assert "cancelled" not in dialog.text_content()
        expect(page.locator("article", has_text="rolled back")).to_have_attribute("aria-label", PINNED)


def test_a_late_refusal_goes_to_its_card_too(page, dialog, client):
    preview(dialog, 2048)
    with holding_calls(page, "**/v1/cache/rebuild"):
        button(dialog, "Apply").click()
        button(dialog, "Close").click()
        client.resize(PINNED, num_tokens=4096)
    expect(card_of(page, PINNED).get_by_role("alert")).to_contain_text("Could not rebuild it.")


def test_a_stale_preview_asks_for_another(page, dialog, client):
    preview(dialog, 2048)
    with holding_calls(page, "**/v1/cache/rebuild"):
        button(dialog, "Apply").click()
        client.resize(PINNED, num_tokens=3072)
    expect(dialog.get_by_role("alert")).to_have_text("The model has been rebuilt since this preview. Preview again.")
    expect(button(dialog, "Apply")).to_be_disabled()
    button(dialog, "Preview").click()
    expect(dialog.get_by_role("row", name="Full pool")).to_have_text("Full pool3,0722,048")


def test_it_uses_its_own_labels_and_units(dialog, ray, client):
    refusals = {
        r"^The full pool is 17; .* \(one request of the context length\) to [\d,]+ \(what fits in \d+ MiB\)": ["17"],
        r"^The window pool is 100,000,000; ": ["", "", "100000000"],
        r"^The window pool's ratio is 7\.0; ": ["", "", "", "7"],
        r"^Give only one of the window pool and the window pool's ratio": ["", "", "512", "0.5"],
        r"^The prefill limit ": ["", "0"],
        r" GiB of each device, where it may have \d+ MiB; ": ["", "2000000"],
    }
    for refusal, values in refusals.items():
        for field, value in zip(dialog.get_by_role("spinbutton").all(), [*values, "", "", ""], strict=False):
            field.fill(value)
        field.press("Enter")
        expect(dialog.get_by_role("alert")).to_have_text(re.compile(refusal))
        assert not API_WORDS.search(dialog.inner_text())

    dialog.get_by_label("Prefill limit").fill("64")
    dialog.get_by_label("If running requests").select_option(label="rebuild only if idle")
    preview(dialog, 2048)
    assert not API_WORDS.search(dialog.inner_text())
    with busy(ray, client):
        button(dialog, "Apply").click()
        expect(dialog.get_by_role("alert")).to_have_text("The model is not idle: 2 requests are in flight.")


def test_it_hands_a_cache_to_the_policy_and_says_that_a_size_takes_it_back(page, dialog, client):
    card = card_of(page, PINNED)
    expect(card).to_contain_text("the cache is fixed")
    dialog.get_by_label("Full pool").fill("512")  # This must not be sent.
    dialog.get_by_label("Sizing").select_option(label="keep the present sizes, and let them follow demand")
    button(dialog, "Preview").click()
    expect(dialog.get_by_role("row", name="Full pool")).to_have_text("Full pool4,0964,096")
    button(dialog, "Apply").click()
    expect(card).to_contain_text("the cache follows demand")
    assert client.cache(PINNED)["elastic"]

    button(card, "Rebuild…").click()
    preview(dialog, 4096)
    expect(dialog).to_contain_text("Its cache will stop following demand.")
    button(dialog, "Apply").click()
    expect(card).to_contain_text("the cache is fixed")


def test_an_empty_form_cannot_be_applied(dialog):
    button(dialog, "Preview").click()
    expect(dialog.get_by_role("alert")).to_have_text("Enter at least one new size.")
    expect(button(dialog, "Apply")).to_be_disabled()


def test_the_keyboard_keeps_its_focus_from_the_card_to_a_rollback_and_back(page, dialog, ray, client):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    with busy(ray, client):
        press(*"512", "Enter")
        expect(button(dialog, "Apply")).to_be_enabled()
        press(*["Tab"] * 8, "Enter")
        expect(button(dialog, "Roll back")).to_be_visible()
        assert page.evaluate("document.activeElement.matches('[name=apply]:enabled')")
        press("Shift+Tab", "Shift+Tab", "Enter")
        expect(button(dialog, "Roll back")).to_be_hidden()
        expect(button(dialog, "Preview")).to_be_focused()
    press("Escape")
    expect(button(card_of(page, PINNED), "Rebuild…")).to_be_focused()
