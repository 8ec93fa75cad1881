"""What the tuned CPU kernels require of the machine and of the model. Importing this compiles nothing."""

from kvcache.dtype import DType
from workers import cpu_info
from workers.model.description import Attention, find
from workers.model.linear_attention import GatedDeltaNet
from workers.model.tensors import Norm
from workers.spec import EngineSpec

TAPS = 4
"""The tokens that a recurrent layer's convolution spans. As a constant, it makes that kernel a third faster."""


def unmet_need(spec: EngineSpec) -> str | None:
    """Return the first requirement that is not met, in words for a log message, or None if all are."""
    if not cpu_info.has_tuned_kernels():
        return "Linux on an x86-64 processor with AVX2"
    if spec.dtype is DType.FLOAT16:
        return "bfloat16 or float32"
    if spec.geometry.page_size % 16:
        return "a page_size that is a multiple of 16"
    drafter = spec.speculation.drafter
    models = (spec.model, drafter.model) if drafter and drafter.model.assistant else spec.model  # They share kernels.
    if any(norm.width % 16 for norm in find(models, Norm)):
        return "a hidden size, and other normed widths, that are multiples of 16"
    if any(attention.head_dim % 32 for attention in find(spec.model, Attention)):
        return "a head_dim that is a multiple of 32"
    if any(net.key_dim % 16 or net.value_dim % 32 for net in find(spec.model, GatedDeltaNet)):
        return "a linear_key_head_dim that is a multiple of 16, and a linear_value_head_dim that is a multiple of 32"
    if any(net.taps != TAPS for net in find(spec.model, GatedDeltaNet)):
        return f"a linear_conv_kernel_dim of {TAPS}"
    return None
