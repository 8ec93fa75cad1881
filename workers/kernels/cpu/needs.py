"""What these kernels ask of the machine and of the model. Compiles nothing."""

from kvcache.dtype import DType
from workers import cpu_info
from workers.model.description import Attention, find
from workers.model.tensors import ExpertMatrices, Norm
from workers.spec import EngineSpec


def unmet_need(spec: EngineSpec) -> str | None:
    if not cpu_info.has_tuned_kernels():
        return "Linux on an x86-64 processor with AVX2"
    if spec.dtype is DType.FLOAT16:
        return "bfloat16 or float32"
    if spec.geometry.page_size % 16:
        return "a page_size that is a multiple of 16"
    if any(norm.width % 16 for norm in find(spec.model, Norm)):
        return "a hidden size, and other normed widths, that are multiples of 16"
    if any(attention.head_dim % 32 for attention in find(spec.model, Attention)):
        return "heads whose width is a multiple of 32"
    if any(
        each.packing and (each.inputs % 8 or each.packing.block[1] % 8) for each in find(spec.model, ExpertMatrices)
    ):
        return "quantised experts whose widths and blocks are multiples of 8"
    return None
