"""Adding and removing models, and how the page follows when someone else does."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import CHAT, PINNED, ChatPanel, button, card_of, holding_calls, poll_now, remove

AWKWARD = """../<b onclick="x">it's</b>/a?b=c#d%2F&amp;"""


@pytest.fixture(autouse=True)
def without_added_models(client):
    yield
    for model in client.get("/v1/cluster")["models"]:
        if model["added"]:
            remove(client, model["name"])


@pytest.fixture
def form(page):
    button(page, "Add a model…").press("Enter")
    return page.get_by_role("dialog")


@pytest.fixture
def add(client, tiny):
    def add(name):
        keys = {"name": name, "model": str(tiny("llama")), "num_tokens": 4096}
        assert client.http.post("/v1/models", json=keys).status_code == 201

    return add


def model_field(form):
    return form.get_by_role("textbox", name="Model", exact=True)


def test_a_model_is_added_with_its_keys_and_removed_again_by_keyboard(page, form, client, tiny):
    further = "# sizes\nnum_tokens: 512  # small\n\ndtype = 'float32'"
    further += '\nspeculative_config: {"method": "ngram", "num_speculative_tokens": 3}'
    for value in (tiny("llama"), AWKWARD, "", 2, 3, 1, 256, 600, further):
        page.keyboard.insert_text(str(value))
        page.keyboard.press("Tab")
    with holding_calls(page, "**/v1/models?*"):
        page.keyboard.press("Enter")
        expect(form.get_by_role("status")).to_contain_text("Checking")
        expect(button(form, "Add")).to_be_disabled()
    card = card_of(page, AWKWARD)
    expect(card).to_be_focused()
    assert client.get("/v1/config")["models"][-1] == {
        "model": str(tiny("llama")),
        "name": AWKWARD,
        "replicas": 2,
        "max_replicas": 3,
        "tensor_parallel_size": 1,
        "max_model_len": 256,
        "idle_timeout": 600,
        "num_tokens": 512,
        "dtype": "float32",
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    }
    expect(card.get_by_role("heading")).to_have_text(AWKWARD)
    expect(card).to_contain_text("unloads after 10 min idle")
    expect(card).to_contain_text("drafts up to 3 tokens by n-gram lookup")
    expect(card.get_by_text("muntin config")).to_be_visible()
    expect(card_of(page, CHAT).get_by_text("muntin config")).to_be_hidden()
    expect(page.get_by_label("Model to talk to").get_by_role("option").last).to_have_text(AWKWARD)

    button(card, "Remove…").press("Enter")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text(f"Remove {AWKWARD}?")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(card).to_have_count(0)
    expect(button(page, "Add a model…")).to_be_focused()
    assert AWKWARD not in client.states()


def test_a_refusal_is_shown_as_text_and_what_was_typed_is_kept_even_if_the_form_was_closed(page, form, client):
    path = "/nowhere/<img src=x>"
    model_field(form).fill(path)
    form.get_by_label("Pinned").check()
    with page.expect_request("**/v1/models?*") as sent:
        button(form, "Add").click()
    assert sent.value.post_data_json == {"model": path, "pinned": True}
    button(form, "Close").click()
    expect(page.locator("#adding")).to_contain_text(f"Could not add the model. model '{path}'")
    button(page, "Add a model…").click()
    expect(form.get_by_role("alert")).to_contain_text(path)
    expect(model_field(form)).to_have_value(path)
    expect(form.get_by_label("Pinned")).to_be_checked()
    assert path not in client.states()


def test_a_mistake_in_the_further_keys_is_named(form):
    mistakes = {
        "dtype: auto\nfp8": 'Line 2 of the further keys is not of the form "key: value".',
        "model: other": "The key model is given twice.",
        "num-tokens: 512": "did you mean num_tokens?",
        "__proto__: 1": "unknown key '__proto__'",
        "page_size: <b>big</b>": "page_size is '<b>big</b>'",
        f"name: {CHAT}": f"There is a model '{CHAT}' already",
    }
    model_field(form).fill("/a/folder")
    for lines, complaint in mistakes.items():
        form.get_by_label("Further keys").fill(lines)
        button(form, "Add").click()
        expect(form.get_by_role("alert")).to_contain_text(complaint)
        expect(form.get_by_label("Further keys")).to_have_value(lines)


def test_a_removal_that_is_not_confirmed_removes_nothing(page, client):
    button(card_of(page, CHAT), "Remove…").press("Enter")
    expect(page.get_by_role("dialog").get_by_text("It comes back when the configuration file")).to_be_visible()
    page.keyboard.press("Enter")  # The focus starts on Close.
    expect(button(card_of(page, CHAT), "Remove…")).to_be_focused()
    assert CHAT in client.states()


def test_a_model_that_comes_and_goes_disturbs_neither_the_focus_nor_the_chosen_model(page, client, add):
    chosen, focused = page.get_by_label("Model to talk to"), button(card_of(page, PINNED), "Rebuild…")
    chosen.select_option(CHAT)
    focused.focus()
    for change, cards in ((add, 1), (lambda name: remove(client, name), 0)):
        change("__proto__")
        poll_now(page)
        expect(card_of(page, "__proto__")).to_have_count(cards)
        expect(chosen.get_by_role("option", name="__proto__")).to_have_count(cards)
        expect(chosen).to_have_value(CHAT)
        expect(focused).to_be_focused()


def test_a_dialog_and_a_chat_say_that_their_model_has_been_removed(page, client, add):
    add("guest")
    poll_now(page)
    chat = ChatPanel(page, "guest")
    chat.say("One")
    expect(chat.log).to_contain_text("100 tokens")
    button(card_of(page, "guest"), "Rebuild…").click()
    remove(client, "guest")
    poll_now(page)

    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("alert")).to_have_text("This model has been removed.")
    expect(button(dialog, "Preview")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(button(page, "Add a model…")).to_be_focused()

    chat.say("Two")
    expect(chat.notice).to_contain_text("This model has been removed.")
    expect(chat.message).to_have_value("Two")
    expect(chat.log).to_contain_text("One")
    page.get_by_label("Model to talk to").select_option(CHAT)
    expect(page.get_by_role("option", name="guest")).to_have_count(0)
    expect(chat.notice).to_be_hidden()
