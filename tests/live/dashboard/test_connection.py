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


def test_after_a_restart_with_a_key_only_a_key_that_was_just_typed_is_called_wrong(page, ray, args):
    button(card_of(page, CHAT), "Rebuild…").click()  # An open dialog must not block the form.
    keyed = args | {"models": [model for model in args["models"] if model["name"] == CHAT]}
    ray.submit(keyed, runtime_env={"env_vars": {"MUNTIN_ADMIN_KEY": "right"}})
    ray.settled_application(keyed)
    poll_now(page)
    field, complaint = page.get_by_label("Admin key"), page.locator("#sign-in .error")
    expect(field).to_be_focused()
    assert complaint.text_content() == ""

    field.fill("wrong")
    field.press("Enter")
    expect(complaint).to_have_text("That is not the admin key.")
    field.fill("right")
    field.press("Enter")
    expect(card_of(page, CHAT)).to_be_visible()

    page.evaluate("sessionStorage.setItem('muntin-admin-key', 'that of the last server')")
    poll_now(page)
    expect(complaint).to_have_text("The server's admin key has changed.")
