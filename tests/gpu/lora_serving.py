"""LoRA adapters in a whole engine. Needs neither pytest nor PEFT, since the GPU benchmark uses it."""

import hashlib
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.gpu.serving import on_triton
from tests.support.engines import running
from tests.support.models import tokens
from tests.support.oracle import TOLERANCE
from workers.messages import Request, Sampling
from workers.model.folder import describe
from workers.model.lora import AdapterSpec, LoRAUpdate, adaptable_layers

PREFILL = 28
"""A prefill limit that holds the prompts of `serve_while_adapters_change`, and needs few graphs."""


def write_random_adapter(model, file, rank, seed=0, head=True):
    """Write an adapter that updates every linear layer of a described model, and return its `AdapterSpec`."""
    generator = torch.Generator().manual_seed(seed)
    layers = adaptable_layers(model)
    tensors = {}
    updates = []
    for name, layer in {layer.name: layer for layer in (layers if head else layers[:-1])}.items():
        tensors[f"{name}.a"] = torch.randn(rank, layer.inputs, generator=generator) / layer.inputs**0.5
        tensors[f"{name}.b"] = torch.randn(layer.outputs, rank, generator=generator) / rank**0.5
        updates.append(LoRAUpdate(target=name, a=f"{name}.a", b=f"{name}.b", rank=rank, scale=0.2))
    save_file(tensors, file)
    return AdapterSpec(file, digest=hashlib.sha256(file.read_bytes()).hexdigest(), updates=tuple(updates))


def add(engine, request):
    engine.prepare(request, then=lambda queue: queue())


def serve_while_adapters_change(engine, first, second, third):
    """Return each finished request with its output.

    Two adapters arrive while a request is decoding. Then `second` is removed while the launched step uses it, and
    `third` takes its slot while the others go on.
    """
    requests = {}
    outputs = {}

    def start(name, adapter, prompt, reply):
        key = adapter and adapter.key
        requests[name] = Request(name, tokens(prompt, seed=0), reply, Sampling(logprobs=0), adapter=key)
        add(engine, requests[name])

    def step():
        for output in engine.step():
            output.merge_into(outputs)

    start("base", None, prompt=18, reply=6)
    step()
    assert engine.adapters.set([first, second]) == {}
    start("cancelled", second, prompt=2, reply=9)
    start("second", second, prompt=3, reply=1)
    start("first", first, prompt=18, reply=4)
    step()
    step()
    slot = engine.adapters.slot_of(second.key)
    engine.cancel(requests.pop("cancelled").id)
    assert engine.adapters.set([first, third]) == {}
    assert engine.adapters.slot_of(third.key) == slot
    start("third", third, prompt=3, reply=2)
    while engine.busy:
        step()
    assert all(len(outputs[name].tokens) == request.max_tokens for name, request in requests.items())
    return [(request, outputs[name]) for name, request in requests.items()]


def check_adapters_against_the_reference(folder, tp_size=1):
    with tempfile.TemporaryDirectory() as root:
        adapters = [write_random_adapter(describe(folder), Path(root, str(rank)), rank) for rank in (4, 16, 21)]
        with on_triton(folder, tp_size=tp_size, max_prefill_length=PREFILL) as engine:
            ours = serve_while_adapters_change(engine, *adapters)
        with running(folder, reference=True) as engine:
            exact = serve_while_adapters_change(engine, *adapters)
    for (_, output), (_, expected) in zip(ours, exact, strict=True):
        assert output.tokens == expected.tokens
        logprobs = ([each.chosen for each in result.logprobs] for result in (output, expected))
        torch.testing.assert_close(*map(torch.tensor, logprobs), atol=TOLERANCE, rtol=0)
