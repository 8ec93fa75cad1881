"""Tool and reasoning parsers, one for each format in which model families write reasoning and tool calls.

One class here does the work of both a tool parser and a reasoning parser in vLLM. It also writes the grammar that
forces its format, and adapts earlier calls to the chat template. No flag selects a parser: `detect_parser` does.

`base.py` has the interface, `scanner.py` the streaming primitives, `lark.py` the grammar writer, and `history.py` the
rewrites of earlier messages. `xml_values.py` and `xml_grammar.py` type and constrain the parameters of Qwen's XML
calls. The other modules hold the parsers.
"""

from collections.abc import Collection

from cluster.serving.parsers import deepseek, gemma, granite, harmony, instructed, json_calls, mistral, qwen3_coder
from cluster.serving.parsers.base import ReasoningMarkers, ReplyParser

_REASONING_MARKERS = (
    ReasoningMarkers("<think>", "</think>"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
    ReasoningMarkers("Here is my thought process:", "Here is my response:"),  # Granite 3.2
)


def detect_parser(template: str, added_tokens: Collection[str]) -> ReplyParser:
    """Return the parser for a model, chosen by the markers in its chat template.

    The model's family would not do, since a fine-tuned model may have changed the template.
    """
    if deepseek.DSML in template or (not template and deepseek.DSML in added_tokens and deepseek.USER in added_tokens):
        return deepseek.DeepSeekParser(has_template=bool(template))
    if harmony.CHANNEL in template:
        return harmony.HarmonyParser()
    if gemma.GemmaParser.opening in template:
        return gemma.GemmaParser(template)

    reasoning_markers = _reasoning_markers_in(template)
    if mistral.MistralParser.opening in template:
        if "[ARGS]" in template:
            return mistral.NamedMistralParser(reasoning_markers, template)
        return mistral.MistralParser(reasoning_markers, template)
    if granite.GraniteParser.opening in template:
        return granite.GraniteParser(reasoning_markers, template)
    if all(tag in template for tag in qwen3_coder.TEMPLATE_TAGS):
        return qwen3_coder.Qwen3CoderParser(reasoning_markers)
    if json_calls.HermesParser.opening in template and "tool_calls" in template and "<function=" not in template:
        return json_calls.HermesParser(reasoning_markers)
    if "ipython" in template and '"parameters"' in template:
        return json_calls.LlamaParser(reasoning_markers)
    if "SmolLM" in template:
        return instructed.SmolLMParser(reasoning_markers)
    return instructed.InstructedParser(reasoning_markers)


def _reasoning_markers_in(template: str) -> ReasoningMarkers | None:
    for markers in _REASONING_MARKERS:
        if markers.opening in template or markers.closing in template:
            return markers
    return None
