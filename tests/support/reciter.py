"""A real model that always gives one reply, since no model small enough for tests reasons or calls tools unasked.

Its layers add nothing, so each token decides the next.
"""

from itertools import pairwise

import torch
import transformers

from tests.support.parsers import write_tokenizer

RECITER = "reciter"
THOUGHT, TEXT = "Which city?", "Café 😀 opens."
CALLS = [("weather", {"city": "Oslo"}), ("clock", {})]

FIRST_PIECE = 257
"""The end token and one token for each byte come first."""

_PIECES = [
    b"<think>\nWhich",
    b" city?\n</thi",
    b"nk>\n\n",
    b"Caf\xc3",
    b"\xa9 \xf0\x9f",
    b"\x98\x80 op",
    b"ens.\n<tool_",
    b'call>\n{"name": "weather", "arguments": {"ci',
    b'ty": "Oslo"}}\n</tool_call>',
    b'\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
]
_TEMPLATE = (
    "{# <tool_call> #}{{ tools | tojson }}{% for message in messages %}"
    "{{ message.role }}: {{ message.reasoning_content }} {{ message.content }} {{ message.tool_calls | default([]) }}"
    "{% endfor %}{% if add_generation_prompt %}<reply>{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def write_reciter(folder):
    tokenizer = write_tokenizer(folder, _TEMPLATE, pieces=_PIECES)
    script = [tokenizer.convert_tokens_to_ids("<reply>"), *range(FIRST_PIECE, FIRST_PIECE + len(_PIECES))]
    return write_chain(folder, len(tokenizer), [*pairwise(script), (1 + ord(">"), script[4])], context=4096)


def write_chain(folder, vocabulary, steps, context):
    """The weights of a model that follows the first token of each step with its second, and any other with the end."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=vocabulary, eos_token_id=0, max_position_embeddings=context)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0], head[0, 0] = 1, 10
        for state, (token, following) in enumerate(steps, start=1):
            embedding[token, 0], embedding[token, state], head[following, state] = 0, 1, 10
    model.save_pretrained(folder)
    return folder
