"""The dashboard's chat."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import CHAT, ChatPanel, button, card_of, holding_calls, poll_now

HELD = "!" * 8  # what a reply has while `holding_streams` holds it
SCROLL = "log => [log.scrollTop, log.scrollHeight - log.clientHeight]"


@pytest.fixture
def chat(page, client):
    client.load(CHAT)
    return ChatPanel(page, CHAT)


def test_enter_during_a_reply_neither_stops_it_nor_loses_the_next_message(chat, ray):
    with ray.holding_streams():
        chat.say("One")
        expect(chat.replies).to_have_text([HELD])
        chat.say("Two")
        expect(chat.notice).to_have_text("Wait for the reply to end, or press Stop.")
    expect(chat.log).to_contain_text("100 tokens")
    expect(chat.message).to_have_value("Two")
    expect(chat.notice).to_be_hidden()


def test_a_stopped_turn_is_marked_and_is_part_of_the_next_request(page, chat, ray):
    with ray.holding_streams():
        chat.say("One")
        expect(chat.replies).to_have_text([HELD])
        button(page, "Stop").press("Enter")
        expect(chat.log).to_contain_text("Stopped.", ignore_case=True)
        expect(chat.message).to_be_focused()
        chat.say("Two")
        expect(chat.replies).to_have_text([HELD, HELD])
    assert chat.last_sent() == ["One", HELD, "Two"]


def test_a_turn_that_is_stopped_before_its_reply_goes_back_to_the_field(page, chat):
    with holding_calls(page, "**/v1/chat/completions"):
        chat.say("One")
        button(page, "Stop").click()
        expect(chat.message).to_have_value("One")
        expect(chat.log).to_be_empty()


def test_a_full_context_leads_to_a_new_chat(page, chat):
    chat.say("a" * 4000)  # The context has less room left than a reply may usually take.
    expect(chat.log).to_contain_text("95 tokens")
    chat.say("More")
    expect(chat.notice).to_have_text(re.compile("maximum context length is 4096 .* Press New chat to start again"))
    button(page, "New chat").click()
    expect(chat.log).to_be_empty()
    page.keyboard.press("Enter")
    expect(chat.log).to_contain_text("100 tokens")
    assert chat.last_sent() == ["More"]


def test_a_new_chat_during_a_reply_keeps_nothing_of_it(page, chat, ray):
    with ray.holding_streams():
        chat.say("One")
        expect(chat.replies).to_have_text([HELD])
        button(page, "New chat").click()
        chat.say("Two")
        expect(chat.log).to_have_text(f"Two{HELD}")
    assert chat.last_sent() == ["Two"]


@pytest.mark.parametrize(("offline", "cause"), [(False, "Shorten the message"), (True, "The server did not answer")])
def test_a_message_that_gets_no_reply_stays_in_the_field(page, chat, offline, cause):
    page.context.set_offline(offline)
    chat.say("a" * 5000)
    expect(chat.notice).to_contain_text(cause)
    expect(chat.message).to_have_value("a" * 5000)
    expect(chat.log).to_be_empty()


def test_a_reply_that_reaches_the_length_limit_is_marked(chat):
    chat.say("One")
    expect(chat.log).to_contain_text("Cut short at the length limit")


def test_a_reply_that_ends_by_itself_is_not_marked(chat):
    chat.steering = {"logit_bias": {"0": 100}}  # the end of the text
    chat.say("One")
    expect(chat.log).to_contain_text("from cache")
    expect(chat.log).not_to_contain_text("Cut short")


def test_a_reply_whose_stream_breaks_off_is_marked(page, chat):
    def break_off(route):
        whole = route.fetch(post_data=route.request.post_data_json | chat.steering | {"max_tokens": 20}).text()
        route.fulfill(body=whole[: whole.index("\n\n", whole.index("!")) + 2])

    page.route("**/v1/chat/completions", break_off)
    chat.say("One")
    expect(chat.log).to_have_text(re.compile(r"^One!+Cut short\. The server did not answer\.$"))


@pytest.mark.parametrize("scrolls_up", [True, False])
def test_the_transcript_follows_a_reply_unless_the_reader_has_scrolled_up(chat, ray, scrolls_up):
    with ray.holding_streams():
        chat.say("a long question " * 100)
        expect(chat.replies).to_have_text([HELD])
        if scrolls_up:
            chat.log.evaluate("log => log.scrollTo(0, 10)")
    expect(chat.log).to_contain_text("100 tokens")
    top, end = chat.log.evaluate(SCROLL)
    assert end > 100
    assert top == pytest.approx(10 if scrolls_up else end, abs=1)


def test_on_a_phone_the_chat_keeps_its_place_when_the_card_above_it_changes(page, chat, client):
    page.set_viewport_size({"width": 360, "height": 700})
    expect(card_of(page, CHAT).locator(".state")).to_have_text("ready")
    chat.message.focus()
    chat.message.evaluate("field => field.scrollIntoView({block: 'end'})")
    before = chat.message.bounding_box()["y"]
    client.unload(CHAT)
    poll_now(page)
    expect(card_of(page, CHAT).locator(".state")).to_have_text("unloaded")
    assert chat.message.bounding_box()["y"] == pytest.approx(before, abs=2)
