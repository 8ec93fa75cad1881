"""Multi-token prediction. A miswired drafter changes no reply, so its logits are compared with transformers'."""

import json
import shutil
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

from kvcache.dtype import DType
from tests.support import adapters, oracle
from tests.support.cases import sampled
from tests.support.engines import generate, generate_and_check, rebuild, running
from tests.support.folders import edit_config, edit_weights, published
from tests.support.models import tokens
from tests.support.mtp_models import NOISY, AssistantOracle, DraftWitness, mtp, write_assistant, write_pair
from tests.support.quantised import write_quantised
from tests.support.speculation import always_drafting, without_drafts
from tests.support.turmoil import check_replies_in_turmoil
from workers.messages import Request, Sampling
from workers.model.description import ModelError
from workers.model.drafters import check_assistant_shards, describe_assistant, has_dspark, with_mtp_layer
from workers.model.folder import describe
from workers.model.peft import read_adapter
from workers.model.sharding import Shard, page_cost


@pytest.fixture(scope="session")
def pair(tiny, tmp_path_factory):
    """A function that returns a tiny family's target, its drafter and their oracle."""
    return cache(lambda family: write_pair(tiny, family, tmp_path_factory.mktemp("mtp")))


FAMILIES = ["deepseek_v4", "gemma4", "gemma4_experts", "gemma4_unified"]


