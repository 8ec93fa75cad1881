"""vLLM's ways to constrain an answer: `structured_outputs`, and the older `guided_json` and its kin."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints
from pydantic_core import from_json

from cluster.errors import invalid
from cluster.http.protocols.fields import Object
from cluster.http.protocols.unsupported import unless_empty
from cluster.http.tolerance import Tolerant
from cluster.serving import limits
from cluster.serving.messages import Constraint


def _parsed(value: Any) -> Any:
    return from_json(value) if isinstance(value, str) else value


Schema = Annotated[Object, BeforeValidator(_parsed)]
Source = Annotated[str, StringConstraints(min_length=1, max_length=limits.GRAMMAR_CHARACTERS)]
Choices = Annotated[
    list[Annotated[str, StringConstraints(max_length=limits.GRAMMAR_CHARACTERS)]],
    Field(min_length=1, max_length=limits.ANSWER_CHOICES, fail_fast=True),
]


class StructuredOutputs(Tolerant):
    json_schema: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = None

    unsupported = unless_empty("structural_tag whitespace_pattern disable_additional_properties")


class Constrainable(Tolerant):
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None

    def constraint(self, format_field: str, has_format: bool) -> Constraint | None:
        """The one that these fields ask for. It excludes the protocol's own format."""
        outputs = self.structured_outputs or StructuredOutputs()
        possible = [
            Constraint("json", outputs.json_schema, "structured_outputs.json"),
            Constraint("json", {"type": "object"} if outputs.json_object else None, "structured_outputs.json_object"),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("grammar", outputs.grammar, "structured_outputs.grammar"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
        ]
        given = [constraint for constraint in possible if constraint.value is not None]
        if len(names := [constraint.field for constraint in given] + [format_field] * has_format) > 1:
            raise invalid(names[0], f"{names[0]} does not go with {names[1]}; an answer has one constraint.")
        if self.structured_outputs and not names:
            raise invalid("structured_outputs", "structured_outputs needs json, json_object, regex, choice or grammar.")
        return given[0] if given else None
