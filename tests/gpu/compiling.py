"""Compiling for a chip that is not there: `python -m tests.gpu.compiling 89 bfloat16 CASE_OR_MODEL_FOLDER...`

The launches are the real ones, but each only compiles. One line of JSON describes each kernel. It takes a process of
its own, since Triton decides at import whether it interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.gpu.cases import CASES
from tests.gpu.lora_serving import write_random_adapter
from tests.gpu.pooling_serving import pooled
from tests.gpu.rig import Rig
from tests.support.engines import rebuild, running
from tests.support.models import tokens
from tests.support.speculation import KnowingProposer, always_drafting, speculation
from workers.engine.pooling import PoolingEngine
from workers.kernels.gpu.chip import Chip
from workers.kernels.gpu.sampling import fill_placeholders
from workers.messages import Request, Sampling
from workers.model.folder import describe
from workers.spec import DeviceKind


def _zero_placeholders(token_ids, sampled):
    """The kernel only compiles, but the look-ups after it are torch's own, and they refuse a placeholder."""
    fill_placeholders(token_ids, sampled)
    token_ids.clamp_(min=0)


def _registers(kernel):
    """Return a thread's registers, and the bytes of its stack, to which it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "stack": int(stack)}


class Compiler:
    def __init__(self, capability, dtype):
        self._chip = Chip(divmod(capability, 10), 108)
        self._dtype = dtype
        self._seen = set()
        self._occasion = ""
        target = GPUTarget("cuda", capability, 32)
        launch = triton.JITFunction.run
        triton.runtime.driver.set_active(
            SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
        )
        triton.JITFunction.run = lambda *args, **keys: self._report(launch(*args, **keys | {"warmup": True}))

    def case(self, name):
        self._occasion = name
        CASES[name](Rig(getattr(torch, self._dtype), device=torch.device("cpu"), chip=self._chip))

    def model(self, folder):
        """Report what is compiled while a model and then an adapter load, and what is compiled while they serve."""
        self._occasion = "load"
        options = {"dtype": self._dtype, "kind": DeviceKind.GPU, "max_prefill_length": 256}
        if not describe(folder).pooler:
            options["speculation"] = speculation(max_tokens=15)
        if folder.name.startswith("sparse_deepseek_v4"):
            options["hot_buffer_size"] = 16
        with (
            patch("workers.engine.model_runner.device_of", return_value=torch.device("cpu")),
            patch("workers.kernels.gpu.sampling.fill_placeholders", _zero_placeholders),
            patch.object(Chip, "of", return_value=self._chip),
            running(folder, **options) as engine,
            tempfile.TemporaryDirectory() as scratch,
        ):
            graphs = engine.runner.kernels.graphs
            for shape in graphs._shapes:  # On a card, each capture begins with such a pass.
                graphs._forward(shape)
            engine.runner.kernels.warm_up(engine.runner.run)
            if "speculation" in options:
                always_drafting(engine, KnowingProposer(lambda request: [1] * 3, vocabulary=300))
            self._serve(engine, adapter=None)
            if not isinstance(engine, PoolingEngine) and engine.cache.geometry.experts:
                rebuild(engine, expert_slots="least")
                self._serve(engine, adapter=None)
            self._occasion = "adapter"
            adapter = write_random_adapter(describe(folder), Path(scratch, "adapter"), rank=5)
            engine.adapters.set([adapter])
            self._serve(engine, adapter.key)

    def _serve(self, engine, adapter):
        self._occasion = "request"
        sampling = Sampling(temperature=1.0, presence_penalty=1, logprobs=0)
        for lengths in ([1], [2], [16, 17, 1], [100], [700, 33, 5, 5, 5]):
            prompts = [tokens(length, seed) for seed, length in enumerate(lengths)]
            if isinstance(engine, PoolingEngine):
                pooled(engine, [prompt[:256] for prompt in prompts], adapter=adapter)
            else:
                engine.generate(Request(str(i), each, 3, sampling, adapter=adapter) for i, each in enumerate(prompts))

    def _report(self, kernel):
        if kernel.hash not in self._seen:
            self._seen.add(kernel.hash)
            lines = [line.split() for line in kernel.asm["ptx"].splitlines()]
            words = {word for line in lines for word in line[:2]}
            prefixes = ("ld.global", "cp.async.c", "mma.", "wgmma.mma", "tcgen05.mma")
            report = {
                "occasion": self._occasion,
                "kernel": kernel.name,
                "shared": kernel.metadata.shared,
                **_registers(kernel),
                "instructions": sorted(word for word in words if word.startswith(prefixes)),
            }
            print(json.dumps(report), flush=True)


if __name__ == "__main__":
    compiler = Compiler(int(sys.argv[1]), sys.argv[2])
    for name in sys.argv[3:]:
        if name in CASES:
            compiler.case(name)
        else:
            compiler.model(Path(name))
