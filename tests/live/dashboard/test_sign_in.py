"""The form for the admin key. Its test replaces the deployment that the other files share."""

from playwright.sync_api import expect

from tests.support.dashboard import CHAT, button, card_of, poll_now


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
