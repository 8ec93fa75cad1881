"""Work for the matrix kernel in every format: dense layers, embeddings and experts. See `tests.gpu.cases`."""

from dataclasses import replace
from functools import partial

import torch

from kvcache.expert_slots import ExpertSlots
from tests.support.random_weights import random_packed
from workers.kernels.interface import Expert, ExpertLayers
from workers.kernels.packing import Weights
from workers.model.description import Activation, ActivationKind
from workers.model.quantisation import GGUF_FORMATS, MXFP4, WHOLE_ROW, QuantFormat, ScaleType, fp8_format

CLAMPED = Activation(ActivationKind.SILU, limit=1.5, offset=1.0, sharpness=1.702)

FORMATS = GGUF_FORMATS | {
    "fp8-blocks": fp8_format(128),
    "fp8-rows": fp8_format(),
    "awq": QuantFormat("AWQ", bits=4, block=128, has_zero_points=True),
    "gptq-act-order": QuantFormat("GPTQ", bits=4, block=64, has_zero_points=True, is_reordered=True),
    "int4-96": QuantFormat("INT4", bits=4, block=96, zero=8, scale_type=ScaleType.BFLOAT16),
    "int8-rows": QuantFormat("INT8", bits=8, block=WHOLE_ROW, has_zero_points=True, scale_type=ScaleType.FLOAT32),
    "Q5_K-sliced": replace(GGUF_FORMATS["Q5_K"], block=32),  # as a rank holds it whose columns begin inside a block
}


def random_weights(rig, packing, outputs, inputs, bias=True):
    if packing:
        return random_packed(packing, outputs, inputs, rig.generator, bias=bias)
    return Weights(rig.random(outputs, inputs, scale=inputs**-0.5), rig.random(outputs, scale=0.3) if bias else None)


def dense(rig, packing, inputs=1056, counts=(3, 70)):
    """Few rows split the inputs among programs. The last tile and the last block of each row are partial."""
    kernels = rig.start()
    matrix = kernels.matrix([random_weights(rig, packing, outputs=77, inputs=inputs)])
    results = []
    for count in counts:
        rows = rig.random(count, inputs + 16)
        rows[1:2] = torch.nan
        results.append(kernels.linear(kernels.columns(rows, range(16, inputs + 16)), matrix))
    return torch.cat(results)


def mixed_parts(rig, inputs=1024):
    """Parts that differ in format, in having a bias or in the order of their inputs, and a gate of another format."""
    kernels = rig.start()
    part = partial(random_weights, rig, inputs=inputs)
    q4, q6, reordered = FORMATS["Q4_K"], FORMATS["Q6_K"], FORMATS["gptq-act-order"]
    first = part(reordered, 8)
    parts = [part(q4, 40), part(q4, 9), part(q4, 3, bias=False), part(None, 5), part(q6, 24), part(reordered, 8), first]
    fused = kernels.matrix([*parts, replace(part(reordered, 16), input_order=first.input_order)])
    gated = kernels.matrix([part(q4, 33)], gate=part(q6, 33))
    results = []
    for rows in (rig.random(2, inputs), rig.random(18, inputs)):
        results.append(torch.cat([kernels.linear(rows, fused), kernels.linear(rows, gated, CLAMPED)], dim=1))
    return torch.cat(results)


def embedding(rig, packing, width=288):
    """Some of the tokens lie in other ranks' parts of the vocabulary."""
    kernels = rig.start()
    vocabulary = range(5, 325)
    table = kernels.matrix([random_weights(rig, packing, outputs=len(vocabulary), inputs=width, bias=False)])
    return rig.run(partial(kernels.embed, table, vocabulary, 3.0, None), width, [(37, 7, 0), (1, 1, 1)])


