"""The dashboard of a server with keys. These tests replace the deployment that the other files share."""

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.dashboard import CHAT, ChatPanel, button, card_of, poll_now, tab

KEY_NAME, API_KEY = "ann", "sk-0123456789abcdef0123456789abcdef"


@pytest.fixture
def restart_with_keys(ray, args, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "dashboard-keys.yaml"
    file.write_text(yaml.safe_dump([{"name": KEY_NAME, "key": API_KEY}]))
    keyed = args | {"keys_file": str(file), "models": [model for model in args["models"] if model["name"] == CHAT]}

    def restart():
        ray.submit(keyed, runtime_env={"env_vars": {"MUNTIN_ADMIN_KEY": "right"}})
        ray.settled_application(keyed)

    return restart


def test_after_a_restart_with_a_key_only_a_key_that_was_just_typed_is_called_wrong(page, restart_with_keys):
    button(card_of(page, CHAT), "Rebuild…").click()  # An open dialog must not block the form.
    restart_with_keys()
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


def test_the_chat_asks_for_an_api_key_whose_use_then_shows_in_a_table(browser, ray, restart_with_keys):
    restart_with_keys()
    with tab(browser, ray.client.url, calls_may_fail=True) as page:
        page.get_by_label("Admin key").fill("right")
        page.keyboard.press("Enter")
        chat, table = ChatPanel(page, CHAT), page.get_by_role("region", name="Usage by key")
        chat.say("One")
        expect(chat.notice).to_have_text("Enter an API key.")
        expect(table).to_be_hidden()
        page.get_by_label("API key").fill(API_KEY)
        page.keyboard.press("Enter")
        expect(table.locator("tbody tr > *")).to_have_text([KEY_NAME, "1", "4", "100", "0"])
