"""An operator at the dashboard, in a real browser."""

import re
import shutil
from contextlib import contextmanager
from urllib.parse import quote

from playwright.sync_api import expect, sync_playwright

from tests.support.client import PATIENCE

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

HYBRID, CHAT, PINNED = '<img src=x onerror="alert(1)"> \\ [red]hybrid', "chat", "pinned"

expect.set_options(timeout=1000 * PATIENCE)


def crowded(tiny, cpu_devices=1, beside=()):
    """Two models of which a device holds only one."""
    hybrid = {"name": HYBRID, "model": str(tiny("gemma3")), "num_tokens": 262_144, "swa_full_tokens_ratio": 0.5}
    hybrid |= {"host_cache": "8MiB"}
    chat = {"name": CHAT, "model": str(tiny("llama")), "num_tokens": 65_536}
    return {"cpu_devices": cpu_devices, "cpu_device_memory": "100MiB", "models": [*beside, hybrid, chat]}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=QUIET)


@contextmanager
def tab(browser, url, calls_may_fail=False, **options):
    """The page, which must raise no error and fetch nothing from elsewhere."""

    def note(message):
        if message.type == "error" and not (calls_may_fail and message.text.startswith("Failed to load resource")):
            problems.append(message.text)

    with browser.new_context(**options) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(1000 * PATIENCE)
        page.on("console", note)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: None if request.url.startswith(url) else problems.append(request.url))
        page.goto(f"{url}/dashboard")
        yield page
        assert not problems


@contextmanager
def opened(url, **options):
    with chromium() as browser, tab(browser, url, **options) as page:
        yield page


def card_of(page, name):
    return page.get_by_role("article", name=name, exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def poll_now(page):
    """Spare a test the wait for the page's next poll. The page polls when its tab comes back into view."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@contextmanager
def holding_calls(page, pattern):
    """Keep the page's calls to matching URLs from the server until the block ends."""
    held = []
    page.route(pattern, lambda route: held.append(route))
    yield
    page.evaluate("0")  # The browser's news of a call arrives before this answer.
    for route in held:
        route.continue_()
    page.unroute(pattern)


def remove(client, name):
    client.http.delete(f"/v1/models/{quote(name, safe='')}").raise_for_status()


class ChatPanel:
    """The chat with a tiny model. Its requests are steered, so that each reply is a run of at most 100 "!"."""

    def __init__(self, page, model):
        self.steering = {"logit_bias": {"1": 100}}
        self.message = page.get_by_label("Message")
        self.log = page.get_by_role("log")
        self.replies = self.log.locator(".reply")
        self.notice = page.locator("#chat > .error")
        self._bodies = []
        page.route("**/v1/chat/completions", self._steer)
        page.get_by_label("Model to talk to").select_option(model)

    def say(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def last_sent(self):
        return [message["content"] for message in self._bodies[-1]["messages"]]

    def _steer(self, route):
        body = route.request.post_data_json
        self._bodies.append(body)
        route.continue_(post_data=body | self.steering | {"max_tokens": min(body["max_tokens"], 100)})


def operate(url, admin_key=None, api_key=None):
    with opened(url) as page:
        if admin_key:
            page.get_by_label("Admin key").fill(admin_key)
            page.keyboard.press("Enter")
        card = page.get_by_role("article", name=HYBRID)
        expect(card.get_by_role("heading")).to_have_text(HYBRID)
        card.get_by_role("button", name="Load", exact=True).press("Enter")
        expect(card.locator(".state")).to_have_text("ready")
        expect(page.locator("#nodes")).to_contain_text(HYBRID)

        card.get_by_role("button", name="Rebuild").click()
        form = page.get_by_role("dialog")
        expect(form.get_by_role("button", name="Apply")).to_be_disabled()
        form.get_by_label("Window pool, tokens").fill("120000")
        page.keyboard.press("Enter")
        expect(form.get_by_role("row", name="Window pool")).to_have_text("Window pool131,072120,000")
        form.get_by_role("button", name="Apply").click()
        expect(card).to_contain_text("120,000 free")
        expect(page.locator("#events")).to_contain_text("revision 1: 262,144 full and 120,000 window tokens")

        page.get_by_label("Model to talk to").select_option(CHAT)
        if api_key:
            page.get_by_label("API key").fill(api_key)
        page.get_by_label("Message").fill("<b>Hello</b>")
        page.keyboard.press("Enter")
        expect(page.get_by_role("log")).to_contain_text("0 of 13 from cache")
        expect(page.locator(".question")).to_have_text("<b>Hello</b>")
        expect(page.locator("#events")).to_contain_text(f"makes room for {CHAT}")
        expect(card.locator(".state")).to_have_text("unloaded")
        expect(card.locator(".pool")).to_have_text(re.compile("^Host tier0 cached"))
        expect(page.locator("#nodes")).to_contain_text("host tiers hold")

        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
