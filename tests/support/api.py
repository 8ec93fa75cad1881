"""What the tests of the protocols ask for."""

import json

from tests.support.models import SMOLLM

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Paris"]}}, "required": ["city"]}
FUNCTIONS = [
    {"name": "weather", "description": "The weather in a city", "parameters": CITY},
    {"name": "clock", "parameters": {"type": "object", "properties": {}}},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def requests(text, model=SMOLLM, most=4):
    """The same request for each route that generates."""
    messages = [{"role": "user", "content": text}]
    return {
        "/v1/completions": {"model": model, "prompt": text, "max_tokens": most},
        "/v1/chat/completions": {"model": model, "messages": messages, "max_tokens": most},
        "/v1/responses": {"model": model, "input": text, "max_output_tokens": most},
        "/v1/messages": {"model": model, "messages": messages, "max_tokens": most},
    }


GENERATING = list(requests(""))


def raw_request(path, body):
    data = json.dumps(body)
    head = f"Host: localhost\r\nConnection: close\r\nContent-Length: {len(data)}"
    return f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{data}".encode()


def operations_of(document):
    return [(method, path, each) for path, listed in document["paths"].items() for method, each in listed.items()]


def check_keys(http, document, api_key, admin_key):
    """Every documented route refuses a missing or wrong key, in its protocol's shape, before it reads the body."""
    for method, path, operation in operations_of(document):
        right = {"inference": api_key, "control": admin_key, "open": None}[operation["tags"][0]]
        for key in (None, "", "wrong", api_key[:-1], api_key + "x", api_key, admin_key):
            for headers in (
                ({"authorization": f"Bearer {key}".strip()}, {"x-api-key": key}) if key is not None else [{}]
            ):
                if right and key != right:
                    response = http.request(method, path, headers=headers, content="{")
                    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer"), (path, key)
                    kind = "authentication_error" if "messages" in path else "invalid_request_error"
                    assert response.json()["error"]["type"] == kind
                else:
                    assert http.request(method, path, headers=headers, content="{").status_code not in (401, 403)
