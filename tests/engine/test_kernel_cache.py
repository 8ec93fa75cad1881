"""Whatever happens to the cache of compiled kernels, the next process gets the right code.

Each process runs a small kernel of the test's own from a copy of the package, so that sources can be edited.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from workers import cpu_info

ROOT = Path(__file__).parents[2]

CALLEE = """
from workers.kernels.cpu.jit import kernel

@kernel
def offset():
    return {offset}
"""
CALLER = """
from workers.kernels.cpu.callee import offset
from workers.kernels.cpu.jit import entry

@entry
def shifted(value):
    return value + offset()
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
RUN_CPU = """
import json
from workers.kernels.cpu.caller import shifted
print(json.dumps({"values": [shifted(1), shifted(0.5)], "compiled": len(shifted.stats.cache_misses)}))
"""
RUN_TRITON = """
import hashlib, json, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from workers.kernels.gpu import triton_cache

@triton.jit
def fill(target):
    tl.store(target + tl.arange(0, 32), 1.0)

triton_cache.install()
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
kernel = triton.compile(triton.compiler.ASTSource(fill, {"target": "*fp32"}), target=GPUTarget("cuda", 80, 32))
print(json.dumps({"binary": hashlib.sha256(kernel.asm["cubin"]).hexdigest(), "compiled": hits.count(False)}))
"""

needs_cpu_kernels = pytest.mark.skipif(not cpu_info.has_tuned_kernels(), reason="no tuned CPU kernels here")


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        shutil.copytree(ROOT / "workers", folder / "workers", ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "workers/kernels/cpu/caller.py").write_text(CALLER)
        self.set_offset(10)

    def set_offset(self, offset):
        (self.folder / "workers/kernels/cpu/callee.py").write_text(CALLEE.format(offset=offset))

    def run(self, program):
        (self.folder / "program.py").write_text(program)
        os.utime(self.folder / "program.py", (0, 0))  # A GPU's binary records the time of its source.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
        environment |= {"XDG_CACHE_HOME": str(self.cache), "PYTHONDONTWRITEBYTECODE": "1"}
        return json.loads(subprocess.check_output([sys.executable, "program.py"], cwd=self.folder, env=environment))

    def files(self, pattern="*"):
        files = sorted(file for file in self.cache.rglob(pattern) if file.is_file())
        assert files
        return files


@pytest.fixture
def installation(tmp_path):
    return Installation(tmp_path)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_a_bit(file):
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 8] ^= 1
    file.write_bytes(contents)


@needs_cpu_kernels
def test_a_damaged_cpu_kernel_is_compiled_again_and_then_kept(installation):
    assert installation.run(RUN_CPU) == {"values": [11, 10.5], "compiled": 2}
    first, first_checksum, second, second_checksum = installation.files()
    for damage in ({first: truncate, second: flip_a_bit}, {first_checksum: truncate, second: Path.unlink}):
        for file, harm in damage.items():
            harm(file)
        assert installation.run(RUN_CPU) == {"values": [11, 10.5], "compiled": 2}
    shutil.copy(first, second)
    shutil.copy(first_checksum, second_checksum)
    assert installation.run(RUN_CPU) == {"values": [11, 10.5], "compiled": 1}
    assert installation.run(RUN_CPU) == {"values": [11, 10.5], "compiled": 0}


@needs_cpu_kernels
@pytest.mark.parametrize("cache", ["usable", "a file", "full", "read-only"])
def test_an_edit_to_a_called_kernel_takes_effect_whatever_the_state_of_the_cache_folder(installation, cache):
    program = FULL_DISK + RUN_CPU if cache == "full" else RUN_CPU
    if cache == "a file":
        installation.cache.touch()
    elif cache == "read-only":
        if os.geteuid() == 0:
            pytest.skip("root can write to any folder")
        installation.cache.mkdir(mode=0o555)
    assert installation.run(program)["values"] == [11, 10.5]
    installation.set_offset(20)
    assert installation.run(program)["values"] == [21, 20.5]
    assert not list(installation.folder.rglob("*.partial"))


def test_a_damaged_triton_kernel_is_compiled_again_and_an_unusable_folder_is_done_without(installation):
    pytest.importorskip("triton")
    fresh = installation.run(RUN_TRITON)
    assert fresh["compiled"] == 1
    for pattern, harm in (("*.cubin", flip_a_bit), ("*.json", truncate), ("*.group", truncate)):
        harm(*installation.files(pattern))
        assert installation.run(RUN_TRITON) == fresh
    assert installation.run(RUN_TRITON) == fresh | {"compiled": 0}
    shutil.rmtree(installation.cache)
    installation.cache.touch()
    assert installation.run(RUN_TRITON) == fresh
