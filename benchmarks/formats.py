"""The speed of one matrix product on a CPU in each weight format, as a multiple of bfloat16's."""

import time
from functools import partial
from statistics import median

import torch

from tests.support.cpu_kernels import batch_of, cpu_kernels
from tests.support.random_weights import random_packed
from workers.kernels.interface import Matrix
from workers.kernels.packing import AnyWeights, Weights
from workers.model.quantisation import GGUF_FORMATS, fp8_format

FORMATS = {"Q4_0": GGUF_FORMATS["Q4_0"], "Q8_0": GGUF_FORMATS["Q8_0"], "FP8": fp8_format(128)}
INPUTS, OUTPUTS = 2048, 8192
COPIES = 12
"""A step reads this many copies of the matrix, so that none stays in the processor's cache."""
ROWS = (1, 16, 128)
ROUNDS = 15


def main() -> None:
    generator = torch.Generator().manual_seed(0)
    weights: dict[str, AnyWeights] = {"bfloat16": Weights(torch.randn(OUTPUTS, INPUTS).bfloat16())}
    weights |= {name: random_packed(each, OUTPUTS, INPUTS, generator) for name, each in FORMATS.items()}
    table = torch.randn(max(ROWS), INPUTS)
    with cpu_kernels("bfloat16") as kernels:

        def forward(matrices: list[Matrix]) -> object:
            rows = kernels.look_up(table)
            return [kernels.linear(rows, matrix) for matrix in matrices][-1]

        steps = {
            name: kernels.compile(partial(forward, [kernels.matrix([each]) for _ in range(COPIES)]))
            for name, each in weights.items()
        }
        for count in ROWS:
            batch = batch_of([count])
            seconds: dict[str, list[float]] = {name: [] for name in steps}
            for name in [*steps] * ROUNDS:
                began = time.perf_counter()
                steps[name](batch)
                seconds[name].append(time.perf_counter() - began)
            plain = median(seconds.pop("bfloat16"))
            print(f"{count} rows: " + ", ".join(f"{name} {plain / median(each):.2f}" for name, each in seconds.items()))


if __name__ == "__main__":
    main()
