"""The formats in which model families write reasoning and tool calls."""

from collections.abc import Collection

from cluster.serving.parsers import deepseek, gemma, granite, harmony, instructed, json_calls, mistral
from cluster.serving.parsers.base import ReplyParser

_THOUGHTS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)


def recognise(template: str, added_tokens: Collection[str]) -> ReplyParser:
    """By the markers in its chat template, which a fine-tuned model may have changed, rather than by its family."""
    if deepseek.DSML in template or (not template and deepseek.DSML in added_tokens and deepseek.USER in added_tokens):
        return deepseek.DeepSeek(bool(template))
    if harmony.CHANNEL in template:
        return harmony.Harmony()
    if gemma.Gemma.opening in template:
        return gemma.Gemma(template)
    thought = next((pair for pair in _THOUGHTS if any(marker in template for marker in pair)), None)
    if mistral.Mistral.opening in template:
        return (mistral.NamedMistral if "[ARGS]" in template else mistral.Mistral)(thought, template)
    if granite.Granite.opening in template:
        return granite.Granite(thought, template)
    if json_calls.Hermes.opening in template and "tool_calls" in template and "<function=" not in template:
        return json_calls.Hermes(thought)
    if "ipython" in template and '"parameters"' in template:
        return json_calls.Llama(thought)
    return instructed.SmolLM(thought) if "SmolLM" in template else instructed.Instructed(thought)
