"""Turns pydantic's list of errors about a request body into one 400 that names the wrong field.

Most of the work is in unions. pydantic reports an error for every branch, while the client meant only one of them,
usually the one whose `type` field matches.
"""

import re

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cluster.errors import ApiError, invalid

_BRANCH_LABEL = re.compile(r"^[A-Z]|\[|^(constrained-)?(str|int)$")
"""Matches the parts of an error's location that name a union's branch, such as `TextPart`, `list[int]` or `str`."""


def explain(error: ValidationError, body_class: type[BaseModel]) -> ApiError:
    """Return the refusal for a body that did not validate. A field's description, if any, says what is allowed."""
    errors = _without_wrong_branches(error.errors(include_url=False))
    cause = _most_informative(errors)
    path = _path(cause)
    field = ".".join(path) or None

    if cause["type"] == "extra_forbidden":
        return invalid(field, f"{field} is not supported.", "unsupported_parameter")
    if field in body_class.model_fields and (allowed := body_class.model_fields[field].description):
        return invalid(field, f"{field} must be {allowed}.")
    if cause["type"] == "literal_error":
        # Each branch of a union knows only its own literals.
        alike = [other for other in errors if other["type"] == "literal_error" and _path(other) == path]
        expected = " or ".join(dict.fromkeys(other["ctx"]["expected"] for other in alike))
        return invalid(field, f"{field} must be {expected}, not {str(cause['input'])[:40]!r}.")
    message = cause["msg"].removeprefix("Value error, ")
    return invalid(field, f"{field}: {message}." if field else f"{message}.")


def _without_wrong_branches(errors: list[ErrorDetails]) -> list[ErrorDetails]:
    """Drop every error inside a branch whose `type` tag does not match, except the mismatch itself."""
    wrong_branches = {error["loc"][:-1] for error in errors if _is_tag_mismatch(error)}

    def is_in_a_wrong_branch(error: ErrorDetails) -> bool:
        location = error["loc"]
        # A mismatch is dropped only for a branch around its own, so its last two parts are left out.
        longest_prefix = len(location) - 2 if _is_tag_mismatch(error) else len(location)
        return any(location[:end] in wrong_branches for end in range(longest_prefix + 1))

    return [error for error in errors if not is_in_a_wrong_branch(error)]


def _most_informative(errors: list[ErrorDetails]) -> ErrorDetails:
    """Return the error of the branch that the client most likely meant.

    A tag mismatch says nothing if another branch's tag matches. Of the rest, a list that is too long comes first, then
    the error that got deepest into the body, then one about a value rather than about its type.
    """
    paths_in_matching_branches = [
        _path(error) for error in errors if not _is_tag_mismatch(error) and error["type"] != "literal_error"
    ]

    def rank(error: ErrorDetails) -> tuple[bool, bool, int, bool]:
        path = _path(error)
        is_mismatch = _is_tag_mismatch(error)
        another_branch_matches = is_mismatch and any(
            other[: len(path) - 1] == path[:-1] for other in paths_in_matching_branches
        )
        is_wrong_type = is_mismatch or error["type"].endswith("_type")
        return not another_branch_matches, error["type"] == "too_long", len(path), not is_wrong_type

    return max(errors, key=rank)


def _is_tag_mismatch(error: ErrorDetails) -> bool:
    """Return whether the error says that an object's `type` field is missing, or is not this branch's."""
    return error["loc"][-1:] == ("type",) and error["type"] in ("literal_error", "string_pattern_mismatch", "missing")


def _path(error: ErrorDetails) -> list[str]:
    """Return the error's location as the client would write it, without the labels of a union's branches."""
    parts = [str(part)[:100] for part in error["loc"]]
    # The name of an unknown field is the client's own, so it stays even if it looks like a label.
    unknown_name = [parts.pop()] if error["type"] == "extra_forbidden" else []
    return [part for part in parts if not _BRANCH_LABEL.search(part)] + unknown_name
