"""Bad input that only a model's deployment can judge, and generated input of every kind."""

import json
import subprocess

import pytest

from tests.support.api import GENERATING, QUESTION, requests
from tests.support.models import GPT_NEO, SMOLLM
from tests.support.ray_cluster import program
from tests.support.reciter import RECITER


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING)
def test_refusals_come_before_any_stream_starts(client, path, stream):
    def refusal(*arguments, **options):
        response = client.http.post(path, json=requests(*arguments, **options)[path] | {"stream": stream})
        return response.status_code, response.json()["error"]["message"]

    refusals = [(refusal("Hi", model="gpt-5"), (404, "no model 'gpt-5'"))]
    if path == "/v1/messages":
        refusals += [
            (refusal(" word" * 9000), (400, "prompt is too long: 9030 tokens > 8192 maximum")),
            (refusal(" word" * 100_000), (400, "prompt is too long: 100030 tokens > 8192 maximum")),
            (refusal(" word" * 500_000), (400, "tokens > 8192 maximum (counting stopped there)")),
        ]
    else:
        refusals += [
            (refusal(" word" * 9000), (400, "is 8192 tokens, but the prompt has 90")),
            (refusal(" word" * 8000, most=193), (400, "and the reply may take 193")),
            (refusal(" word" * 100_000), (400, "is 8192 tokens, but the prompt has far more")),
        ]
    for (status, message), expected in refusals:
        assert status == expected[0] and expected[1] in message


def chain(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "Invalid type"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#"}, "no text satisfies it"),
        (chain(7000), "too deep"),
        ({"properties": {f"p{i}": {} for i in range(15_000)}}, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_never_reaches_a_worker(client, schema, cause):
    before = client.model(SMOLLM)["replicas"]
    body = {
        "model": SMOLLM,
        "input": "Hi",
        "stream": True,
        "text": {"format": {"type": "json_schema", "schema": schema}},
    }
    response = client.http.post("/v1/responses", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "text.format")
    assert cause in response.json()["error"]["message"]
    assert client.model(SMOLLM)["replicas"] == before


def test_a_schema_with_a_dead_end_fails_alone(client):
    schema = {"properties": {"a": {"$ref": "#/$defs/loop"}}, "required": ["a"], "type": "object"}
    form = {"type": "json_schema", "json_schema": {"schema": schema | {"$defs": {"loop": {"$ref": "#/$defs/loop"}}}}}
    neighbour = client.stream(SMOLLM, "Once", 60).begun()
    response = client.http.post(
        "/v1/chat/completions", json={"model": SMOLLM, "messages": QUESTION, "response_format": form}
    )
    assert (response.status_code, response.json()["error"]["param"]) == (400, "response_format")
    assert len(neighbour.finish()) == 60


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": ["one", ""]}, "prompt"),
        ("/v1/completions", {"prompt": [49_152]}, "prompt"),
        ("/v1/completions", {"prompt": [[1], [-1]]}, "prompt"),
        ("/v1/completions", {"prompt": "Hi", "logit_bias": {"49152": 1}}, "logit_bias"),
        ("/v1/completions", {"prompt": "Hi", "n": 128, "logprobs": 20, "max_tokens": 8000}, "max_tokens"),
        ("/v1/chat/completions", {"messages": QUESTION, "model": GPT_NEO}, "messages"),
        ("/v1/chat/completions", {"messages": QUESTION, "reasoning_effort": "high"}, "reasoning_effort"),
        (
            "/v1/chat/completions",
            {"messages": QUESTION, "response_format": {"type": "json_object"}, "ignore_eos": True},
            "ignore_eos",
        ),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 9000}, "input"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ],
    ids=str,
)
def test_what_this_model_cannot_take_is_named(client, path, body, field):
    response = client.http.post(path, json={"model": SMOLLM} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 5000])
def test_a_body_that_is_no_json_object_is_a_400(client, content):
    assert client.http.post("/v1/completions", content=content).status_code == 400


@pytest.mark.parametrize(
    "header",
    [
        {"x-forwarded-for": "127.0.0.1"},
        {"origin": "http://elsewhere.example"},
        {"host": "rebound.example"},
        {"host": "["},
    ],
)
def test_without_an_admin_key_control_routes_refuse_proxies_and_foreign_pages(client, header):
    assert client.http.get("/v1/cluster", headers=header).status_code == 403
    assert client.http.post("/v1/models/unload", json={"model": GPT_NEO}, headers=header).status_code == 403
    assert client.http.get("/health", headers=header).status_code == 200


def test_without_api_keys_a_foreign_page_cannot_make_a_model_load(client):
    body, header = {"model": GPT_NEO, "prompt": "Hi"}, {"origin": "http://elsewhere.example"}
    assert client.http.post("/v1/completions", json=body, headers=header).status_code == 403


@pytest.mark.parametrize("examples", [pytest.param(4, id="a sample"), pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.timeout(1200)
def test_generated_requests_get_no_5xx_and_replies_match_the_document(client, tmp_path, examples):
    """Left to itself, schemathesis would never hit a model's name, and so never get past the gateway."""
    document = client.get("/openapi.json")
    for schema in document["components"]["schemas"].values():
        if "additionalProperties" in schema and "model" in schema["properties"]:  # a request's body
            schema["properties"]["model"] = {"enum": [RECITER]}
            for name in {"max_tokens", "max_output_tokens", "max_completion_tokens"} & schema["properties"].keys():
                schema["properties"][name] = {"type": "integer", "minimum": 1, "maximum": 20}
                schema["required"] += [name] * (name not in schema["required"])
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    scope = ["--phases=coverage,fuzzing"] if examples > 4 else ["--phases=fuzzing", "--include-tag=inference"]
    scope += ["--exclude-name-regex=^(POST|PUT|DELETE) /v1/(config|models|models/.name.)$"]  # It keeps its models.
    options = [f"--url={client.url}", f"--checks={checks}", f"--max-examples={examples}", "--seed=1", *scope]
    command = [
        program("schemathesis"),
        "run",
        "openapi.json",
        *options,
        "--suppress-health-check=all",
        "--request-timeout=120",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout[-6000:])
    assert done.returncode == 0
