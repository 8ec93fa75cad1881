"""What a model's card says."""

import re

from playwright.sync_api import expect

from tests.support.dashboard import CHAT, HYBRID, PINNED, button, card_of, holding_calls, poll_now


def test_a_card_says_why_its_model_was_evicted(page, client):
    client.load(HYBRID, CHAT)
    poll_now(page)
    expect(card_of(page, HYBRID).get_by_text(f"it was evicted to make room for '{CHAT}'")).to_be_visible()


def test_a_card_says_why_unload_is_greyed_out(page, client):
    client.unload(HYBRID)
    poll_now(page)
    for name, reason in ((PINNED, "It is pinned, so it cannot be unloaded"), (HYBRID, "It is not loaded")):
        expect(button(card_of(page, name), "Unload")).to_be_disabled()
        expect(card_of(page, name).get_by_text(reason)).to_be_visible()


def test_a_card_says_why_it_has_fewer_replicas_than_asked(page, client):
    expect(card_of(page, PINNED)).to_contain_text("1 of 2 replicas")
    expect(card_of(page, PINNED)).to_contain_text(f"It is short of replicas: {client.model(PINNED)['shortfall']}.")


def test_a_card_says_that_a_call_is_under_way_before_the_server_answers(page, client):
    client.load(CHAT)
    poll_now(page)
    card = card_of(page, CHAT)
    with holding_calls(page, "**/v1/models/unload"):
        button(card, "Unload").click()
        expect(card.get_by_role("status")).to_have_text("Unloading…")
    expect(card).to_contain_text("It is not loaded: an operator unloaded it")
    expect(card).not_to_contain_text("Unloading…")


def test_a_card_shows_the_time_per_output_token(page, client):
    client.complete(PINNED, [1, 2, 3], 20)
    poll_now(page)
    expect(card_of(page, PINNED).get_by_role("figure", name="Per token").locator("b")).to_have_text(re.compile(r"\d"))


def test_a_card_shows_how_its_model_speculates_and_how_many_drafts_were_accepted(page, client):
    client.complete(PINNED, [1, 2, 3], 100, logit_bias={"5": 100})  # The reply is one token over and over.
    poll_now(page)
    card = card_of(page, PINNED)
    expect(card).to_contain_text("drafts up to 15 tokens by n-gram lookup")
    figure = card.get_by_role("figure", name="Draft hits")
    expect(figure.locator("p")).to_have_text(re.compile(r"^[1-9]\d*%[1-9]\d*% of output$"))
