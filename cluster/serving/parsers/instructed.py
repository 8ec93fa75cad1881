"""Parsers for models whose chat templates know nothing of tools.

The system message lists the tools, and tells the model in which format to call them.
"""

from collections.abc import Iterable, Sequence

from cluster.serving.messages import ConversationMessage, Tool
from cluster.serving.parsers.base import CallPunctuation
from cluster.serving.parsers.history import as_json, calls_as_list, calls_as_text, results_in_tags, with_instructions
from cluster.serving.parsers.json_calls import HermesParser

# SmolLM2 was trained on this very text, spaces and all. It is from the model card of
# HuggingFaceTB/SmolLM2-1.7B-Instruct (Hugging Face, Apache License 2.0).
_SMOLLM_PROMPT = (
    "You are an expert in composing functions. You are given a question and a set of possible functions. \n"
    "Based on the question, you will need to make one or more function/tool calls to achieve the purpose. \n"
    "If none of the functions can be used, point it out and refuse to answer. \n"
    "If the given question lacks the parameters required by the function, also point it out.\n\n"
    "You have access to the following tools:\n<tools>TOOLS</tools>\n\n"
    "The output MUST strictly adhere to the following format, and NO other text MUST be included.\n"
    "The example format is as follows. Please make sure the parameter type is correct. "
    "If no function call is needed, please make the tool calls an empty list '[]'.\n"
    '<tool_call>[\n{"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},\n'
    "... (more tool calls as required)\n]</tool_call>"
)


class InstructedParser(HermesParser):
    """The fallback parser, which asks the model to write its calls in the Hermes format."""

    def adapt_history(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        shown = calls_as_text(messages, self.write_results)
        if tools:
            shown = with_instructions(shown, self.instructions(tools))
        return shown, ()

    def instructions(self, tools: Sequence[Tool]) -> str:
        """Return the text for the system message that lists the tools and explains how to call them."""
        listed = "\n".join(as_json(tool.as_function()["function"]) for tool in tools)
        example = f'{self.opening}\n{{"name": "TOOL", "arguments": {{"PARAMETER": "VALUE"}}}}\n{self.closing}'
        return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"

    def write_results(self, results: Iterable[ConversationMessage]) -> str:
        """Return the text of the user message that carries these tool results."""
        return results_in_tags(results)


class SmolLMParser(InstructedParser):
    """Parses SmolLM2, which writes all its calls in one list."""

    punctuation = CallPunctuation(before="[", between=", ", after=f"]{HermesParser.closing}")

    def adapt_history(
        self, messages: list[ConversationMessage], tools: Sequence[Tool]
    ) -> tuple[list[ConversationMessage], Sequence[Tool]]:
        shown = [calls_as_list(message, self.opening, self.closing) for message in messages]
        return super().adapt_history(shown, tools)

    def instructions(self, tools: Sequence[Tool]) -> str:
        return _SMOLLM_PROMPT.replace("TOOLS", as_json([tool.as_function() for tool in tools]))

    def write_results(self, results: Iterable[ConversationMessage]) -> str:
        """Write the results as plain sentences, since SmolLM2's tool prompt has no format for them.

        Given results in tags, the model copies the tags or repeats its calls.
        """
        lines = "\n".join(f"{result.name or 'A tool'} returned: {result.content}" for result in results)
        return f"{lines}\n\nUse this to answer me in a plain sentence."
