"""An engine knows which weights it has loaded, and keeps them whatever happens to their files."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.cases import sampled
from tests.support.engines import engine_spec, generate, running
from tests.support.models import TINY, tokens
from workers.distributed.channel import PlanChannel, Rendezvous
from workers.engine.core import Engine
from workers.engine.model_runner import ModelRunner
from workers.layers.safetensors_reader import SafetensorsReader
from workers.model import weights_identity
from workers.model.description import ModelError
from workers.model.folder import describe, weight_files
from workers.model.sharding import Shard
from workers.model.tensor_files import read_header
from workers.model.weights_identity import files_version, identify


@pytest.fixture
def folder(tiny, tmp_path):
    """A checkpoint of several files."""
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def identity_of(folder):
    return identify(folder, describe(folder), files_version(folder))


def last_file(folder):
    return folder / weight_files(folder)[-1]


def overwrite(file, offset, contents):
    """Edit a file in place, and put its modification time back as `rsync --inplace` would."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(contents)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def edit_in_place(folder):
    overwrite(last_file(folder), last_file(folder).stat().st_size - 4, bytes(4))


def replace_file(folder):
    tensors = {name: tensor * 2 for name, tensor in load_file(last_file(folder)).items()}
    save_file(tensors, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(last_file(folder))


def edit_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


CHANGES = [edit_in_place, replace_file, edit_config]


def test_engines_match_on_the_same_files_and_on_a_copy_whatever_their_sharding_and_type(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)
    assert last_file(copy).stat().st_mtime_ns != last_file(folder).stat().st_mtime_ns
    with running(folder) as first, running(folder, tp_size=2) as second, running(copy, dtype="bfloat16") as third:
        assert first.weights.matches(second.weights) and first.weights.matches(third.weights)


def test_another_process_finds_the_same_identity(tiny):
    folders = [str(tiny(name)) for name in ("llama", "deepseek_v4")]
    program = f"""
import pathlib, pickle, sys
from workers.model.folder import describe
from workers.model.weights_identity import files_version, identify
folders = map(pathlib.Path, {folders!r})
sys.stdout.buffer.write(pickle.dumps([identify(each, describe(each), files_version(each)) for each in folders]))
assert "torch" not in sys.modules
"""
    theirs = pickle.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert theirs == [identity_of(tiny(name)) for name in ("llama", "deepseek_v4")]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_checkpoint_matches_neither_its_former_self_nor_a_copy_of_that(folder, tmp_path, change):
    former = [identity_of(folder), identity_of(shutil.copytree(folder, tmp_path / "copy"))]
    change(folder)
    changed = identity_of(folder)
    assert not any(changed.matches(each) or each.matches(changed) for each in former)


def test_a_copy_with_any_one_tensor_retrained_does_not_match(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(weights_identity, "SAMPLES_PER_CHECKPOINT", 1)  # as for a model with very many tensors
    original = identity_of(shutil.copytree(folder, tmp_path / "copy"))
    for name in weight_files(folder):
        contents = (folder / name).read_bytes()
        for tensor in read_header(folder / name):
            stored = contents[tensor.span.start : tensor.span.stop]
            overwrite(folder / name, tensor.span.start, (np.frombuffer(stored, np.float32) * 1.001).tobytes())
            assert not identity_of(folder).matches(original)
            overwrite(folder / name, tensor.span.start, stored)
    assert identity_of(folder).matches(original)


def test_a_huge_file_is_only_sampled_yet_an_edit_to_one_byte_is_seen_in_its_own_folder(tiny, tmp_path, monkeypatch):
    size, file, model = 1 << 36, tmp_path / "model.safetensors", describe(tiny("llama"))
    header = json.dumps({"huge": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, 8 + len(header) + size)  # The file is sparse.
    pread, lengths = os.pread, []
    monkeypatch.setattr(os, "pread", lambda file, length, offset: lengths.append(length) or pread(file, length, offset))
    before = identify(tmp_path, model, files_version(tmp_path))
    assert 0 < sum(lengths) <= 16 << 20
    overwrite(file, 1 << 20, b"x")
    assert not identify(tmp_path, model, files_version(tmp_path)).matches(before)


@pytest.mark.parametrize("change", CHANGES)
def test_files_that_change_during_a_load_fail_it(folder, monkeypatch, change):
    read, changes = SafetensorsReader.norm, [change]

    def change_and_read(reader, norm):
        if changes:
            changes.pop()(folder)
        return read(reader, norm)

    monkeypatch.setattr(SafetensorsReader, "norm", change_and_read)
    with pytest.raises(ModelError, match="changed while they were being loaded"), running(folder):
        pass


def test_ranks_that_read_different_files_fail_the_load(folder, tmp_path):
    other, rendezvous = shutil.copytree(folder, tmp_path / "other"), Rendezvous()
    replace_file(other)

    def load_rank_1():
        return ModelRunner(engine_spec(other, tp_size=2), PlanChannel(Shard(1, 2), rendezvous))

    with ThreadPoolExecutor(1) as pool:
        rank_1 = pool.submit(load_rank_1)
        with pytest.raises(ModelError, match="changed while they were being loaded"):
            Engine(engine_spec(folder, tp_size=2), rendezvous)
        rank_1.result().close()


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("name", sampled(TINY, ["gpt2", "gemma4", "gpt_oss", "deepseek_v4"]))
def test_a_running_engine_is_untouched_when_its_files_are_overwritten_in_place(tiny, tmp_path, name, reference):
    folder, prompt = shutil.copytree(tiny(name), tmp_path / "model"), tokens(40, seed=1)
    with running(folder, reference=reference) as engine:
        (before,) = generate(engine, [prompt], 4, salt="before")
        for file in folder.glob("*.safetensors"):
            overwrite(file, 0, b"\x55" * file.stat().st_size)
        (after,) = generate(engine, [prompt], 4, salt="after")
    assert (after.tokens, after.logprobs) == (before.tokens, before.logprobs)
