"""LoRA adapters in an engine, against PEFT."""

import os
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import adapters
from tests.support.adapters import write_adapter
from tests.support.cases import sampled
from tests.support.engines import running
from tests.support.gguf_files import write_dequantised, write_gguf, write_tiny_checkpoint
from tests.support.models import SMOLLM, TINY, download, tokens
from tests.support.oracle import TOLERANCE
from tests.support.pooling_models import write_pooling
from tests.support.quantised import QUANTISED, write_quantised
from workers.messages import PoolingRequest, Request, Sampling
from workers.model.description import ModelError
from workers.model.folder import describe
from workers.model.peft import read_adapter

BACK_ENDS = ("reference", "cpu")
PROMPTS = [tokens(length, seed=length) for length in (3, 90)]

_MLP = ["gate_proj", "up_proj", "down_proj"]
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_QWEN = r".*\.((q|k|v|o|out|gate|up|down)_proj|in_proj_\w+|shared_expert_gate)"
_TARGETS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "gpt_neo": ["q_proj", "k_proj", "v_proj", "out_proj", "c_fc", "c_proj"],
    "gpt_oss": _ATTENTION,
    "deepseek_v4": r".*\.(q_a_proj|q_b_proj|kv_proj|o_b_proj|weights_proj|gate_proj|up_proj|down_proj)",
    "gemma4": [*_ATTENTION, *_MLP, "per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"],
    "gemma4_experts": r".*\.((q|k|v|o|mlp\.gate|mlp\.up|mlp\.down)_proj|router\.proj)",
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "mixtral"], _QWEN),
}


@pytest.fixture(scope="module")
def pair_for(tmp_path_factory):
    """A function that gives two adapters for a base. One updates every linear layer, and the other has odd options."""

    @cache
    def write(base, family="llama"):
        targets = _TARGETS.get(family, _ATTENTION + _MLP)
        some = r".*\.(1\..*\.(kv_proj|v_proj|c_attn)|0\..*(mlp|experts)\.(up_proj|c_fc)|o_proj)|lm_head"
        if family in ("qwen3_next", "qwen3_moe"):  # There PEFT takes the MLPs' names to mean the experts too.
            targets = r".*\.((q|k|v|o|out)_proj|in_proj_\w+|shared_expert_gate)"
            some = r".*\.(v_proj|in_proj_qkvz)|lm_head"
        return [
            write_adapter(base, tmp_path_factory.mktemp("all"), seed=1, target_modules=targets),
            write_adapter(base, tmp_path_factory.mktemp("some"), seed=2, target_modules=some, r=5, use_rslora=True),
        ]

    return write


def loaded(engine, served, folders):
    """Give the engine the adapters in `folders`, and return their keys by folder. None stands for the base."""
    specs = [read_adapter(folder, describe(served)) for folder in folders]
    assert engine.adapters.set(specs) == {}
    return {None: None} | {folder: spec.key for folder, spec in zip(folders, specs, strict=True)}


def generate(engine, cases, keys, count=5):
    """Run each (adapter, prompt) of `cases` at once, and return their outputs."""
    requests = [
        Request(str(index), prompt, count, Sampling(logprobs=0), adapter=keys[adapter])
        for index, (adapter, prompt) in enumerate(cases)
    ]
    outputs = engine.generate(requests)
    return [outputs[request.id] for request in requests]


def check(base, adapter, prompt, output):
    adapters.check(base, adapter, prompt, output.tokens, [each.chosen for each in output.logprobs])


