"""Reads and checks the file of named API keys. `docs/keys.md` describes it.

Any text in a wrong file may be a key, and the messages go to logs and to clients. So a message gives the place of a
mistake, and never quotes the file.
"""

import difflib
import hashlib
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from cluster.config import ConfigError
from cluster.config_section import Count, Text
from cluster.yaml_files import UniqueKeyLoader

MAX_FILE_BYTES = 128 << 10
"""About 1,100 keys. A larger file would take so long to parse that a revoked key would linger."""

ENVIRONMENT_PREFIX = "env-"
"""The keys in `MUNTIN_API_KEYS` are named by this and their position."""


@dataclass(frozen=True)
class NamedKey:
    """One holder's right to call. It has several `digests` while its key is being rotated."""

    name: str
    digests: tuple[bytes, ...] = field(repr=False)  # SHA-256
    models: frozenset[str] | None = None  # None allows all
    max_requests: int | None = None


def read_keys(path: Path) -> tuple[NamedKey, ...]:
    """Read and check a keys file, or raise `ConfigError`."""
    return parse_keys(read_content(path), path)


def read_content(path: Path) -> bytes:
    """Return a keys file's bytes, or raise `ConfigError`."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # A pipe could be read only once, and might block.
            raise ConfigError(f"keys_file {path} is not a regular file")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"keys_file {path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"keys_file {path} is larger than {MAX_FILE_BYTES >> 10} KiB")
    return content


def parse_keys(content: bytes, path: Path) -> tuple[NamedKey, ...]:
    """Return the keys in a file's bytes, or raise `ConfigError`. `path` names the file in messages."""
    try:
        entries = _load_list(content)
        keys = tuple(_check_entry(entry, number) for number, entry in enumerate(entries, start=1))
        _check_distinct(keys)
    except ConfigError as error:
        raise ConfigError(f"keys_file {path}: {error}") from None
    return keys


def digest_of(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class _TextLoader(UniqueKeyLoader):
    """Reads each value as the text that was typed, since YAML would turn the key 0123 into the number 83.

    A value that is left blank is empty text, so that a `models:` whose items were deleted does not allow every model.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL)$"), list("~nN"))
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def _one_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _one_model_as_list(value: Any) -> Any:
    """Refuse a text that is meant as several models or as all, since it would be taken for one name."""
    if value in ("*", ["*"]) or (isinstance(value, str) and "," in value):
        raise ValueError("not one name")
    return _one_as_list(value)


_Key = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=1024)]
_Digest = Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$")]


class _KeyEntry(BaseModel):
    """One entry as it is written. A field's `description` says which values are allowed."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    name: Annotated[Text, Field(max_length=100)] = Field(description="one line of at most 100 characters")
    key: Annotated[list[_Key] | None, BeforeValidator(_one_as_list)] = Field(
        None, description="up to 1,024 ASCII characters without spaces, or a list of such keys"
    )
    key_sha256: Annotated[list[_Digest] | None, BeforeValidator(_one_as_list)] = Field(
        None, description="64 hexadecimal digits, or a list of such digests"
    )
    models: Annotated[list[Text] | None, BeforeValidator(_one_model_as_list)] = Field(
        None, description="a list of model names, such as [chat, small]; leave it out to allow all"
    )
    max_requests: Count | None = Field(None, description="a whole number from 1; leave it out for no limit")

    @property
    def digests(self) -> tuple[bytes, ...]:
        return (*(digest_of(key.encode()) for key in self.key or ()), *map(bytes.fromhex, self.key_sha256 or ()))

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if bool(self.key) == bool(self.key_sha256):
            raise ValueError("give either key or key_sha256")
        if any("," in key for key in self.key or ()):
            raise ValueError("a key has a comma; write several as `key: [OLD, NEW]`")
        if any(key.startswith("$") for key in self.key or ()):
            raise ValueError("a key begins with $, but variables are not expanded")
        if digest_of(b"") in self.digests:
            raise ValueError("key_sha256 is the digest of an empty key")
        if re.fullmatch(rf"{ENVIRONMENT_PREFIX}\d+", self.name):
            raise ValueError(f"names such as {ENVIRONMENT_PREFIX}1 belong to the keys in MUNTIN_API_KEYS")
        return self


def _load_list(content: bytes) -> list[Any]:
    try:
        document = yaml.load(content, _TextLoader)  # as bytes, so that YAML reads the encoding from a byte-order mark
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"it is not valid YAML: {_describe_syntax(error)}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"it is not UTF-8 text, or has a control character, at offset {error.position}") from None
    except Exception:  # Deep nesting, or a tag such as `!!int` on other text, raises anything, and may quote the value.
        raise ConfigError("it is nested too deeply, or has a value that does not fit its YAML tag") from None
    if document in (None, ""):  # An editor's save passes through an empty file, which must not revoke every key.
        raise ConfigError("it is empty; to admit nobody, write []")
    if not isinstance(document, list):
        raise ConfigError("it must be a list, in which each entry begins like `- name: alice`")
    return document


def _describe_syntax(error: yaml.MarkedYAMLError) -> str:
    """Return YAML's complaint and its place, without what it quotes, unless that is punctuation or a field."""
    harmless = rf"'(\W|\\t|<[a-z ]+>|{'|'.join(_KeyEntry.model_fields)})'"
    problem = error.problem or ""
    if problem.startswith("but "):
        problem = f"{error.context}, {problem}"
    if re.search("['\"]", re.sub(harmless, "", problem)):
        problem = re.sub("['\"].*['\"]", "...", problem)
    mark = error.problem_mark
    return f"{problem}, at line {mark.line + 1}, column {mark.column + 1}" if mark else problem


def _check_entry(values: Any, number: int) -> NamedKey:
    try:
        entry = _KeyEntry.model_validate(values)
    except ValidationError as error:
        causes = dict.fromkeys(map(_explain, error.errors()))
        raise ConfigError(f"entry {number}: {'; '.join(causes)}") from None
    return NamedKey(
        name=entry.name,
        digests=entry.digests,
        models=None if entry.models is None else frozenset(entry.models),
        max_requests=entry.max_requests,
    )


def _explain(error: ErrorDetails) -> str:
    """Turn one of pydantic's errors into words that say what is allowed."""
    fields = _KeyEntry.model_fields
    if not error["loc"]:
        is_ours = error["type"] == "value_error"
        return str(error["ctx"]["error"]) if is_ours else "expected fields, such as `name: ...` and `key: ...`"
    name = str(error["loc"][0])
    if name not in fields:
        close = difflib.get_close_matches(name.replace("-", "_"), fields, n=1)
        return f"unknown field ({f'did you mean {close[0]}?' if close else 'the fields are ' + ', '.join(fields)})"
    return f"{name} is missing" if error["type"] == "missing" else f"{name} must be {fields[name].description}"


def _check_distinct(keys: tuple[NamedKey, ...]) -> None:
    entry_of_name: dict[str, int] = {}
    entry_of_digest: dict[bytes, int] = {}
    for number, key in enumerate(keys, start=1):
        if (first := entry_of_name.setdefault(key.name, number)) != number:
            advice = "to rotate a key, give one entry both, as `key: [OLD, NEW]`"
            raise ConfigError(f"entries {first} and {number} have the same name; {advice}")
        for digest in key.digests:
            if (first := entry_of_digest.setdefault(digest, number)) != number:
                raise ConfigError(f"entries {first} and {number} have the same key")
    for name, number in entry_of_name.items():
        if digest_of(name.encode()) in entry_of_digest:
            raise ConfigError(f"entry {number}: its name is also a key, and names are shown in metrics and logs")