def moe(rig, gate=None, up=None, down=None, hidden=160, inner=96):
    kernels = rig.start()
    weights = partial(random_weights, rig)
    held = kernels.experts(
        [
            Expert(gate=weights(gate, inner, hidden), up=weights(up, inner, hidden), down=weights(down, hidden, inner))
            for _ in range(5)
        ],
        count=5,
    )
    results = []
    for count in (2, 90):
        chosen = torch.randint(-1, 7, (count, 3), generator=rig.generator).to(rig.device)  # some are other ranks'
        chosen[chosen == 3] = 1  # one expert has no row, and one has more than a tile
        chosen[:, 0] = 1
        rows = rig.random(count, hidden)
        rows[1] = torch.nan
        results.append(kernels.moe(rows, torch.cat([chosen, rig.random(count, 3).abs()], dim=1), held, CLAMPED))
    return torch.cat(results)


def many_experts(rig, experts, top_k):
    """Most experts have no row, and the last one has all."""
    kernels = rig.start()
    weights = partial(random_weights, rig, None, outputs=16, inputs=16, bias=False)
    held = kernels.experts([Expert(gate=weights(), up=weights(), down=weights()) for _ in range(experts)], experts)
    scores = torch.rand(3, experts, generator=rig.generator).to(rig.device)
    scores[:, -1] = 1
    routing_weights, chosen = scores.topk(top_k)
    return kernels.moe(rig.random(3, 16), torch.cat([chosen, routing_weights], dim=1), held, CLAMPED)


def expert_slots(rig, slots, formats=(None, MXFP4, None), experts=4, width=32):
    """Layers of different sizes share a few slots, in steps that fetch their misses and in steps that stream."""
    kernels = rig.start()
    layers = []
    for packing in formats:
        weights = partial(random_weights, rig, packing, outputs=width, inputs=width)
        layers.append(kernels.experts([Expert(weights(), weights(), weights()) for _ in range(experts)], experts))
    if not rig.is_reference:
        size = ExpertSlots(slots, len(layers), experts, slot_bytes=0, all_bytes=0, is_file_backed=False)
        kernels.cache_experts(ExpertLayers(layers, streaming_rows=8, are_mapped=False), size)
    inputs = rig.inputs(width)
    routes = [rig.inputs(experts + 1).topk(2) for _ in layers]  # The last expert is another rank's.
    routes = [torch.cat([chosen, weights], dim=1) for weights, chosen in routes]

    def forward():
        rows = kernels.look_up(inputs)
        each_layer = zip(layers, routes, strict=True)
        return torch.cat(
            [kernels.moe(rows, kernels.look_up(table), held, CLAMPED) for held, table in each_layer], dim=1
        )

    return rig.run(forward, len(layers) * width, [(1, 0, 0), (1, 1, 0), (5, 6, 1), (1, 0, 0), (0, 1, 1)])


MATRIX_CASES = {
    **{f"dense-{name}": partial(dense, packing=packing) for name, packing in FORMATS.items()},
    "dense-every-tiling": partial(dense, packing=FORMATS["Q4_K"], inputs=4096, counts=(1, 16, 17, 64, 65, 257)),
    "dense-mixed-parts": mixed_parts,
    **{f"embedding-{name}": partial(embedding, packing=FORMATS[name]) for name in ("Q6_K", "Q8_0", "gptq-act-order")},
    "moe-float": moe,
    "moe-slots-least": partial(expert_slots, slots=4),
    "moe-slots-streaming": partial(expert_slots, slots=9),
    "moe-256-top-8": partial(many_experts, experts=256, top_k=8),
    "moe-512-top-10": partial(many_experts, experts=512, top_k=10),
    "moe-fp8": partial(moe, **dict.fromkeys(("gate", "up", "down"), fp8_format(128))),
    "moe-fp4": partial(moe, gate=MXFP4, up=MXFP4, down=MXFP4),
    "moe-mixed": partial(moe, gate=FORMATS["Q5_K"], up=FORMATS["IQ4_XS"], down=FORMATS["gptq-act-order"]),
}
