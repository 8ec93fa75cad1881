"""GGUF models from a hub, through `muntin serve` and OpenAI's client."""

import json

import openai
import pytest
from transformers import PreTrainedTokenizerFast

from tests.support import oracle
from tests.support.client import Client
from tests.support.gguf_files import write_dequantised, write_gguf, write_tiny_checkpoint
from tests.support.launcher import launched, wait_until_ready
from tests.support.mock_hub import mock_hub
from tests.support.ray_cluster import free_port

MESSAGES = [{"role": "user", "content": "the end of 1234"}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"enum": ["the end", "an end"]}}}


def test_a_tagged_model_chats_and_follows_a_grammar_with_either_tokenizer(tmp_path):
    original = write_tiny_checkpoint("llama", tmp_path / "original")
    (tmp_path / "published").mkdir()
    file = write_gguf(original, tmp_path / "published/tiny-Q4_0.gguf", "Q4_0")
    write_gguf(original, tmp_path / "published/tiny-Q8_0.gguf", "Q8_0")
    write_gguf(original, tmp_path / "published/tiny-odd.gguf", "Q4_0", metadata={"tokenizer.ggml.pre": "novel"})
    local = write_gguf(original, tmp_path / "local.gguf", "Q4_0")
    dequantised = write_dequantised(original, file, tmp_path / "dequantised")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(original)
    prompt = tokenizer.apply_chat_template(MESSAGES)["input_ids"]
    models = [
        {"name": "own", "model": "hub/tiny-GGUF:q4_0"},
        {"name": "borrowed", "model": "hub/tiny-GGUF:odd", "tokenizer": "hub/tiny"},
        {"name": "local", "model": str(local)},
        {"name": "refused", "model": "hub/tiny-GGUF:odd"},
    ]
    args = {"models": [model | {"dtype": "float32", "num_tokens": 4096} for model in models]}
    port = free_port()
    with mock_hub() as hub:
        hub.add("hub/tiny", original)
        hub.add("hub/tiny-GGUF", file.parent)
        with launched(tmp_path, args, port, HF_ENDPOINT=hub.url, HF_HUB_CACHE=str(tmp_path / "cache")) as server:
            wait_until_ready(*server)
            client = Client(port)
            chat = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0).chat.completions.create
            assert client.post("/tokenize", model="own", messages=MESSAGES)["tokens"] == prompt
            assert not [name for name in hub.downloads if name.endswith(".gguf")]
            for name in ("own", "borrowed"):
                (choice,) = client.complete(name, prompt, 5, logprobs=0)["choices"]
                oracle.check(dequantised, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
                reply = chat(model=name, messages=MESSAGES, response_format=SCHEMA, max_tokens=30)
                assert json.loads(reply.choices[0].message.content) in ("the end", "an end")
                assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("stop", len(prompt))
            with pytest.raises(openai.APIStatusError, match=r"pre-tokenizer is .*novel.*the key `tokenizer`"):
                chat(model="refused", messages=MESSAGES)

            # A file that is replaced while its model is unloaded brings its own chat template.
            assert chat(model="local", messages=MESSAGES, max_tokens=1).usage.prompt_tokens == len(prompt)
            client.post("/v1/models/unload", model="local")
            template = "{{ messages[0].content }} or {{ messages[0].content }}"
            write_gguf(original, local, "Q8_0", metadata={"tokenizer.chat_template": template})
            longer = tokenizer.apply_chat_template(MESSAGES, chat_template=template)["input_ids"]
            assert chat(model="local", messages=MESSAGES, max_tokens=1).usage.prompt_tokens == len(longer) > len(prompt)
    weights = {name for name in hub.downloads if name.endswith((".gguf", ".safetensors"))}
    assert weights == {"tiny-Q4_0.gguf", "tiny-odd.gguf"}
