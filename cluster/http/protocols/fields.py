"""What the protocols' request bodies have in common."""

import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, StringConstraints
from pydantic_core import from_json

from cluster.errors import ApiError, invalid
from cluster.http.protocols.unsupported import IN_A_GENERATION, IN_A_PROMPT, unless_empty
from cluster.http.tolerance import Tolerant
from cluster.serving import limits
from cluster.serving.messages import Generation, Json, Prompt, Reasoning, Tool, Toolbox
from workers.messages import Sampling

FILL_THE_CONTEXT = -1
"""As the most tokens of a reply, on OpenAI's routes."""

_MOST_TOKENS = 2**31 - 1


def _within_limits(value: Json) -> Json:
    compact = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    if len(compact.encode()) > limits.SCHEMA_BYTES:
        raise ValueError(f"it is over the limit of {limits.SCHEMA_BYTES} bytes")
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, dict | list)]
    if level:
        raise ValueError(f"it is nested deeper than the limit of {limits.NESTING} levels")
    return value


def _not_zero(most_tokens: int) -> int:
    if most_tokens == 0:
        raise ValueError(f"it must be at least 1, or {FILL_THE_CONTEXT} to fill the context")
    return most_tokens


Object = Annotated[Json, AfterValidator(_within_limits)]
Stop = Annotated[str, StringConstraints(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS, fail_fast=True)]
Tokens = Annotated[list[int], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
MaxTokens = Annotated[int, Field(ge=FILL_THE_CONTEXT, lt=2**31), AfterValidator(_not_zero)]
TopCount = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
ToolName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

MANY = Field(max_length=limits.MESSAGES, fail_fast=True)
TOOLS = Field(max_length=limits.TOOLS, fail_fast=True)


class ModelBody(Tolerant):
    model: str

    unsupported = IN_A_PROMPT

    names: ClassVar[dict[str, str]] = {}
    """This protocol's names for the fields that a deployment can blame, where they are not those of a chat."""

    def in_own_words(self, error: ApiError) -> ApiError:
        """A deployment's refusal, as this protocol would put it."""
        return replace(error, field=self.names.get(error.field or "", error.field))


class GenerationBody(ModelBody):
    """The sampling fields have the names that `Sampling` gives them. One that is absent takes the model's default."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # 0 and -1 both mean all
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    stream: bool = False
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=1024)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    stop_token_ids: Annotated[Tokens, Field(max_length=limits.STOP_TOKENS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    unsupported = IN_A_GENERATION

    @abstractmethod
    def generation(self, tenant: str) -> Generation: ...

    def _generation(self, tenant: str, prompts: Sequence[Prompt], max_tokens: int | None) -> Generation:
        """What the fields of this class ask for. A protocol adds its own."""
        return Generation(
            prompts,
            max_tokens=_MOST_TOKENS if max_tokens == FILL_THE_CONTEXT else max_tokens,
            cap_max_tokens=max_tokens == FILL_THE_CONTEXT,
            sampling=self._sampling(),
            ignore_eos=self.ignore_eos,
            cache_salt=f"{tenant}/{self.cache_salt}",  # a tenant's name has no slash, so no salt leads to another's
            stream=self.stream,
            min_tokens=self.min_tokens,
            stop_token_ids=frozenset(self.stop_token_ids),
            include_stop=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _sampling(self) -> Json:
        return self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)


_SAMPLING_FIELDS = GenerationBody.model_fields.keys() & {field.name for field in fields(Sampling)}


class Function(Tolerant):
    name: ToolName
    description: str = ""
    parameters: Object = {"type": "object", "properties": {}}
    strict: bool = False

    unsupported = unless_empty("input_schema")

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def toolbox(tools: list[Tool], mode: str, only: list[str] | None, parallel: bool) -> Toolbox:
    """`mode` is auto, none or required."""
    if len(tools) > limits.TOOLS:
        raise invalid("tools", f"tools has more than the limit of {limits.TOOLS}, with those in namespaces.")
    names = Counter(tool.name for tool in tools)
    if twice := [name for name, count in names.items() if count > 1]:
        raise invalid("tools", f"tools has more than one tool named {twice[0]}.")
    if wrong := [tool.name for tool in tools if tool.parameters.get("type", "object") != "object"]:
        raise invalid("tools", f"In tools, the parameters of {wrong[0]} must have the type object.")
    if unknown := [name for name in only or () if name not in names]:
        raise invalid("tool_choice", f"tool_choice names {unknown[0]}, which is not among the tools.")
    if mode == "required" and not tools:
        raise invalid("tool_choice", "tool_choice requires a call, but there are no tools.")
    if mode == "none":
        return Toolbox()
    return Toolbox(tuple(tools), mode == "required", None if only is None else frozenset(only), parallel)


def reasoning(effort: Effort | None) -> Reasoning:
    return Reasoning(effort, required=effort is not None)


def arguments_of(text: str) -> Json | str:
    """A model may write arguments that are no JSON object, and an agent then sends them back as they were."""
    try:
        value = from_json(text or "{}")
        json.dumps(value, allow_nan=False)  # 1e999 is JSON, but what it parses to is not
    except ValueError:
        return text
    return value if isinstance(value, dict) else text


def joined(content: str | list[Any]) -> str:
    """The text of a message whose content may come in parts."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
