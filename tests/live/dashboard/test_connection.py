"""The dashboard of a server that stops, and comes back. The browser's offline mode stands in for the stop."""

from playwright.sync_api import expect

from tests.support.dashboard import CHAT, HYBRID, button, card_of, poll_now


def press_load_while_offline(page, client):
    client.unload(HYBRID)
    poll_now(page)
    card = card_of(page, HYBRID)
    expect(card.locator(".state")).to_have_text("unloaded")
    page.context.set_offline(True)
    button(card, "Load").click()
    return card


def test_load_says_that_a_stopped_server_did_not_answer(page, client):
    card = press_load_while_offline(page, client)
    expect(card.get_by_role("alert")).to_have_text("Could not load it. The server did not answer.")


def test_a_card_drops_that_error_when_the_server_is_back(page, client):
    card = press_load_while_offline(page, client)
    expect(page.locator("#connection")).not_to_have_text("live")
    page.context.set_offline(False)
    poll_now(page)
    expect(page.locator("#connection")).to_have_text("live")
    assert card.locator(".error").text_content() == ""


def test_a_card_drops_a_failed_load_once_its_model_is_ready(page, client):
    client.unload(CHAT)
    poll_now(page)
    page.route("**/v1/models/load", lambda route: route.fulfill(status=504, body="<h1>A proxy's page</h1>"))
    card = card_of(page, CHAT)
    button(card, "Load").click()
    expect(card.get_by_role("alert")).to_contain_text("The server did not answer (HTTP 504).")
    client.load(CHAT)
    poll_now(page)
    expect(card.locator(".state")).to_have_text("ready")
    assert card.locator(".error").text_content() == ""


def test_the_offline_notice_is_in_view_at_the_foot_of_a_phones_page(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.locator("#events").scroll_into_view_if_needed()
    page.context.set_offline(True)
    poll_now(page)
    expect(page.get_by_role("heading", name="Muntin")).not_to_be_in_viewport()
    notice = page.get_by_text("The server did not answer")
    expect(notice).to_be_in_viewport(ratio=1)
    page.context.set_offline(False)
    poll_now(page)
    expect(notice).to_be_hidden()
