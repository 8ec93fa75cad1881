"""A cluster serves whatever has happened to its cache of compiled kernels. Each test compiles them afresh."""

import os
import shutil

import pytest

from kvcache.dtype import DType
from tests.support import oracle
from tests.support.models import tokens
from tests.support.ray_cluster import ray_cluster
from workers import cpu_info
from workers.kernels.cpu import jit
from workers.kernels.disk_cache import cache_root
from workers.kernels.selection import warm_up

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not cpu_info.has_tuned_kernels(), reason="no tuned CPU kernels here"),
]


def serve_one_request(folder, cache):
    prompt = tokens(40, seed=1)
    with ray_cluster(XDG_CACHE_HOME=str(cache)) as ray:
        client = ray.deploy({"cpu_devices": 1, "models": [{"name": "tiny", "model": str(folder), "dtype": "float32"}]})
        oracle.check(folder, prompt, client.complete("tiny", prompt)["choices"][0]["token_ids"])


def test_a_model_loads_from_a_truncated_kernel_cache_and_mends_it(tiny, tmp_path):
    warm_up(DType.FLOAT32)
    kernels = tmp_path / "muntin" / "kernels" / jit._hash_of_sources()
    shutil.copytree(cache_root() / "kernels" / kernels.name, kernels)
    truncated = {file: file.stat().st_size // 2 for file in kernels.iterdir()}
    for file, size in truncated.items():
        os.truncate(file, size)
    serve_one_request(tiny("llama"), cache=tmp_path)
    mended = {file.name.split("-")[0] for file, size in truncated.items() if file.stat().st_size > size}
    assert mended == {"work", "dismiss", "sample_token", "_checksum"}


def test_a_model_loads_with_a_file_in_the_place_of_the_kernel_cache(tiny, tmp_path):
    (tmp_path / "muntin").touch()
    serve_one_request(tiny("llama"), cache=tmp_path)
