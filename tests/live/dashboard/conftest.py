import pytest
from playwright.sync_api import expect

from tests.support import dashboard
from tests.support.dashboard import PINNED


@pytest.fixture(scope="package")
def browser():
    if not dashboard.BROWSER:
        pytest.skip("chromium is not on PATH")
    with dashboard.chromium() as browser:
        yield browser


@pytest.fixture
def args(tiny):
    """One device, with room for a pinned model and one of two others. The pinned one asks for a second replica."""
    pinned = {"name": PINNED, "model": str(tiny("gemma3")), "pinned": True, "replicas": 2}
    pinned |= {"max_model_len": 512, "num_tokens": 4096, "max_running_requests": 4}
    return dashboard.crowded(tiny, beside=[pinned])


@pytest.fixture
def client(browser, ray, args):
    return ray.deploy(args)


@pytest.fixture
def page(browser, client):
    with dashboard.tab(browser, client.url, calls_may_fail=True) as page:
        expect(page.locator("#connection")).to_have_text("live")
        yield page
