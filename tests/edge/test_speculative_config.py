"""The key `speculative_config`, as people write it in files and on command lines."""

import shlex

import pytest
import yaml

from cluster.cli import flags, targets
from cluster.config import ConfigError, parse_model


def from_file(text):
    return parse_model(yaml.safe_load(f"model: m\nspeculative_config: {text}"))


def from_flags(line):
    return targets.model_to_add(flags.parse(shlex.split(line)))


@pytest.mark.parametrize(
    ("text", "method", "location"),
    [
        ("", "ngram", None),
        ("off", "off", None),
        ("'off'", "off", None),
        ("{method: off}", "off", None),
        ("{method: off, model: a/b, num_speculative_tokens: 3}", "off", None),
        ("{num_speculative_tokens: 31}", "ngram", None),
        ("{model: a/b}", "draft_model", "a/b"),
        ("mtp", "mtp", None),
        ("{method: deepseek_mtp}", "mtp", None),
        ("""'{"method": "mtp", "model": "a/b"}'""", "mtp", "a/b"),
    ],
)
def test_each_spelling_is_understood_and_can_be_written_out_again(text, method, location):
    config = from_file(text)
    assert (config.speculation.method, config.speculation.location) == (method, location)
    assert parse_model(yaml.safe_load(yaml.safe_dump(config.as_written()))) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("on", ": speculative_config is True; it must be off, a method, or keys and values"),
        ("'{method'", ": speculative_config is '{method'; it must be"),
        ("{method: eagle3, model: a/b}", "method is 'eagle3'; it must be off, ngram, draft_model or mtp"),
        ("draft_model", "method is draft_model, so it needs a model"),
        ("{method: ngram, model: a/b}", "method is ngram, which drafts without a model"),
        ("{num_speculative_tokens: 32}", "num_speculative_tokens is 32; it must be a whole number from 1 to 31"),
        ("{num_speculative_tokens: 0}", "num_speculative_tokens is 0"),
        ("{model_revision: v2}", "model_revision is set, but there is no model"),
        ("{method: ngram, prompt_lookup_max: 4}", "vLLM's prompt_lookup_max has no equivalent"),
        ("{metod: ngram}", "unknown key 'metod' (did you mean method?)"),
    ],
)
def test_a_wrong_value_is_refused_in_one_line_that_names_the_key(text, message):
    with pytest.raises(ConfigError) as refusal:
        from_file(text)
    (line,) = str(refusal.value).splitlines()
    assert line.startswith("model 'm'") and "speculative_config" in line and message in line


def test_vllms_forms_of_the_flag_agree_and_a_drafters_path_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = from_file(f"{{model: {tmp_path / 'small'}, num_speculative_tokens: 5}}")
    assert from_flags("""m --speculative-config '{"model": "./small", "num_speculative_tokens": 5}'""") == expected
    assert from_flags("-sc.model ./small m --speculative_config.num_speculative_tokens=5") == expected
    assert from_flags("-sc off m") == from_file("off")
    for line in ("m -sc off -sc.method ngram", "m -sc.method ngram -sc off"):
        with pytest.raises(ConfigError, match="both set speculative_config"):
            from_flags(line)
