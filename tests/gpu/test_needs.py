"""When a GPU gets the reference kernels instead, and is told why."""

import json
import shutil

import pytest

from kvcache.dtype import DType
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
