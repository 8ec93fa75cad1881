"""An engine gives the same replies with the weight cache as without it, whatever has happened to the cache."""

import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

from tests.gpu.pooling_serving import pooled
from tests.support import oracle
from tests.support.cases import sampled
from tests.support.engines import engine_spec, generate, generate_and_check, rebuild, running
from tests.support.folders import edit_weights
from tests.support.models import TINY, tokens
from tests.support.quantised import QUANTISED, write_quantised
from workers import cpu_info
from workers.engine.core import Engine
from workers.kernels.cpu.backend import CpuKernels
from workers.model.folder import describe
from workers.spec import DeviceKind
from workers.status import CacheOutcome, LoadMeter
from workers.weight_cache import folder as cache_folder
from workers.weight_cache import keys, loading
from workers.weight_cache.file import DamagedFile, FileWriter, MappedFile
from workers.weight_cache.folder import CacheFolder

pytestmark = pytest.mark.skipif(not cpu_info.has_tuned_kernels(), reason="no tuned CPU kernels here")

PLENTY = 1 << 30
PROMPT = tokens(24, seed=1)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MUNTIN_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tiny):
    return tiny("llama")


def load(folder, weight_cache_bytes=PLENTY, **options):
    """Load a model, check its reply against transformers, and return what the cache did."""
    with running(folder, weight_cache_bytes=weight_cache_bytes, **options) as engine:
        generate_and_check(engine, folder, [PROMPT], 3)
        return engine.weight_cache


def entries(cache):
    return sorted(cache.glob("*.weights"))


