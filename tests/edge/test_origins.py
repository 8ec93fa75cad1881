"""Which pages may call which routes."""

import pytest
from starlette.testclient import TestClient

from cluster.cli import flags, targets
from cluster.config import ConfigError, parse
from cluster.http import openapi
from tests.support.api import operations_of, requests
from tests.support.gateway import Handle, gateway

PAGE, CHAT = "https://chat.example.com", "/v1/chat/completions"


def preflight(http, path, method="POST"):
    asked = {"access-control-request-method": method, "access-control-request-headers": "authorization, x-stainless-os"}
    return http.options(path, headers={"origin": PAGE} | asked)


def is_allowed(response):
    return response.headers.get("access-control-allow-origin") in ("*", PAGE)


@pytest.mark.parametrize(
    ("keys", "origins", "allowed"),
    [
        ("", None, False),
        ("key", None, True),
        ("", ["*"], True),
        ("", [PAGE], True),
        ("key", [PAGE], True),
        ("key", [], False),
        ("key", ["https://example.com", "http://chat.example.com"], False),
    ],
)
def test_the_keys_and_allowed_origins_decide_both_the_preflight_and_the_call(monkeypatch, keys, origins, allowed):
    monkeypatch.setenv("MUNTIN_API_KEYS", keys)
    with TestClient(gateway(Handle(), allowed_origins=origins), headers={"x-api-key": "key"}) as http:
        asked = preflight(http, CHAT)
        called = http.post(CHAT, json=requests("Hi", "m")[CHAT], headers={"origin": PAGE})
        assert (asked.status_code, called.status_code) == ((200, 200) if allowed else (400, 403))
        assert is_allowed(asked) == is_allowed(called) == allowed
        assert http.post(CHAT, json=requests("Hi", "m")[CHAT]).status_code == 200


def test_only_inference_routes_open_to_a_page_and_it_can_read_their_refusals(monkeypatch):
    monkeypatch.setenv("MUNTIN_API_KEYS", "key")
    monkeypatch.setenv("MUNTIN_ADMIN_KEY", "admin")
    with TestClient(gateway(Handle())) as http:
        for method, path, operation in operations_of(openapi.document()):
            responses = [preflight(http, path, method.upper()), http.request(method, path, headers={"origin": PAGE})]
            assert [is_allowed(each) for each in responses] == [operation["tags"] == ["inference"]] * 2, (method, path)
        assert not is_allowed(preflight(http, "/v1/models/load", "GET"))
        assert not is_allowed(preflight(http, "/dashboard/data", "GET"))


def test_an_origin_is_read_as_people_type_it():
    flag = "HTTPS://Chat.Example.com/, https://a.example:443,http://[::1]:3000,app://obsidian.md"
    expected = (PAGE, "https://a.example", "http://[::1]:3000", "app://obsidian.md")
    line = flags.parse(["some/model", "--allowed-origins", flag])
    assert targets.config_for(line).config.allowed_origins == expected


@pytest.mark.parametrize("wrong", ["chat.example.com", f"{PAGE}/app", "https://*.example.com", "null", True, [5]])
def test_what_is_no_origin_is_refused_with_an_example(wrong):
    with pytest.raises(ConfigError, match=r"allowed_origins is .* such as https://chat\.example\.com"):
        parse({"models": [{"model": "m"}], "allowed_origins": wrong})
