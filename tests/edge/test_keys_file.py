"""Reading the file of named keys, and following it as it changes."""

import logging
import os
from hashlib import sha256

import pytest

from cluster.config import ConfigError
from cluster.http.keyring import MAX_UNSETTLED_READS, Keyring
from cluster.keys_file import MAX_FILE_BYTES, NamedKey, read_keys

ALICE = "- name: alice\n  key: SECRET-a\n  models: [chat]\n  max_requests: 2\n"
BOB = "- name: bob\n  key: SECRET-b\n"


def digest(key):
    return sha256(key.encode()).digest()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding, newline):
    hashed = f"- name: Zoë  # ops\n  key_sha256: {digest('z').hex().upper()}\n  models: chat\n"
    file.write_text(ALICE + hashed, encoding=encoding, newline=newline)
    assert read_keys(file) == (
        NamedKey("alice", (digest("SECRET-a"),), models=frozenset(["chat"]), max_requests=2),
        NamedKey("Zoë", (digest("z"),), models=frozenset(["chat"])),
    )


@pytest.mark.parametrize("typed", ["12345", "0123", "0x1F", "1e3", "1.50", "1_000", "12:30", "yes", "2026-01-01", "="])
def test_what_yaml_would_read_as_a_number_or_a_date_stays_as_it_was_typed(file, typed):
    file.write_text(f"- name: {typed}x\n  key: {typed}\n  models:\n  - {typed}\n")
    assert read_keys(file) == (NamedKey(f"{typed}x", (digest(typed),), models=frozenset([typed])),)


def test_entries_may_share_limits_and_null_means_none(file):
    file.write_text("- &a {name: a, key: k1, max_requests: 3, models: null}\n- {<<: *a, name: b, key: k2, models: []}")
    assert [(key.models, key.max_requests) for key in read_keys(file)] == [(None, 3), (frozenset(), 3)]


WRONG = {
    "": "is empty; to admit nobody, write []",
    "# nobody\n": "is empty",
    "alice: SECRET": "must be a list",
    "- SECRET": "entry 1: expected fields",
    "- {key: SECRET}": "entry 1: name is missing",
    BOB + "- name: SECRET": "entry 2: give either key or key_sha256",
    "- {name: a, key: null}": "give either key or key_sha256",
    f"- {{name: a, key: SECRET, key_sha256: {'a' * 64}}}": "give either key or key_sha256",
    "- name: a\n  key:\n": "key must be",
    "- {name: a, key: SECRET one}": "without spaces",
    "- {name: a, key: “SECRET”}": "ASCII",
    "- {name: a, key_sha256: SECRET}": "64 hexadecimal digits",
    f"- {{name: a, key_sha256: {digest('').hex()}}}": "digest of an empty key",
    '- {name: "a\\nb", key: SECRET}': "name must be one line",
    f"- {{name: {'n' * 101}, key: SECRET}}": "at most 100 characters",
    "- name: a\n  key: SECRET-old,SECRET-new": "write several as `key: [OLD, NEW]`",
    "- name: a\n  key: ${SECRET}": "variables are not expanded",
    "- name: a\n  key: SECRET\n  models: chat, small": "such as [chat, small]",
    "- {name: a, key: SECRET, models: ['*']}": "leave it out to allow all",
    BOB + "---\n": "expected a single document in the stream, but found another",
    "- {name: env-1, key: SECRET}": "belong to the keys in MUNTIN_API_KEYS",
    "- {name: SECRET, key: SECRET}": "its name is also a key",
    "- {name: a, key:SECRET}": "unknown field (the fields are name, key,",
    BOB + "  model: [SECRET]": "did you mean models?",
    BOB + "  models:\n": "leave it out to allow all",
    BOB + "  max_requests: 0": "max_requests must be a whole number from 1",
    BOB + "  max_requests: SECRET": "max_requests must be a whole number from 1",
    BOB + BOB.replace("-b", "-c"): "entries 1 and 2 have the same name; to rotate",
    BOB + f"- {{name: c, key_sha256: {digest('SECRET-b').hex()}}}": "entries 1 and 2 have the same key",
    BOB + "  key: SECRET": "the key 'key' is given twice, at line 3",
    "- {SECRET: 1, SECRET: 2}": "is given twice, at line 1",
    "- name: a\n\tkey: SECRET": r"found character '\t' that cannot start any token, at line 2",
    '- name: a\n  key: "SECRET': "unexpected end of stream",
    "- name: a\n  key: *SECRET": "undefined alias ..., at line 2",
    "- name: a\n  key: !SECRET'x y": "the tag ..., at line 2",
    "- name: a\n  key: !!int SECRET": "does not fit its YAML tag",
    BOB + "\0\0\0": "control character",
    "[" * 100_000: "nest",
    BOB + "#" * MAX_FILE_BYTES: "larger than 128 KiB",
}