def flip_a_bit(file, position):
    """Damage a file, and leave its length and its modification time as they were."""
    before = file.stat()
    with file.open("r+b") as opened:
        (byte,) = os.pread(opened.fileno(), 1, position % before.st_size)
        os.pwrite(opened.fileno(), bytes([byte ^ 64]), position % before.st_size)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGES = {
    "first tensor": lambda file: flip_a_bit(file, 3),
    "middle": lambda file: flip_a_bit(file, file.stat().st_size // 2),
    "index": lambda file: flip_a_bit(file, file.read_bytes().rindex(b"_TensorPlace")),
    "footer": lambda file: flip_a_bit(file, -1),
    "cut short": lambda file: os.truncate(file, file.stat().st_size - 4096),
    "emptied": lambda file: os.truncate(file, 0),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
}


@pytest.mark.parametrize("name", sampled(TINY, ["llama", "gemma4", "gpt_oss", "deepseek_v4"]))
def test_a_second_load_packs_nothing_and_replies_as_one_without_the_cache(tiny, monkeypatch, name):
    def reply(**options):
        with running(tiny(name), dtype="bfloat16", **options) as engine:
            (output,) = generate(engine, [PROMPT], 3)
            return engine.weight_cache, output.logprobs, engine.weights

    _, *expected = reply()
    assert reply(weight_cache_bytes=PLENTY) == (CacheOutcome.MISS, *expected)
    monkeypatch.delattr(CpuKernels, "matrix")
    monkeypatch.delattr(CpuKernels, "experts")
    assert reply(weight_cache_bytes=PLENTY) == (CacheOutcome.HIT, *expected)


@pytest.mark.parametrize(
    ("name", "kind"), sampled(list(product(QUANTISED, DeviceKind)), list(product(["gpt_oss_mxfp4"], DeviceKind)))
)
def test_quantised_weights_come_back_from_the_cache_on_the_cpu_and_on_triton(tiny, tmp_path, name, kind):
    def reply():
        with running(folder, kind=kind, weight_cache_bytes=PLENTY) as engine:
            (output,) = generate(engine, [PROMPT[:4]], 1)
            oracle.check(twin, PROMPT[:4], output.tokens, [each.chosen for each in output.logprobs])
            return engine.weight_cache

    folder, twin = write_quantised(name, tiny, tmp_path)
    if any(getattr(part, "held_packing", None) for part in describe(folder).parts()):
        assert [reply(), reply()] == [CacheOutcome.MISS, CacheOutcome.HIT]


def test_replicas_that_load_at_once_write_one_file_and_both_map_it(folder, cache):
    spec = engine_spec(folder, weight_cache_bytes=PLENTY, threads=1)
    with ThreadPoolExecutor(2) as pool:
        engines = list(pool.map(Engine, [spec, spec]))
    (entry,) = entries(cache)
    assert Path("/proc/self/maps").read_text().count(f"{entry}\n") == 2
    for engine in engines:
        generate_and_check(engine, folder, [PROMPT], 3)
        engine.close()


def test_each_rank_has_an_entry_and_rank_0_gives_no_token_once_another_ranks_is_damaged(
    folder, private_weight_cache, monkeypatch
):
    monkeypatch.setenv("MUNTIN_WEIGHT_CACHE_DIR", str(private_weight_cache))
    before = set(entries(private_weight_cache))
    assert [load(folder, tp_size=2), load(folder, tp_size=2)] == [CacheOutcome.MISS, CacheOutcome.HIT]
    with running(folder, tp_size=2, weight_cache_bytes=PLENTY) as engine:
        own = Path(engine.runner.loaded.mapped_file.path).resolve()
        (other,) = set(entries(private_weight_cache)) - before - {own}
        DAMAGES["middle"](other)
        with pytest.raises(DamagedFile):
            generate(engine, [PROMPT], 1)


def test_neither_the_kv_cache_nor_the_length_limit_is_part_of_the_key(folder, cache):
    with running(folder, weight_cache_bytes=PLENTY) as engine:
        rebuild(engine, full_pages=engine.cache.geometry.full_pages // 2)
    spec = engine_spec(folder, weight_cache_bytes=PLENTY, max_model_len=128, num_tokens=256)
    engine = Engine(replace(spec, model=spec.model.limited_to(128)))
    engine.close()
    assert engine.weight_cache is CacheOutcome.HIT


def test_a_checkpoint_that_both_generates_and_embeds_has_an_entry_for_each(folder):
    outcomes, vectors = [], []
    for _ in range(2):
        outcomes.append(load(folder))
        with running(folder, task="embed", weight_cache_bytes=PLENTY) as engine:
            outcomes.append(engine.weight_cache)
            vectors.append(pooled(engine, [PROMPT]).tolist())
    assert outcomes == [CacheOutcome.MISS] * 2 + [CacheOutcome.HIT] * 2
    with running(folder, task="embed") as engine:
        assert vectors == [pooled(engine, [PROMPT]).tolist()] * 2


def test_new_weights_or_new_code_replace_the_entry(tiny, cache, tmp_path, monkeypatch):
    copy = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    with running(copy, weight_cache_bytes=PLENTY) as engine:
        former = engine.weights
    edit_weights(copy, lambda weights: {name: -each for name, each in weights.items()})
    with running(copy, weight_cache_bytes=PLENTY) as engine:
        generate_and_check(engine, copy, [PROMPT], 3)
        assert engine.weight_cache is CacheOutcome.MISS
        assert engine.weights.contents != former.contents
    monkeypatch.setattr(keys, "_CODE_VERSION", "another")
    assert load(copy) is CacheOutcome.MISS
    assert len(entries(cache)) == 1


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_written_again(folder, cache, monkeypatch, damage, is_large):
    if is_large:
        monkeypatch.setattr(loading, "ALWAYS_CHECKED_BYTES", 0)
    load(folder)
    DAMAGES[damage](*entries(cache))
    assert [load(folder), load(folder)] == [CacheOutcome.MISS, CacheOutcome.HIT]


def test_damaged_notes_and_another_models_entry_change_nothing(tiny, folder, cache):
    load(folder)
    (entry,) = entries(cache)
    for note in set(cache.iterdir()) - {entry}:
        note.write_bytes(note.read_bytes()[:-1] + b"7")
    assert load(folder) is CacheOutcome.HIT
    load(tiny("gpt2"))
    (other,) = set(entries(cache)) - {entry}
    shutil.copy(other, entry)
    assert load(folder) is CacheOutcome.MISS


@pytest.mark.parametrize("damage", DAMAGES)
def test_an_engine_whose_entry_is_damaged_under_it_stops_without_a_token(folder, cache, damage):
    with running(folder, weight_cache_bytes=PLENTY) as engine:
        DAMAGES[damage](*entries(cache))
        with pytest.raises(DamagedFile):
            generate(engine, [PROMPT], 1)


def test_the_cache_may_be_deleted_under_a_running_engine(folder, cache):
    with running(folder, weight_cache_bytes=PLENTY) as engine:
        shutil.rmtree(cache)
        generate_and_check(engine, folder, [PROMPT], 3)


def test_a_file_in_the_place_of_the_cache_costs_only_time(folder, cache):
    cache.touch()
    assert load(folder) is CacheOutcome.UNAVAILABLE


@contextmanager
def files_limited_to(size):
    former = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, former[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, former)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_disk_that_fills_during_the_write_costs_only_time_and_is_left_as_it_was(folder, cache):
    load(folder)
    (entry,) = entries(cache)
    size = entry.stat().st_size
    entry.unlink()
    with files_limited_to(size - 100):
        engine = Engine(engine_spec(folder, weight_cache_bytes=PLENTY))
    generate_and_check(engine, folder, [PROMPT], 3)
    engine.close()
    assert engine.weight_cache is CacheOutcome.UNAVAILABLE
    assert not entries(cache) + list(cache.glob("*.partial"))


def test_no_cache_is_kept_when_it_is_off_or_has_nothing_to_offer(folder, cache):
    assert load(folder, weight_cache_bytes=0) is CacheOutcome.OFF
    assert load(folder, reference=True) is CacheOutcome.OFF
    with running(folder, kind=DeviceKind.GPU, weight_cache_bytes=PLENTY) as engine:
        assert engine.weight_cache is CacheOutcome.OFF
    assert not cache.exists()


def test_a_load_counts_its_bytes_up_to_the_size_of_the_matrices(folder):
    counts = []

    class RecordingMeter(LoadMeter):
        def reach(self, share):
            super().reach(share)
            counts.append(self.count)

    spec = engine_spec(folder, weight_cache_bytes=PLENTY)
    Engine(spec, meter=RecordingMeter()).close()
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    assert counts == sorted(counts) and len(set(counts)) > 5
    assert counts[-1].done == counts[-1].total == pytest.approx(stored, rel=0.1)


def test_tensors_come_back_aligned_with_their_types_and_strides(tmp_path):
    values = torch.arange(3 << 20, dtype=torch.int32)
    tensors = [
        torch.ones(3, dtype=torch.uint8),
        values.view(-1, 6).T[1:],
        torch.ones(0, 2),
        torch.tensor(0.5).bfloat16(),
    ]
    with (tmp_path / "file").open("w+b") as file:
        writer = FileWriter(file, key=b"k" * 32)
        writer.add({"tensors": tensors, "kind": DeviceKind.CPU})
        writer.finish()
        mapped = MappedFile(file, key=b"k" * 32)
    assert mapped.check(threads=2, known=mapped.check(threads=2))
    (matrix,) = mapped.matrices(copy_to=None)
    assert matrix["kind"] is DeviceKind.CPU
    for stored, tensor in zip(matrix["tensors"], tensors, strict=True):
        torch.testing.assert_close(stored, tensor, rtol=0, atol=0, check_stride=True)
        assert stored.data_ptr() % 128 == 0


def test_a_load_gives_up_on_a_writer_that_has_stopped(folder, cache, monkeypatch):
    load(folder)
    (entry,) = entries(cache)
    entry.unlink()
    monkeypatch.setattr(cache_folder, "STALL_SECONDS", 0.1)
    with CacheFolder(cache, PLENTY).create(entry.stem, size=1000):
        assert load(folder) is CacheOutcome.UNAVAILABLE
