"""Tokenizers with each family's markers, and a reply as that family's published chat template writes it."""

import json
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# ruff: noqa: RUF001 (DeepSeek's bars are full-width)
REASONING = "Which city?"
TEXT = "One moment."
CALLS = [("weather", {"city": 'Zü"rich } </tool_call>', "days": [1, 2]}), ("clock", {})]
_FIRST = json.dumps(CALLS[0][1], ensure_ascii=False)

SHOW_EVERYTHING = (
    "{% for message in messages %}{{ message | tojson }}{{ message.content }}{% endfor %}"
    "{{ tools | tojson }}{% if add_generation_prompt %}<reply>{% endif %}"
)


@dataclass(frozen=True)
class Family:
    """A family's markers, one reply in its format, and what its parser should find in that reply."""

    template: str | None  # the markers by which its parser is detected
    special: str  # special tokens, separated by spaces
    added: str  # tokens that are not marked special
    reply: str
    reasoning: str = REASONING
    text: str = TEXT
    calls: int = 2


_HERMES = (
    f'{TEXT}\n<tool_call>\n{{"name": "weather", "arguments": {_FIRST}}}\n</tool_call>\n'
    '<tool_call>\n{"arguments": {}, "name": "clock"}\n</tool_call>'
)
_LIST = f'[{{"name": "weather", "arguments": {_FIRST}, "id": "a1b2c3d4e"}}, {{"name": "clock", "arguments": {{}}}}]'

FAMILIES = {
    "qwen3": Family(
        "<think> <tool_call> tool_calls",
        "",
        "<think> </think> <tool_call> </tool_call>",
        f"<think>\n{REASONING}\n</think>\n\n{_HERMES}",
    ),
    "qwen3.5": Family(
        "<think> <tool_call> <function= <parameter=",
        "",
        "<think> </think> <tool_call> </tool_call>",
        f"<think>\n{REASONING}\n</think>\n\n{TEXT}\n\n<tool_call>\n<function=weather>\n"
        f"<parameter=city>\n{CALLS[0][1]['city']}\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "no tools": Family("", "", "", _HERMES, reasoning=""),
    "smollm2": Family("SmolLM", "", "", f"{TEXT}<tool_call>{_LIST}</tool_call>", reasoning=""),
    "llama3": Family(
        'ipython "parameters"',
        "<|python_tag|> <|eom_id|>",
        "",
        f'<|python_tag|>{{"name": "weather", "parameters": {_FIRST}}}; {{"name": "clock", "parameters": {{}}}}',
        reasoning="",
        text="",
    ),
    "mistral": Family("[TOOL_CALLS]", "[TOOL_CALLS]", "", f"[TOOL_CALLS] {_LIST}", reasoning="", text=""),
    "ministral3": Family(
        "[TOOL_CALLS] [ARGS] [THINK]",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "",
        f"[THINK]{REASONING}[/THINK]{TEXT}[TOOL_CALLS]weather[ARGS]{_FIRST}[TOOL_CALLS]clock[ARGS]{{}}",
    ),
    "granite3": Family(
        "<|tool_call|> <think>",
        "<|tool_call|>",
        "",
        f"<think>{REASONING}</think><response>{TEXT}</response><|tool_call|>{_LIST}",
    ),
    "gemma4": Family(
        "<|tool_call>",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        "",
        f'<|channel>thought\n{REASONING}\n<channel|>{TEXT}<|tool_call>call:weather{{city:<|"|>{CALLS[0][1]["city"]}<|"|>,'
        "days:[1,2]}<tool_call|><|tool_call>call:clock{}<tool_call|>",
    ),
    "gpt-oss": Family(
        "<|channel|>",
        "<|channel|> <|message|> <|end|> <|start|> <|constrain|> <|call|> <|return|>",
        "",
        f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant<|channel|>commentary<|message|>{TEXT}<|end|>"
        f"<|start|>assistant to=functions.weather<|channel|>commentary <|constrain|>json<|message|>{_FIRST}",
        calls=1,
    ),
    "deepseek-v4": Family(
        None,
        "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜>",
        "<｜User｜> <｜Assistant｜> ｜DSML｜ <think> </think>",
        f'{REASONING}</think>{TEXT}\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="weather">\n'
        f'<｜DSML｜parameter name="city" string="true">{CALLS[0][1]["city"]}</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1, 2]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="clock">\n\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
    ),
}


def write_tokenizer(folder, template, special=(), added=(), pieces=(), **options):
    """Write a tokenizer with one token for each byte.

    A model can also write each of `pieces` as one token, which encoding never gives.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    unprintable = iter(alphabet[188:])
    spelling = [chr(byte) if chr(byte) in alphabet else next(unprintable) for byte in range(256)]
    symbols = ["<end>", *spelling, *("".join(spelling[byte] for byte in piece) for piece in pieces)]
    assert len(set(symbols)) == len(symbols)
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<end>", "<reply>", *special])
    backend.add_tokens([AddedToken(text, special=False, normalized=False) for text in added])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template, **options)
    wrapped.save_pretrained(folder)
    return wrapped


def write_family(name, folder, pieces=()):
    family = FAMILIES[name]
    template = None if family.template is None else f"{{# {family.template} #}}{SHOW_EVERYTHING}"
    write_tokenizer(folder, template, family.special.split(), family.added.split(), pieces)
    return folder
