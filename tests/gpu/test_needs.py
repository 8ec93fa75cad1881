"""When a GPU gets the reference kernels instead, and is told why, and which assembler it gets."""

import json
import os
import shutil
from unittest.mock import patch

import pytest

from kvcache.dtype import DType
from tests.support.models import TINY
from workers.kernels.gpu.needs import unmet_need
from workers.model.folder import describe


@pytest.mark.parametrize(
    ("head_dim", "dtype", "capability", "need"),
    [
        (512, "float32", None, None),
        (36, "bfloat16", (9, 0), "a multiple of 8"),
        (576, "bfloat16", (9, 0), "up to 512"),
        (64, "float16", (7, 0), "capability 7.5"),
        (64, "bfloat16", (7, 5), "capability 8.0"),
        (512, "float32", (7, 5), "capability 8.0"),
        (512, "float16", (7, 5), "C compiler"),
        (512, "float32", (8, 0), "C compiler"),
    ],
)
def test_the_first_unmet_need_is_named(tmp_path, monkeypatch, head_dim, dtype, capability, need):
    pytest.importorskip("triton")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "max_position_embeddings": 64}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": head_dim} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLM"]}))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    found = unmet_need(describe(tmp_path), DType(dtype), capability)
    assert need in found if need else found is None


@pytest.mark.parametrize(
    ("key", "value"), [("linear_key_head_dim", 256), ("linear_value_head_dim", 36), ("linear_conv_kernel_dim", 17)]
)
def test_a_recurrent_layer_of_an_unsupported_shape_is_named_by_its_key(tmp_path, key, value):
    config = TINY["qwen3_5"]().to_dict() | {"architectures": ["Qwen3_5ForCausalLM"], key: value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert key in unmet_need(describe(tmp_path), DType.BFLOAT16, (9, 0))


@pytest.mark.parametrize(
    ("capability", "torch_cuda", "chosen", "is_newer"),
    [
        ((9, 0), "99.0", None, True),
        ((8, 9), "99.0", None, False),
        ((9, 0), "11.8", None, False),
        ((9, 0), "99.0", "/own", False),
    ],
)
def test_hopper_gets_the_newer_assembler_if_the_driver_can_load_its_code(capability, torch_cuda, chosen, is_newer):
    knobs = pytest.importorskip("triton").knobs
    from workers.kernels.gpu.assembler import prefer_newer_ptxas
    from workers.kernels.gpu.chip import Chip

    with (
        patch.dict(os.environ, {"TRITON_PTXAS_PATH": chosen} if chosen else {}),
        patch("torch.version.cuda", torch_cuda),
    ):
        prefer_newer_ptxas(Chip(capability, sm_count=132))
        assert os.environ.get("TRITON_PTXAS_PATH") == (knobs.nvidia.ptxas_blackwell.path if is_newer else chosen)
