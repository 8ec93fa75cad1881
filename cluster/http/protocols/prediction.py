"""OpenAI's `prediction`: a text that the reply is expected to repeat, from which speculation takes drafts."""

from typing import Annotated, Any, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from cluster.http.protocols.fields import MESSAGE_LIST, TextPart
from cluster.http.tolerance import TolerantObject
from cluster.serving import limits


class Prediction(TolerantObject):
    """What the client expects the reply to be. It can make the reply faster, and never changes its text."""

    type: Literal["content"] = "content"
    content: str | Annotated[list[TextPart], MESSAGE_LIST]

    def text(self) -> str:
        """Return as much of the text as is read. It is only a hint, so a longer one is cut rather than refused."""
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return text[: limits.PREDICTION_CHARACTERS]


MALFORMED = Prediction(content="")
"""Stands for a prediction that cannot be read. It is named as ignored, since the reply is the same without it."""


def _read_or_ignore(value: Any, read: ValidatorFunctionWrapHandler) -> Any:
    try:
        return read(value)
    except ValidationError:
        return MALFORMED


OptionalPrediction = Annotated[Prediction | None, WrapValidator(_read_or_ignore)]
