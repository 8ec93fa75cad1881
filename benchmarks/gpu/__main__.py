"""Check the Triton kernels and the engine on a GPU, and time them. Needs no Ray, no pydantic and no download."""

import argparse
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import transformers
import triton

from benchmarks.gpu import timing
from tests.gpu import rig, serving
from tests.gpu.cases import CASES
from tests.support.models import TINY, write_tiny
from workers.kernels.selection import device_of
from workers.spec import DeviceKind, Seat


def checks(root: Path, dtypes: list[str]) -> Iterator[tuple[str, Callable[[], object]]]:
    def tiny(family: str) -> Path:
        if not (folder := root / family).exists():
            write_tiny(family, folder)
            if family == "gpt_oss" and not hasattr(transformers.GptOssConfig, "swiglu_limit"):
                # transformers 5.17 clamps at 7, whatever the config says.
                transformers.GptOssConfig.from_pretrained(folder, swiglu_limit=7.0).save_pretrained(folder)
        return folder

    def engine(family: str, tp_size: int) -> None:
        with serving.on_triton(tiny(family), tp_size=tp_size) as running:
            serving.check_across_a_rebuild(running, tiny(family))

    for name, case in CASES.items():
        for each in dtypes:
            yield f"kernel {name} {each}", partial(rig.check, case, getattr(torch, each))
    for family in TINY:
        yield f"engine {family} across a rebuild", partial(engine, family, tp_size=1)
    for family in ("llama", "gpt_oss", "deepseek_v4") if torch.cuda.device_count() > 1 else ():
        yield f"engine {family} on two cards", partial(engine, family, tp_size=2)
    yield f"engine accuracy in {dtypes[-1]}", lambda: serving.check_accuracy(tiny("qwen3"), dtypes[-1])
    yield "engine waits only for tokens", lambda: serving.check_that_only_the_fetch_waits(tiny("gemma3"))


def passes(name: str, work: Callable[[], object]) -> bool:
    try:
        work()
    except Exception:
        print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok      {name}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="run only what has one of these in its name: kernel, engine, time...")
    only = parser.parse_args().only or [""]
    device = device_of(Seat(DeviceKind.GPU))
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. With TRITON_INTERPRET=1 the checks run on the CPU, slowly.")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as an engine does
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    on_card = device.type == "cuda"
    dtypes = [each for each in rig.DTYPES if on_card or each != "bfloat16"]
    dtype = dtypes[-1]
    print(torch.cuda.get_device_name(device) if on_card else "Triton's interpreter: the times mean nothing", end="; ")
    print(dtype, *(f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers)), sep="; ")
    with tempfile.TemporaryDirectory() as folder:
        everything = [*checks(Path(folder), dtypes), *timing.Bench(device, dtype, Path(folder)).timings()]
        results = [passes(name, work) for name, work in everything if any(word in name for word in only)]
    print(f"{sum(results)} of {len(results)} passed")
    sys.exit(not (results and all(results)))


if __name__ == "__main__":
    main()
