"""vLLM's fields for structured output: `structured_outputs`, and the older `guided_json`, `guided_regex` and so on."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints
from pydantic_core import from_json

from cluster.errors import invalid
from cluster.http.protocols.fields import Object
from cluster.http.protocols.unsupported import unless_empty
from cluster.http.tolerance import TolerantObject
from cluster.serving import limits
from cluster.serving.messages import Constraint


def _parse_if_text(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


Schema = Annotated[Object, BeforeValidator(_parse_if_text)]
GrammarText = Annotated[str, StringConstraints(min_length=1, max_length=limits.GRAMMAR_CHARACTERS)]
Choices = Annotated[
    list[Annotated[str, StringConstraints(max_length=limits.GRAMMAR_CHARACTERS)]],
    Field(min_length=1, max_length=limits.ANSWER_CHOICES, fail_fast=True),
]


class StructuredOutputs(TolerantObject):
    """What the answer must match. Give one of these."""

    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: GrammarText | None = None
    choice: Choices | None = None
    grammar: GrammarText | None = None

    unsupported = unless_empty("structural_tag whitespace_pattern disable_additional_properties")


class ConstraintFields(TolerantObject):
    """The fields of a body that constrain its answer."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: GrammarText | None = None
    guided_choice: Choices | None = None
    guided_grammar: GrammarText | None = None

    def constraint(self, format_field: str, has_format: bool) -> Constraint | None:
        """Return the constraint that these fields ask for, if any. More than one is refused.

        `format_field` names the protocol's own field for a format, which counts as one if `has_format`.
        """
        outputs = self.structured_outputs or StructuredOutputs()
        any_object = {"type": "object"} if outputs.json_object else None
        candidates = [
            Constraint("json", outputs.json_schema, "structured_outputs.json"),
            Constraint("json", any_object, "structured_outputs.json_object"),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("grammar", outputs.grammar, "structured_outputs.grammar"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
        ]
        given = [constraint for constraint in candidates if constraint.value is not None]
        names = [constraint.field for constraint in given]
        if has_format:
            names.append(format_field)
        if len(names) > 1:
            raise invalid(names[0], f"{names[0]} does not go with {names[1]}; an answer has one constraint.")
        if self.structured_outputs and not names:
            raise invalid("structured_outputs", "structured_outputs needs json, json_object, regex, choice or grammar.")
        return given[0] if given else None