@pytest.mark.parametrize("text", WRONG, ids=WRONG.values())
def test_a_wrong_file_is_refused_with_its_cause_and_is_never_quoted(file, text):
    file.write_text(text)
    with pytest.raises(ConfigError) as refusal:
        read_keys(file)
    message = str(refusal.value)
    assert WRONG[text] in message and str(file) in message and "SECRET" not in message


def test_what_is_no_file_is_refused_without_waiting_for_it(file):
    with pytest.raises(ConfigError, match="cannot be read: No such file"):
        read_keys(file)
    os.mkfifo(file)
    with pytest.raises(ConfigError, match="not a regular file"):
        read_keys(file)


def following(file):
    keyring = Keyring()
    keyring.use_file(file)
    return keyring


def admitted(keyring, reads=0):
    for _ in range(reads):
        keyring.refresh()
    return [caller.name for key in ("SECRET-a", "SECRET-b") if (caller := keyring.find(digest(key)))]


def save_in_place(file, text):
    """Keep the file's times, as `cp -p` or a coarse file system would."""
    file.write_text(text)
    os.utime(file, (0, 0))


def save_by_rename(file, text):
    file.with_name("new").write_text(text)
    file.with_name("new").replace(file)


def save_as_the_kubelet(file, text):
    version = file.with_name(f"..{digest(text).hex()}")
    version.mkdir()
    (version / file.name).write_text(text)
    file.with_name("..data_tmp").symlink_to(version.name)
    file.with_name("..data_tmp").replace(file.with_name("..data"))
    if not file.is_symlink():
        file.symlink_to(f"..data/{file.name}")


@pytest.mark.parametrize("save", [save_in_place, save_by_rename, save_as_the_kubelet])
def test_a_change_is_adopted_at_the_second_read_however_it_is_saved(file, save):
    save(file, BOB)
    keyring = following(file)
    assert admitted(keyring) == ["bob"]
    save(file, BOB.replace("bob", "ann").replace("-b", "-a"))
    assert admitted(keyring, reads=2) == ["ann"]
    save(file, "[]")
    assert admitted(keyring, reads=2) == [] and keyring.is_required and keyring.file_is_ok


def test_no_part_of_a_file_that_is_being_written_is_adopted(file, caplog):
    file.write_text(ALICE + BOB)
    keyring = following(file)
    alice = keyring.find(digest("SECRET-a"))
    for length in range(len(ALICE + BOB)):
        for text in ((ALICE + BOB)[:length], ALICE + BOB, ALICE + BOB):
            file.write_text(text)
            assert admitted(keyring, reads=1) == ["alice", "bob"] and keyring.find(digest("SECRET-a")) == alice
    assert not caplog.records


def test_steady_edits_do_not_keep_a_revoked_key_alive(file):
    file.write_text(ALICE + BOB)
    keyring = following(file)
    for edit in range(MAX_UNSETTLED_READS):
        file.write_text(f"{BOB}# {edit}")
        keyring.refresh()
    assert admitted(keyring) == ["bob"]


@pytest.mark.parametrize("wrong", [None, "", ALICE + '- name: bob\n  key: "SECRET'])
def test_the_last_keys_serve_while_the_file_is_wrong_which_is_logged_once(file, caplog, wrong):
    file.write_text(BOB)
    keyring = following(file)
    file.unlink() if wrong is None else file.write_text(wrong)
    assert admitted(keyring, reads=10) == ["bob"] and keyring.file_is_ok is False
    (record,) = caplog.records
    assert record.levelno == logging.ERROR and "The last keys stay in use" in record.message
    assert "SECRET" not in caplog.text
    file.write_text(BOB)
    assert admitted(keyring, reads=2) == ["bob"] and keyring.file_is_ok


def test_a_rotated_key_keeps_its_holder_and_no_two_names_share_a_tenant(file):
    file.write_text("- {name: a, key: [old, new]}\n- {name: a/b, key: other}")
    old, new, other = map(following(file).find, map(digest, ["old", "new", "other"]))
    assert old == new and other.tenant != old.tenant and "/" not in other.tenant
