"""The shipped configuration."""

from transformers import AutoTokenizer

from tests.support.api import QUESTION
from tests.support.models import GPT_NEO, SMOLLM, download
from tests.support.reciter import RECITER


def test_every_configured_model_is_listed_and_only_the_pinned_one_is_loaded(client, sdk, states_at_start):
    assert [model.id for model in sdk.models.list()] == [SMOLLM, GPT_NEO, RECITER, "exact", "agent"]
    assert sdk.models.retrieve(GPT_NEO).id == GPT_NEO
    assert states_at_start == {SMOLLM: "ready"} | dict.fromkeys([GPT_NEO, RECITER, "exact", "agent"], "unloaded")
    assert client.cache(GPT_NEO)["geometry"]["num_swa_pages"] > 0


def test_both_shipped_models_answer_on_one_device(client, sdk):
    client.load_only(SMOLLM)
    reply = sdk.chat.completions.create(model=SMOLLM, messages=QUESTION, temperature=0)
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    expected = AutoTokenizer.from_pretrained(download(SMOLLM)).apply_chat_template(QUESTION, add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(expected["input_ids"])

    story = sdk.completions.create(model=GPT_NEO, prompt="one, two, three, four,", max_tokens=3, temperature=0)
    assert (story.choices[0].text, story.choices[0].finish_reason) == (" five, six", "length")
    (device,) = client.get("/v1/cluster")["devices"]
    assert device["models"] == [SMOLLM, GPT_NEO]