def assert_mixed_batch_matches(base, folders, served=None, prompts=PROMPTS, **options):
    """The base and the adapters share steps, and each matches PEFT. `served` is a quantised form of `base`."""
    cases = [(adapter, prompt) for prompt in prompts for adapter in (None, *folders)]
    with running(served or base, max_running_requests=len(cases), max_prefill_length=128, **options) as engine:
        keys = loaded(engine, served or base, folders)
        run, slots = engine.runner.run, []
        engine.runner.run = lambda batch: (
            slots.append(set([] if batch.adapters is None else batch.adapters)) or run(batch)
        )
        outputs = generate(engine, cases, keys)
    assert max(map(len, slots)) == len(keys)
    for (adapter, prompt), output in zip(cases, outputs, strict=True):
        check(base, adapter, prompt, output)
        if adapter:  # The test would mean nothing if the base were right too.
            with_it, without = (adapters.logprobs(base, each, prompt, output.tokens) for each in (adapter, None))
            assert (with_it - without)[range(len(output.tokens)), output.tokens].abs().max() > 30 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "back_end", "tp_size"),
    sampled(
        list(product([name for name in TINY if name != "long_gemma3"], BACK_ENDS, [1, 2])),  # That has one head.
        always=[
            *product(["llama"], BACK_ENDS, [1, 2]),
            *product(["qwen2", "gpt2", "gemma4", "gemma4_experts", "deepseek_v4"], ["cpu"], [1]),
            *product(["gpt2", "qwen3_5_moe", "qwen3_next"], ["cpu"], [2]),
        ],
    ),
)
def test_two_adapters_and_the_base_in_one_batch_each_match_peft(tiny, pair_for, family, back_end, tp_size):
    base = tiny(family)
    assert_mixed_batch_matches(base, pair_for(base, family), reference=back_end == "reference", tp_size=tp_size)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_any_rank_and_peft_s_patterns_match(tiny, tmp_path, back_end):
    base = tiny("llama")
    options = {
        "one": {"r": 1, "lora_alpha": 0.5},
        "large": {"r": 259, "use_rslora": True},
        "patterns": {
            "rank_pattern": {r"^model\.layers\.0\.self_attn\.q_proj": 3, "q_proj": 17, "_proj": 99, "up_proj": 33},
            "alpha_pattern": {"layers.1.mlp.down_proj": 40, "(k|v)_proj": 3},
        },
        "last_layer": {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": 1},
        "first_layer": {"target_modules": _MLP, "layers_to_transform": [0], "exclude_modules": ["up_proj"]},
    }
    folders = [write_adapter(base, tmp_path / name, **each) for name, each in options.items()]
    assert_mixed_batch_matches(base, folders, reference=back_end == "reference")


@pytest.mark.parametrize(
    ("name", "back_end", "tp_size"),
    sampled(
        list(product(QUANTISED, BACK_ENDS, [1, 2])),
        always=[*product(["fbgemm_fp8", "awq", "compressed_int4"], ["cpu"], [1]), ("gptq_desc_act", "cpu", 2)],
    ),
)
def test_adapters_on_a_quantised_base_match_peft_on_its_twin(tiny, pair_for, tmp_path, name, back_end, tp_size):
    packed, plain = write_quantised(name, tiny, tmp_path)
    folders = pair_for(plain, QUANTISED[name].family)
    assert_mixed_batch_matches(plain, folders, served=packed, reference=back_end == "reference", tp_size=tp_size)


@pytest.mark.parametrize(
    ("family", "back_end", "tp_size"),
    sampled(
        list(
            product(
                ["llama", "qwen2", "gemma4", "gemma4_experts", "gpt_oss", "qwen3_moe", "mixtral"], BACK_ENDS, [1, 2]
            )
        ),
        always=[("llama", "cpu", 1)],  # Its query and key rows are stored in another order.
    ),
)
def test_adapters_on_a_gguf_base_match_peft_on_its_twin(pair_for, tmp_path, family, back_end, tp_size):
    folder = write_tiny_checkpoint(family, tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf", "Q4_0")
    plain = write_dequantised(folder, file, tmp_path / "plain")
    folders = pair_for(plain, family)
    assert_mixed_batch_matches(plain, folders, served=file, reference=back_end == "reference", tp_size=tp_size)


def test_on_a_hybrid_from_gguf_an_adapter_may_update_all_but_gated_delta_net(tmp_path):
    folder = write_tiny_checkpoint("qwen3_5", tmp_path / "model")
    file = write_gguf(folder, tmp_path / "model.gguf")
    with pytest.raises(ModelError, match=r"linear_attn\.in_proj_a; LoRA on a Gated DeltaNet layer .* GGUF base"):
        read_adapter(write_adapter(folder, tmp_path / "all"), describe(file))
    usual = write_adapter(folder, tmp_path / "usual", target_modules=_ATTENTION + _MLP)
    assert_mixed_batch_matches(folder, [usual], served=file, reference=True)


@pytest.mark.slow
def test_adapters_of_a_real_model_match_peft(tmp_path):
    base = download(SMOLLM)
    folders = [
        write_adapter(base, tmp_path / "all", seed=1, strength=0.1, r=16),
        write_adapter(base, tmp_path / "some", seed=2, target_modules=["q_proj", "v_proj"], use_rslora=True),
    ]
    assert_mixed_batch_matches(base, folders, prompts=[tokens(40, seed=1, below=49_152)])


@pytest.fixture
def tier():
    descriptor = os.memfd_create("tier")
    os.ftruncate(descriptor, 64 << 20)
    yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    os.close(descriptor)


def hits(engine, base, keys, order):
    """Ask each adapter of `order` in turn for the same prompt, check its reply, and return its cached tokens."""
    prompt = tokens(200, seed=1)
    outputs = [generate(engine, [(adapter, prompt)], keys)[0] for adapter in order]
    for adapter, output in zip(order, outputs, strict=True):
        check(base, adapter, prompt, output)
    return [output.cached_tokens for output in outputs]


@pytest.mark.parametrize(("family", "tp_size"), [("llama", 1), ("llama", 2), ("mistral", 1)])
def test_only_the_same_adapter_gets_a_cache_hit(tiny, pair_for, family, tp_size):
    base = tiny(family)
    first, second = pair_for(base, family)
    with running(base, tp_size=tp_size) as engine:
        keys = loaded(engine, base, [first, second])
        assert hits(engine, base, keys, [first, None, second] * 2) == [0, 0, 0, 192, 192, 192]


def test_an_adapter_gets_no_hit_from_the_one_whose_slot_it_takes(tiny, pair_for):
    base = tiny("llama")
    first, second = pair_for(base, "llama")
    with running(base) as engine:
        found = [hits(engine, base, loaded(engine, base, [each]), [each]) for each in (first, second, first)]
    assert found == [[0], [0], [192]]


def test_only_the_same_adapter_gets_a_hit_from_the_host_tier(tiny, pair_for, tier):
    base = tiny("llama")
    first, second = pair_for(base, "llama")
    with running(base, host_tier=tier) as engine:
        assert hits(engine, base, loaded(engine, base, [first, second]), [first]) == [0]
    with running(base, host_tier=tier) as engine:  # The two have changed slots.
        assert hits(engine, base, loaded(engine, base, [second, first]), [second, None, first]) == [0, 0, 192]


POOLING_BASES = ["bert", "qwen3_embedder", "xlm_roberta_reranker"]


@pytest.mark.parametrize(
    ("name", "back_end", "tp_size"),
    sampled(list(product(POOLING_BASES, BACK_ENDS, [1, 2])), always=list(product(POOLING_BASES, ["cpu"], [1]))),
)
def test_adapters_of_a_pooling_model_in_one_step_match_peft(tmp_path, name, back_end, tp_size):
    base = write_pooling(name, tmp_path / "base")
    everywhere = r".*layers?\.\d+\..*(query|key|value|dense|_proj)|pooler\.dense"
    folders = [
        write_adapter(base, tmp_path / "all", seed=1, target_modules=everywhere),
        write_adapter(base, tmp_path / "some", seed=2, target_modules=["value", "v_proj"], r=3),
    ]
    inputs = [[token + 1 for token in tokens(length, seed=length, below=300)] for length in (2, 70)]  # 1 is padding.

    @torch.no_grad()
    def expected(adapter, ids):
        output = adapters.adapted(base, adapter)(input_ids=torch.tensor([ids]))
        if name.endswith("reranker"):
            return output.logits[0]
        states = output.last_hidden_state[0]
        return torch.nn.functional.normalize(states.mean(0) if name == "bert" else states[-1], dim=0)

    with running(base, reference=back_end == "reference", tp_size=tp_size, max_prefill_length=512) as engine:
        keys = loaded(engine, base, folders)
        outputs = engine.pool(PoolingRequest(str(adapter), inputs, adapter=key) for adapter, key in keys.items())
    for adapter in keys:
        results = outputs[str(adapter)].pooled
        np.testing.assert_allclose(results, [expected(adapter, ids) for ids in inputs], atol=1e-4, rtol=0)
        assert adapter is None or np.abs(results - outputs["None"].pooled).max() > 0.01


def test_adapters_attach_to_weights_from_the_weight_cache(tiny, pair_for, tmp_path, monkeypatch):
    monkeypatch.setenv("MUNTIN_WEIGHT_CACHE_DIR", str(tmp_path))
    base = tiny("llama")
    for _ in ("miss", "hit"):
        assert_mixed_batch_matches(base, pair_for(base, "llama"), weight_cache_bytes=1 << 30)
        assert list(tmp_path.glob("*.weights"))
