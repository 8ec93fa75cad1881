"""What the subcommands that need no server make of expert slots and HiSparse."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from cluster.cli import flags, targets
from tests.edge.test_cli import muntin
from tests.edge.test_cli_tasks_and_adapters import rows
from tests.support.folders import published

ONE_CARD = ["--gpus", 1, "--gpu-memory", "96GB", "--max-model-len", "512K", "--num-tokens", "512K"]
ONE_CARD += ["--max-prefill-length", "24K", "--max-running-requests", 4, "--memory-ratio", 0.9]


@pytest.fixture(scope="module")
def flash(tiny, tmp_path_factory):
    """DeepSeek-V4-Flash without its weights. It is sized all the same."""
    folder = tmp_path_factory.mktemp("flash")
    shutil.copy(published() / "configs/deepseek-ai--DeepSeek-V4-Flash_config.json", folder / "config.json")
    for file in tiny("llama").glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(autouse=True)
def one_line_for_each_row(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)


def checked(*arguments):
    (report,) = json.loads(muntin("check", *arguments, "--json").stdout)["models"]
    return report


def test_check_shows_the_slots_and_the_host_memory_of_a_model_that_is_larger_than_its_card(flash):
    shown, slots = rows(muntin("check", flash, *ONE_CARD)), checked(flash, *ONE_CARD)["geometry"]["moe_cache_size"]
    assert 4000 <= slots < 11_008 and shown["expert slots"].startswith(f"{slots:,} of 11,008 experts, which are ")
    assert shown["window pool"].startswith("52,096 tokens in 407 pages")
    # An expert is three matrices of 4096 by 2048, at 4.25 bits a weight.
    assert shown["host memory"] == f"{11_008 * 3 * 4096 * 2048 * 4.25 / 8 / 2**30:.1f} GiB of experts for each rank"


@pytest.mark.parametrize("tp_size", [1, 2])
def test_check_refuses_less_host_memory_than_it_says_that_a_replica_needs(tiny, tp_size):
    folder = tiny("mixtral")
    line = folder, "--gpus", tp_size, "-tp", tp_size, "--moe-cache-size", 5
    needed = checked(*line)["offloaded_bytes"]
    tensors = load_file(folder / "model.safetensors")
    assert needed >= 2 * sum(tensor.numel() for name, tensor in tensors.items() if ".experts." in name)
    assert ("for each replica" in rows(muntin("check", *line))["host memory"]) == (tp_size > 1)

    line = tiny("deepseek_v4"), "--gpus", tp_size, "-tp", tp_size, "--hisparse-config", "on", "--num-tokens", "128K"
    needed = checked(*line)["offloaded_bytes"]
    assert checked(*line, "--host-memory", int(needed / 0.94))["error"] is None
    assert "host memory" in checked(*line, "--host-memory", int(needed / 0.96))["error"]  # A twentieth is kept free.


def test_check_shows_no_host_memory_where_every_expert_has_a_slot_and_no_slots_for_a_dense_model(tiny):
    shown = rows(muntin("check", tiny("mixtral"), "--gpus", 1))
    assert shown["expert slots"].startswith("all 10 experts") and not shown.keys() & {"host memory", "note"}
    assert not rows(muntin("check", tiny("llama"), "--gpus", 1)).keys() & {"expert slots", "hot buffers"}


@pytest.mark.parametrize(("value", "entries"), [("on", 48), ("{}", 48), ('{"device_buffer_size": 16}', 16)])
def test_hisparse_is_turned_on_by_its_flag_and_stays_on_in_a_model_to_add(tiny, value, entries):
    line = [str(tiny("deepseek_v4")), "--hisparse-config", value]
    shown = rows(muntin("check", *line, "--gpus", 1))
    assert shown["hot buffers"].startswith(f"{entries} entries for each request")
    assert "compressed entries" in shown["host memory"]
    assert isinstance(targets.model_to_add(flags.parse(line)).as_written()["hisparse_config"], dict)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--host-memory 64GiB", "--host-memory goes with --gpus"),
        ("--gpus 0 --host-memory 64GiB", "--host-memory goes with --gpus 1 or more"),
        ("--gpus 1 --host-memory lots", "--host-memory is 'lots'; it must be a size"),
        ("--enable-hisparse", "SGLang's --enable-hisparse has no equivalent: --hisparse-config turns"),
        ("--n-cpu-moe 20", "llama.cpp's --n-cpu-moe has no equivalent"),
        ("-cmoe", "--moe-cache-size"),
        ("--cpu-offload-gb 10", "--moe-cache-size"),
    ],
)
def test_a_wrong_flag_is_explained(line, message):
    result = muntin("check", "a/b", *line.split())
    assert result.exit_code == 2 and message in result.stderr
