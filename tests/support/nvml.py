"""A machine with GPUs, as the processes that get these variables see it.

The driver is a real libnvidia-ml.so.1, which pynvml and Ray load as they would NVIDIA's. A process keeps the first one
that it loads, so it is never given to the tests' own process.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

MIB = 1 << 20

LIBRARY = r"""
#include <stdio.h>
#include <string.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_FOUND = 6, LIBRARY_NOT_FOUND = 12, GPU_IS_LOST = 15 };
typedef struct { const char *name, *uuid; unsigned long long free; int major, minor, lost; } Card;
typedef struct { unsigned long long total, free, used; } Memory;

static Card cards[] = { CARDS };
static const unsigned count = sizeof cards / sizeof *cards;
static int sessions;

#define ANSWER(action) { if (!sessions) return UNINITIALIZED; action; return SUCCESS; }

int nvmlInitWithFlags(unsigned flags) { sessions += !INIT_ERROR; return INIT_ERROR; }
int nvmlShutdown(void) ANSWER(sessions--)
int nvmlSystemGetDriverVersion(char *text, unsigned size) ANSWER(snprintf(text, size, "%s", DRIVER))
int nvmlSystemGetCudaDriverVersion_v2(int *version) ANSWER(if (!CUDA) return LIBRARY_NOT_FOUND; *version = CUDA)
int nvmlDeviceGetCount_v2(unsigned *number) ANSWER(*number = count)
int nvmlDeviceGetName(Card *card, char *text, unsigned size) ANSWER(snprintf(text, size, "%s", card->name))
int nvmlDeviceGetUUID(Card *card, char *text, unsigned size) ANSWER(snprintf(text, size, "%s", card->uuid))

int nvmlDeviceGetCudaComputeCapability(Card *card, int *major, int *minor)
    ANSWER(*major = card->major; *minor = card->minor)

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **card)
    ANSWER(if (index >= count) return INVALID_ARGUMENT; *card = cards + index)

int nvmlDeviceGetHandleByUUID(const char *uuid, Card **card) {
    for (unsigned index = 0; index < count; index++)
        if (!strcmp(uuid, cards[index].uuid)) return nvmlDeviceGetHandleByIndex_v2(index, card);
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Card *card, Memory *memory) {
    if (card->lost) return GPU_IS_LOST;
    ANSWER(memory->free = card->free; memory->used = 1 << 30; memory->total = memory->free + memory->used)
}
"""


@dataclass(frozen=True)
class Card:
    free_mib: float
    name: str = "Logical GPU"
    capability: tuple[int, int] = (8, 0)
    lost: bool = False  # It has fallen off the bus.


def uuid_of(index):
    return f"GPU-{index:08x}-0000-0000-0000-000000000000"


def driver(folder, cards, version="580.65.06", cuda=13_000, init_error=0):
    """Build the driver, and return the variable that makes it found. A `cuda` of 0 means that libcuda is missing."""
    rows = (
        f'{{"{card.name}", "{uuid_of(index)}", {int(card.free_mib * MIB)}, {card.capability[0]}, '
        f"{card.capability[1]}, {int(card.lost)}}}"
        for index, card in enumerate(cards)
    )
    macros = {"CARDS": ", ".join(rows), "DRIVER": f'"{version}"', "CUDA": cuda, "INIT_ERROR": init_error}
    flags = (f"-D{name}={value}" for name, value in macros.items())
    command = ["gcc", "-shared", "-fPIC", *flags, "-o", folder / "libnvidia-ml.so.1", "-x", "c", "-"]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    return {"LD_LIBRARY_PATH": _ahead(folder, os.environ.get("LD_LIBRARY_PATH"))}


def torch_built_for(folder, cuda, python_path):
    """Return the variables under which torch claims to be 2.13.0 for that CUDA, and Triton's interpreter is off."""
    installed = Path(find_spec("torch").origin).parent
    copy = folder / "packages/torch"
    copy.mkdir(parents=True)
    for entry in installed.iterdir():
        if entry.name not in ("version.py", "__pycache__"):
            (copy / entry.name).symlink_to(entry)
    constants = (installed / "version.py").read_text()
    for name, value in (("__version__", "2.13.0"), ("cuda", cuda)):
        constants = re.sub(rf"^({name}\b.*= ).*$", rf"\g<1>{value!r}", constants, flags=re.MULTILINE)
    (copy / "version.py").write_text(constants)
    return {"PYTHONPATH": _ahead(copy.parent, python_path), "TRITON_INTERPRET": "0"}


def _ahead(folder, search_path):
    return f"{folder}:{search_path}" if search_path else str(folder)
