"""The bodies of `/tokenize` and `/detokenize`."""

from typing import Annotated

from pydantic import Field

from cluster.http.protocols.fields import ModelBody, Tokens
from cluster.http.protocols.openai_requests import Conversation
from cluster.http.protocols.unsupported import unless_empty
from cluster.serving import limits


class TokenizeText(ModelBody):
    """A text to tokenise."""

    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(ModelBody, Conversation):
    """A conversation to put through the chat template and tokenise."""

    add_special_tokens: bool = False


class Detokenize(ModelBody):
    """Token ids to turn back into text."""

    tokens: Annotated[Tokens, Field(max_length=limits.COUNTED_TOKENS)]

    unsupported = unless_empty("skip_special_tokens")
