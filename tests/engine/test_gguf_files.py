"""Finding GGUF files on this machine, and refusing faulty ones when the model is described."""

import json
import os
import shutil
import struct
import subprocess
import sys
import time

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.hub import resolve
from tests.support.engines import running
from tests.support.gguf_files import write_gguf, write_tiny_checkpoint
from tests.support.ray_cluster import ROOT
from workers.model.description import ModelError
from workers.model.folder import describe, locate_tensors
from workers.model.gguf.header import TENSOR_TYPES, FileBytes, parse_header
from workers.model.gguf.names import choose_model

PUBLISHED = [
    "README.md",
    "mmproj-F16.gguf",
    "Model-7B.imatrix.gguf",
    "Model-7B-Q4_K_M.gguf",
    "Model-7B-UD-Q4_K_M.gguf",
    "Model-7B-UD-Q8_K_XL.gguf",
    "Model-7B-Q6_K.gguf",
    "Model-7B-Q6_K_L.gguf",
    "Model-7B-BF16.gguf",
    "Model-7B.f16.GGUF",
    "Q8_0/Model-7B-Q8_0-00002-of-00002.gguf",
    "Q8_0/Model-7B-Q8_0-00001-of-00002.gguf",
    "Q5_0/model.gguf",
    "model_q4_0.gguf",
    "My Model Q5_1.gguf",
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def file(checkpoint, tmp_path):
    return write_gguf(checkpoint, tmp_path / "model-Q4_0.gguf", "Q4_0")


def found(location):
    return resolve(str(location), "main").path


def parsed(data):
    return parse_header(FileBytes(path=ROOT / "x.gguf", size=len(data), read=lambda span: data[span.start : span.stop]))


def string(text):
    return struct.pack("<Q", len(text)) + text


def header_with(key_count, body=b"", tensor_count=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensor_count, key_count) + body


def strings_entry(key, texts):
    return string(key) + struct.pack("<IIQ", 9, 8, len(texts)) + b"".join(map(string, texts))


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        (None, "Model-7B-Q4_K_M.gguf"),
        ("latest", "Model-7B-Q4_K_M.gguf"),
        ("q5_1", "My Model Q5_1.gguf"),
        ("q4_k_m", "Model-7B-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Model-7B-UD-Q4_K_M.gguf"),
        ("Q8_K_XL", "Model-7B-UD-Q8_K_XL.gguf"),
        ("Q6_K", "Model-7B-Q6_K.gguf"),
        ("F16", "Model-7B.f16.GGUF"),
        ("Q8_0", "Q8_0/Model-7B-Q8_0-00001-of-00002.gguf"),
        ("Q5_0", "Q5_0/model.gguf"),
        ("Q4_0", "model_q4_0.gguf"),
        ("Model-7B-BF16.gguf", "Model-7B-BF16.gguf"),
    ],
)
def test_a_tag_chooses_one_model(tag, name):
    assert choose_model(PUBLISHED, tag, where="here") == name


def test_a_file_that_is_published_beside_its_splits_is_preferred_to_them():
    names = ["m-q4_k_m.gguf", "m-q4_k_m-00001-of-00002.gguf", "m-q4_k_m-00002-of-00002.gguf"]
    chosen = [choose_model(names, tag, where="here") for tag in (None, "Q4_K_M", *names[:2])]
    assert chosen == [names[0], names[0], *names[:2]]


def test_a_value_that_is_repeated_for_each_layer_means_that_value(checkpoint, file, tmp_path):
    repeated = {"llama.attention.head_count_kv": [3, 3], "llama.attention.head_count": [6, 6]}
    assert describe(write_gguf(checkpoint, tmp_path / "lists.gguf", "Q4_0", metadata=repeated)) == describe(file)


