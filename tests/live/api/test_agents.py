"""The bodies that coding agents send, and a page in a browser.

Claude Code's are written from its public gateway protocol, and Codex CLI's from what version 0.177 sends.
"""

import secrets
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import sync_playwright

from tests.support import agent, dashboard
from tests.support.agent import AGENT
from tests.support.api import CITY
from tests.support.models import SMOLLM

CACHED = {"cache_control": {"type": "ephemeral"}}

both_ways = pytest.mark.parametrize("stream", [False, True])


def as_claude_code(claude, model, messages, **fields):
    """The reply, and the names of what was ignored."""
    system = [
        {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.300; cch={secrets.token_hex(3)};"},
        {"type": "text", "text": "You are a coding agent. " * 60} | CACHED,
    ]
    with claude.beta.messages.stream(
        model=model,
        system=system,
        messages=messages,
        max_tokens=32_000 if model == SMOLLM else 128_000,
        betas=["context-management-2025-06-27", "interleaved-thinking-2025-05-14"],
        metadata={"user_id": "a-device"},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        extra_body={"temperature": 0},
        **fields,
    ) as events:
        return events.get_final_message(), events.response.headers["x-muntin-ignored"].split(", ")


def test_claude_code_finishes_a_tool_loop(claude):
    tools = [{"name": "weather", "input_schema": CITY, "defer_loading": True, "eager_input_streaming": True}]
    question = [{"role": "user", "content": [{"type": "text", "text": "The weather?"} | CACHED]}]
    first, ignored = as_claude_code(claude, AGENT, question, tools=tools)
    thought, call = first.content
    assert (thought.thinking, call.input, first.stop_reason) == (agent.THOUGHT, {"city": "Oslo"}, "tool_use")
    assert {"context_management", "thinking.display", "system.x-anthropic-billing-header"} <= set(ignored)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sleet"}]}
    history = [
        *question,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "<system-reminder>Go on.</system-reminder>"}]},
        {"role": "system", "content": [{"type": "text", "text": "Be brief."} | CACHED]},
    ]
    second, _ = as_claude_code(claude, AGENT, history, tools=tools)
    assert (second.content[0].text, second.stop_reason) == (agent.ANSWER, "end_turn")


def test_claude_codes_prompt_stays_cached_although_its_billing_line_changes(claude):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    _, again = (as_claude_code(claude, SMOLLM, question, stop_sequences=[" "])[0].usage for _ in range(2))
    assert again.cache_read_input_tokens > 350 and again.input_tokens <= 16


def as_codex(sdk, stream, items):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /(.|\\n)*/'}
    create_goal = {"type": "function", "name": "create_goal", "strict": False, "parameters": {"type": "object"}}
    body = {
        "model": AGENT,
        "input": items,
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": grammar},
            {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [create_goal]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"client_metadata": {"turn_id": "1"}},
    }
    if not stream:
        return sdk.responses.create(**body)
    *events, last = sdk.responses.create(**body, stream=True)
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.response.output
    typed = "".join(event.delta for event in events if event.type == "response.custom_tool_call_input.delta")
    assert typed == getattr(last.response.output[-1], "input", "")
    return last.response


@both_ways
@pytest.mark.parametrize(
    ("request_word", "expected"),
    [
        ("patch", {"type": "custom_tool_call", "name": "apply_patch", "input": agent.PATCH}),
        ("goal", {"type": "function_call", "namespace": "goals", "name": "create_goal"}),
    ],
)
def test_codex_gets_calls_of_custom_and_namespaced_tools_as_such(sdk, stream, request_word, expected):
    question = [{"type": "message", "id": "msg_1", "role": "user", "content": request_word}]
    thought, call = as_codex(sdk, stream, question).output
    assert expected.items() <= call.model_dump().items()
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "sleet"}
    assert as_codex(sdk, stream, [*question, thought, call, result]).output_text == agent.ANSWER


FETCH = """async ([url, body]) => {
    const options = {method: "POST", headers: {"content-type": "application/json"}, body: JSON.stringify(body)};
    try {
        const response = await fetch(url, options);
        return [response.status, response.headers.get("x-muntin-ignored")];
    } catch { return "blocked"; }
}"""


@contextmanager
def site(folder, port):
    with ThreadingHTTPServer(("127.0.0.1", port), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.skipif(not dashboard.BROWSER, reason="chromium is not installed")
def test_a_page_of_an_allowed_origin_may_generate_but_not_control(client, allowed_origin, tmp_path):
    generate = [f"{client.url}/v1/completions", {"model": SMOLLM, "prompt": "Hi", "max_tokens": 1, "user": "ann"}]
    control = [f"{client.url}/v1/models/load", {"model": SMOLLM}]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=dashboard.BROWSER, args=dashboard.QUIET).new_page()
        for port, expected in ((int(allowed_origin.rpartition(":")[2]), [200, "user"]), (0, "blocked")):
            with site(tmp_path, port) as origin:
                page.goto(origin)
                assert [page.evaluate(FETCH, call) for call in (generate, control)] == [expected, "blocked"]