@pytest.mark.parametrize(
    ("family", "reference", "tp_size"),
    sampled(
        product(FAMILIES, [False, True], [1, 2]),
        [("deepseek_v4", False, 2), ("gemma4", False, 2), ("gemma4_unified", True, 1)],
    ),
)
def test_drafts_match_the_oracle_after_chunked_prefill_and_partial_acceptance(pair, family, reference, tp_size):
    folder, speculation, judge = pair(family)
    options = {"reference": reference, "tp_size": tp_size, "max_prefill_length": 48}
    with running(folder, speculation=speculation, **options) as engine:
        witness = DraftWitness(always_drafting(engine))
        generate_and_check(engine, folder, [tokens(120, seed=1), tokens(3, seed=2)], 20, **NOISY)
    assert len(witness.accepted_lengths()) >= 3
    assert witness.check(judge) == 3


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_drafts_match_the_oracle_after_a_prefix_hit_a_preemption_and_a_rebuild(pair, family):
    folder, speculation, judge = pair(family)
    with running(folder, speculation=speculation) as engine:
        witness = DraftWitness(always_drafting(engine))
        generate(engine, [tokens(300, seed=2), tokens(140, seed=1)], 1)
        engine.scheduler.add(Request("", [*tokens(133, seed=1), 7, 8], 20, Sampling(**NOISY)))
        assert engine.step()[0].cached_tokens == 128
        engine.step()
        assert witness.check(judge) == 3
        engine.scheduler.preempt_newest()
        engine.step()
        engine.step()
        assert witness.check(judge) == 3
        held = list(engine.scheduler.running[""].pages)
        rebuild(engine, full_pages=256 // engine.cache.page_size)
        assert list(engine.scheduler.running[""].pages) != held
        engine.generate([])
        assert witness.check(judge) == 3
        assert not any(pool.locked for pool in engine.cache.usage())


@pytest.mark.parametrize("family", sampled(FAMILIES[:2], ["gemma4"]))
def test_replies_hold_through_stops_cancellation_preemption_and_rebuilds(pair, family):
    folder, speculation, judge = pair(family)
    with running(folder, speculation=speculation, max_running_requests=3) as engine:
        witness = DraftWitness(always_drafting(engine))
        assert check_replies_in_turmoil(engine, folder, seed=0, reply=8)
    assert witness.check(judge) == 3


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_step_that_the_cpu_runs_in_parts_passes_on_every_hidden_state(pair, family):
    folder, speculation, judge = pair(family)
    with running(folder, speculation=speculation, max_prefill_length=1024, num_tokens=4096) as engine:
        witness = DraftWitness(always_drafting(engine))
        generate(engine, [tokens(9, seed=1), tokens(660, seed=2), tokens(5, seed=3)], 3)
    assert len(witness.drafts) == 3
    witness.check(judge)


def test_the_mtp_layers_entries_come_back_from_the_host_tier_and_pages_without_them_do_not(pair, tmp_path):
    folder, speculation, judge = pair("deepseek_v4")
    prompt, tier = tokens(135, seed=1), tmp_path / "tier"
    tier.write_bytes(bytes(8 << 20))
    with running(folder, host_tier=tier) as engine:
        generate(engine, [prompt], 1)
    for cached_tokens in (0, 128):
        with running(folder, host_tier=tier, speculation=speculation) as engine:
            witness = DraftWitness(always_drafting(engine))
            assert generate(engine, [prompt], 3)[0].cached_tokens == cached_tokens
    witness.check(judge)


@pytest.mark.parametrize(
    ("family", "dtype", "kv_cache_dtype"),
    [
        ("gemma4", DType.FLOAT32, DType.FLOAT8),
        pytest.param("gemma4", DType.BFLOAT16, None, marks=pytest.mark.slow),
        pytest.param("deepseek_v4", DType.BFLOAT16, None, marks=pytest.mark.slow),
    ],
)
def test_in_narrow_types_a_first_draft_stays_near_the_oracles(pair, family, dtype, kv_cache_dtype):
    folder, speculation, judge = pair(family)
    with running(folder, speculation=speculation, dtype=dtype, kv_cache_dtype=kv_cache_dtype) as engine:
        witness = DraftWitness(always_drafting(engine))
        generate(engine, [tokens(20, seed=seed) for seed in range(5)], 3)
    likenesses = []
    for (state, known), (_, (logits,)) in witness.drafts.items():
        (expected,) = judge.logits(state.tokens, known, guess=[])
        both = logits.isfinite() & expected.isfinite()
        likenesses.append(torch.cosine_similarity(logits[both], expected[both], dim=0))
    assert torch.stack(likenesses).median() > 0.95


def test_an_assistant_that_the_tuned_kernels_cannot_run_falls_back_with_its_target(tiny, tmp_path):
    folder = tiny("gemma4_unified")
    assistant = write_assistant(folder, tmp_path, hidden_size=40)
    with running(folder, speculation=mtp(folder, assistant)) as engine:
        witness = DraftWitness(always_drafting(engine))
        generate(engine, [tokens(20, seed=1)], 3)
    witness.check(AssistantOracle(folder, assistant))


def test_a_guess_that_is_not_verified_keeps_no_page(pair):
    folder, speculation, _ = pair("deepseek_v4")
    with running(folder, speculation=speculation, max_prefill_length=128) as engine:
        witness = DraftWitness(always_drafting(engine))
        engine.cache.reserve_draft = lambda *_: False
        engine.scheduler.add(Request("", tokens(127, seed=1), 9))
        engine.step()
        engine.step()
        ((guess, _),) = witness.drafts.values()
        assert len(guess) == 2  # The pass for the third token has written to a second page.
        assert len(engine.scheduler.running[""].pages) == 1


def test_an_assistant_does_not_read_the_page_that_has_just_left_the_window(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma4_unified"), tmp_path / "model")
    edit_config(folder, sliding_window=17)
    speculation = mtp(folder, write_assistant(folder, tmp_path / "assistant"))
    with running(folder, speculation=speculation, reference=True) as engine:
        witness = DraftWitness(always_drafting(engine))
        engine.scheduler.add(Request("", tokens(32, seed=1), 3))
        engine.step()
        first_page = engine.cache.page_table(engine.scheduler.running[""].pages)[1, 0]
        engine.runner.storage.pools[1].page(int(first_page)).fill_(torch.nan)
        engine.step()
    ((_, (logits,)),) = witness.drafts.values()
    assert logits.isfinite().all()


@pytest.mark.parametrize("family", sampled(FAMILIES[:2], ["gemma4"]))
def test_requests_with_and_without_an_adapter_get_drafts_and_the_same_replies(tiny, pair, family, tmp_path):
    folder, speculation, judge = pair(family)
    targets = ["q_proj", "down_proj"] if family == "gemma4" else ["q_b_proj", "kv_proj"]
    adapter = read_adapter(adapters.write_adapter(tiny(family), tmp_path, target_modules=targets), describe(folder))
    requests = [
        Request(str(number), tokens(20, seed=number), 12, Sampling(**NOISY), adapter=key)
        for number, key in enumerate([adapter.key, None])
    ]
    with running(folder, speculation=speculation) as engine:
        assert engine.adapters.set([adapter]) == {}
        plain = without_drafts(engine, requests)
        witness = DraftWitness(always_drafting(engine))
        outputs = engine.generate(requests)
    assert all(outputs[name].tokens == plain[name].tokens and outputs[name].accepted_drafts for name in plain)
    witness.drafts = {key: draft for key, draft in witness.drafts.items() if not key[0].request.adapter}
    witness.check(judge)


def test_a_quantised_mtp_layer_drafts_as_its_float32_twin_does_and_comes_from_the_weight_cache(pair, tmp_path):
    source = pair("deepseek_v4").folder
    packed, plain = write_quantised("deepseek_v4_fp4", lambda _: source, tmp_path)

    def first_draft(folder, **options):
        with running(folder, speculation=mtp(folder), **options) as engine:
            witness = DraftWitness(always_drafting(engine))
            generate(engine, [tokens(20, seed=1)], 5)
        return torch.stack(next(iter(witness.drafts.values()))[1])

    layer = with_mtp_layer(packed, describe(packed)).mtp.layer
    assert layer.feed_forward.ups.packing and layer.attention.query.packing
    expected = first_draft(plain)
    torch.testing.assert_close(first_draft(packed, weight_cache_bytes=1 << 30), expected, atol=oracle.TOLERANCE, rtol=0)


def _without(prefix):
    return lambda folder: edit_weights(
        folder, lambda weights: {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}
    )


def _with_only_an_index(folder, *names):
    (folder / "model.safetensors").unlink()
    weight_map = dict.fromkeys(["embed.weight", *names], "model-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (_without("mtp."), r"saved without its mtp\.\* tensors"),
        (_with_only_an_index, r"saved without its mtp\.\* tensors"),
        (_without("mtp.0.h_proj"), r"lack the tensor mtp\.0\.h_proj\.weight"),
        (
            lambda folder: edit_config(folder, num_nextn_predict_layers=0),
            "predict_layers in config.json is 0",
        ),
        (lambda folder: edit_config(folder, dspark_block_size=5), "holds DSpark"),
        (lambda folder: _with_only_an_index(folder, "mtp.0.main_proj.weight"), "holds DSpark"),
        (lambda folder: edit_config(folder, compress_ratios=[0, 4, 128, 4]), "gives the MTP layer a compressor"),
    ],
)
def test_a_checkpoint_without_a_usable_mtp_layer_is_refused_but_can_be_served_without(pair, tmp_path, edit, message):
    folder = shutil.copytree(pair("deepseek_v4").folder, tmp_path / "model")
    assert not has_dspark(folder)
    edit(folder)
    model = describe(folder)
    assert has_dspark(folder) == ("DSpark" in message)
    with pytest.raises(ModelError, match=message):
        with_mtp_layer(folder, model)


def test_what_is_no_mtp_drafter_is_told_where_it_belongs(tiny, pair, tmp_path):
    gemma, assistant = tiny("gemma4"), pair("gemma4").speculation.drafter.folder
    with pytest.raises(ModelError, match=r"this is a gemma4_text model\. For Gemma 4, give its assistant"):
        with_mtp_layer(gemma, describe(gemma))
    with pytest.raises(ModelError, match="An ordinary model drafts with method draft_model"):
        describe_assistant(gemma, describe(gemma))
    with pytest.raises(ModelError, match="gemma4_assistant cannot generate by itself"):
        describe(assistant)
    with pytest.raises(ModelError, match="the model is of another family"):
        describe_assistant(assistant, describe(tiny("gemma3")))
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for describe_drafter in (with_mtp_layer, describe_assistant):
        with pytest.raises(ModelError, match=r"safetensors weights.* GGUF file"):
            describe_drafter(tmp_path / "model.gguf", describe(gemma))


@pytest.mark.parametrize(
    ("keys", "text_keys", "message"),
    [
        ({"backbone_hidden_size": 96}, {}, "its backbone_hidden_size is 96, and the model's is 64"),
        ({}, {"vocab_size": 308}, "its vocab_size is 308, and the model's is 301"),
        ({}, {"head_dim": 64}, "its head_dim in sliding-window layers is 64, and the model's is 32"),
        ({}, {"num_key_value_heads": 1}, "its number of KV heads in sliding-window layers is 1"),
        ({}, {"intermediate_size": 81}, r"mlp\.\w+\.weight has shape"),
        ({}, {"enable_moe_block": True}, "enable_moe_block is not supported"),
        ({"num_centroids": 8}, {}, "301 tokens do not make 8 equal clusters"),
        ({"centroid_intermediate_top_k": 8}, {}, "num_centroids is only 7"),
        ({"text_config": 3}, {}, "not a valid gemma4_assistant configuration"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(tiny, pair, tmp_path, keys, text_keys, message):
    folder = shutil.copytree(pair("gemma4").speculation.drafter.folder, tmp_path / "assistant")
    text_config = json.loads((folder / "config.json").read_text())["text_config"] | text_keys
    edit_config(folder, **{"text_config": text_config} | keys)
    with pytest.raises(ModelError, match=message):
        describe_assistant(folder, describe(tiny("gemma4")))


def test_an_assistant_takes_its_files_size_and_no_pages_and_must_split_as_its_target_does(pair):
    folder, speculation, _ = pair("gemma4_unified")
    assistant = speculation.drafter
    stored = sum(tensor.nbytes for tensor in load_file(assistant.folder / "model.safetensors").values())
    assert Shard().weight_bytes(assistant.model, DType.FLOAT32) == stored
    assert not any(page_cost(assistant.model, tp_size=1, page_size=16, dtype=DType.FLOAT32).page_bytes)
    with pytest.raises(ModelError, match="tensor_parallel_size is 3, which cannot split the assistant's 2 attention"):
        check_assistant_shards(assistant.model, describe(folder), tp_size=3)


@pytest.mark.parametrize(("name", "gigabytes", "experts"), [("Flash", 3.6, 256), ("Pro", 14.0, 384)])
def test_a_published_config_alone_sizes_its_mtp_layer(tmp_path, name, gigabytes, experts):
    """It takes about as much as any other layer, and a window entry of 512 elements for each token."""
    shutil.copy(published() / "configs" / f"deepseek-ai--DeepSeek-V4-{name}_config.json", tmp_path / "config.json")
    models = describe(tmp_path), with_mtp_layer(tmp_path, describe(tmp_path))
    own_tensors = [tensor for tensor in replace(models[1], layers=()).tensors() if tensor.name.startswith("mtp.0.")]
    assert len(own_tensors) == 39 + 6 * experts  # Flash's files hold 1,575.
    without, with_layer = (Shard().weight_bytes(model, DType.BFLOAT16) for model in models)
    assert round((with_layer - without) / 1e9, 1) == gigabytes
    assert with_layer - without == pytest.approx(without / len(models[0].layers), rel=0.03)
    before, after = (page_cost(model, tp_size=8, page_size=128, dtype=DType.BFLOAT16).page_bytes for model in models)
    assert after == (before[0], before[1] + 128 * 512 * 2)