def test_ollamas_gemma_3_is_corrected_to_googles(tmp_path):
    layer_types = ["full_attention" if index % 6 == 5 else "sliding_attention" for index in range(34)]
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    folder = write_tiny_checkpoint(
        "gemma3", tmp_path / "4b", num_hidden_layers=34, layer_types=layer_types, rope_parameters=rope
    )
    lacking = dict.fromkeys(
        f"gemma3.{key}" for key in ("rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
    )
    ollamas = describe(
        write_gguf(folder, tmp_path / "b.gguf", metadata=lacking | {"gemma3.final_logit_softcapping": 30.0})
    )
    googles = describe(folder)
    assert (ollamas.logit_cap, ollamas.final_norm.epsilon) == (None, googles.final_norm.epsilon)
    assert [layer.attention.rope for layer in ollamas.layers] == [layer.attention.rope for layer in googles.layers]


def test_a_tag_that_fits_no_model_or_several_lists_them():
    with pytest.raises(ModelError, match=r"no GGUF model with the tag Q4_K; it has: Model-7B-BF16\.gguf, ") as refusal:
        choose_model(PUBLISHED, "Q4_K", where="here")
    assert "mmproj" not in str(refusal.value) and "imatrix" not in str(refusal.value)
    for tag in ("Q4_0", None):
        with pytest.raises(ModelError, match=r"several GGUF models.*: a-Q4_0\.gguf, b-Q4_0\.gguf\. Choose"):
            choose_model(["a-Q4_0.gguf", "b-Q4_0.gguf"], tag, where="here")


def test_a_folder_means_its_default_model_or_the_tagged_one(checkpoint, file, tmp_path):
    (tmp_path / "Q8_0").mkdir()
    split = write_gguf(checkpoint, tmp_path / "Q8_0/model-Q8_0.gguf", "Q8_0", splits=2)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert [found(tmp_path), found(f"{tmp_path}:q8_0")] == [file, split]
    assert describe(tmp_path) == describe(file)


def test_a_folder_with_safetensors_means_those(checkpoint, file, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    assert [found(tmp_path), found(f"{tmp_path}:Q4_0")] == [tmp_path, file]
    assert describe(tmp_path) == describe(checkpoint)


def test_any_split_or_a_link_to_one_means_the_whole_model(checkpoint, tmp_path):
    first = write_gguf(checkpoint, tmp_path / "model.gguf", splits=3)
    (tmp_path / "link").symlink_to(first)
    assert found(tmp_path / "model-00002-of-00003.gguf") == found(tmp_path / "link") == first


def test_the_command_line_takes_a_file_without_a_suffix(file):
    blob = file.rename(file.with_name("sha256-0f3a"))
    (report,) = json.loads(CliRunner().invoke(app, ["check", str(blob), "--gpus", "0", "--json"]).stdout)["models"]
    assert report["error"] is None


def add_tensor(name):
    return {"edit": lambda tensors: tensors.update({name: np.ones(32, np.float32)})}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture 'mamba', which is not supported; .*llama"),
        ({"metadata": {"general.type": "adapter"}}, "holds no model: its general.type is 'adapter'"),
        ({"metadata": {"tokenizer.ggml.pre": "novel"}}, "pre-tokenizer is 'novel'.*the key `tokenizer`"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "pre-tokenizer is None.*the key `tokenizer`"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "its kind is 't5'.*the key `tokenizer`"),
        ({"metadata": {"tokenizer.ggml.merges": None}}, "merges is missing.*the key `tokenizer`"),
        ({"metadata": {"llama.block_count": 2**31}}, "block_count is 2,147,483,648"),
        ({"metadata": {"llama.block_count": 3}}, "lack the tensor blk.2"),
        ({"metadata": {"llama.block_count": 1}}, "has the tensor blk.1"),
        ({"metadata": {"llama.context_length": None}}, "llama.context_length is missing"),
        ({"metadata": {"llama.embedding_length": 64}}, r"has shape \[301, 96\], but the metadata implies \[301, 64\]"),
        ({"metadata": {"llama.attention.head_count": "six"}}, "metadata of .*must be a positive integer, not 'six'"),
        ({"metadata": {"llama.attention.causal": False}}, "is_causal false is not supported"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_used_count is missing"),
        ({"metadata": {"llama.expert_count": 8}} | add_tensor("blk.0.ffn_up.0.weight"), "use a newer conversion"),
        ({"metadata": {"prism.hadamard.version": 1}}, "weights in a rotated basis"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "'longrope' is not supported"),
        ({"metadata": {"llama.rope.dimension_count": 16}}, "rotating 0.5 of a head"),
        (add_tensor("blk.0.attn_q.scale"), "has the tensor blk.0.attn_q.scale, which is not supported"),
        (add_tensor("blk.0.attn_qkv.weight"), "fused attn_qkv tensors"),
        (add_tensor("rope_freqs.weight"), "rope_freqs.weight .* for each pair of a head"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(checkpoint, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        found(write_gguf(checkpoint, tmp_path / "model.gguf", **options))


def test_vision_tensors_in_the_same_file_are_passed_over(checkpoint, tmp_path):
    assert found(write_gguf(checkpoint, tmp_path / "model.gguf", **add_tensor("v.blk.0.attn_q.weight")))


@pytest.mark.parametrize(("number", "name"), [(11, "Q3_K"), (999, "number 999")])
def test_an_unknown_tensor_type_is_named(file, number, name):
    reader = gguf.GGUFReader(file, "r+")
    next(each for each in reader.tensors if each.name == "blk.1.ffn_up.weight").field.parts[4][0] = number
    reader.data.flush()
    with pytest.raises(ModelError, match=f"blk.1.ffn_up.weight .* has the type {name}; supported are .*Q4_K"):
        found(file)


def test_a_missing_renamed_or_foreign_split_is_named(checkpoint, tmp_path):
    first = write_gguf(checkpoint, tmp_path / "model.gguf", splits=3)
    second = (tmp_path / "model-00002-of-00003.gguf").rename(tmp_path / "second")
    with pytest.raises(ModelError, match=r"has no model-00002-of-00003\.gguf"):
        found(first)
    with pytest.raises(ModelError, match=r"second has split\.no 1 and split\.count 3"):
        found(second)
    shutil.copy(first, tmp_path / "model-00002-of-00003.gguf")
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf has split\.no 0"):
        found(first)


def test_a_file_that_is_cut_anywhere_is_refused(file):
    size = file.stat().st_size
    for length in (size - 32, size // 2, *range(8000, -1, -125), 3):
        os.truncate(file, length)
        with pytest.raises(ModelError, match=r"model-Q4_0\.gguf is (truncated|not a GGUF file)"):
            found(file)


def test_any_damage_to_a_header_is_refused_or_harmless(file):
    whole = file.read_bytes()
    generator = np.random.default_rng(0)
    for attempt, position in enumerate(generator.integers(parsed(whole).length, size=400)):
        damaged = file.with_name(f"{attempt}.gguf")
        damaged.write_bytes(whole[:position] + generator.bytes(1) + whole[position + 1 :])
        try:
            found(damaged)
        except ModelError as refusal:
            assert damaged.name in str(refusal)
        damaged.unlink()


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header_with(0, tensor_count=2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (header_with(2**40), "metadata keys"),
        (header_with(1, struct.pack("<Q", 2**62)), "its header alone needs"),
        (header_with(1, struct.pack("<Q", 2**29)), "its header claims over"),
        (header_with(1, string(b"a") + struct.pack("<IIQ", 9, 8, 2**26)), "elements in an array"),
        (header_with(1, string(b"a") + struct.pack("<IIQQ", 9, 8, 99, 2**63 + 5) + b"a"), "its header alone needs"),
        (header_with(1, string(b"a") + struct.pack("<IIQ", 9, 9, 5)), "unknown type 9"),
        (header_with(0, string(b"a") + struct.pack("<I", 2**31), tensor_count=1), "dimensions"),
        (header_with(0, string(b"a") + struct.pack("<I2QIQ", 2, 2**63, 2**63, 0, 0), tensor_count=1), "implies"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_header_is_refused_quickly(tmp_path, start, message):
    file = tmp_path / "model.gguf"
    file.write_bytes(start)
    os.truncate(file, 1 << 30)
    started = time.process_time()
    with pytest.raises(ModelError, match=message):
        found(file)
    assert time.process_time() - started < 0.5


@settings(max_examples=100)
@given(st.lists(st.text("a\0\1é", max_size=12) | st.just("b" * 256), max_size=60), st.integers(1, 200))
def test_strings_of_any_bytes_are_stepped_over_and_read(texts, repeats):
    entry = strings_entry(b"texts", [text.encode() for text in texts] * repeats)
    header = parsed(header_with(2, entry + strings_entry(b"after", [b"x", b"y"])))
    assert (header.get("texts"), header.get("after")) == (texts * repeats, ["x", "y"])


def test_a_header_as_large_as_gemma_4s_takes_a_fraction_of_a_second():
    data = header_with(1, strings_entry(b"texts", [b"token%d" % index for index in range(780_000)]))
    started = time.process_time()
    assert parsed(data).count("texts") == 780_000
    assert time.process_time() - started < 0.3


def test_the_tensor_types_are_those_of_the_gguf_package():
    for name, ours in TENSOR_TYPES.items():
        theirs = gguf.GGMLQuantizationType[name]
        assert ours == (name, theirs.value, *gguf.GGML_QUANT_SIZES[theirs])


def test_a_file_that_is_replaced_is_told_from_the_one_that_was_described(checkpoint, file):
    model = describe(file)
    with running(file, reference=True) as engine:
        before = engine.weights
    write_gguf(checkpoint, file, "Q8_0")
    with pytest.raises(ModelError, match="has changed since it was described"):
        locate_tensors(file, model)
    with running(file, reference=True) as engine:
        assert not engine.weights.matches(before)
    file.unlink()
    with pytest.raises(ModelError, match=r"model-Q4_0\.gguf cannot be read"):
        locate_tensors(file, model)


def test_an_engine_does_not_import_the_gguf_package():
    script = "import sys, workers.engine.core; assert 'gguf' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
