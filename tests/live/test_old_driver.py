"""A real server on a node whose NVIDIA driver is too old for its torch."""

import pytest

from tests.support import dashboard
from tests.support.client import completion, wait_for
from tests.support.nvml import Card, driver, torch_built_for
from tests.support.ray_cluster import ray_cluster

FAULT = "is built for CUDA 13.0 and needs NVIDIA driver 580 or later, but the driver is 570.86.15"


@pytest.mark.slow
def test_an_old_driver_is_named_wherever_an_operator_looks_and_nothing_is_loaded_on_it(tiny, tmp_path):
    folder = str(tiny("llama"))
    models = [{"name": "auto", "model": folder}, {"name": "cpu", "model": folder, "device": "cpu", "num_tokens": 4096}]
    with ray_cluster() as ray:
        ray.env |= driver(tmp_path, [Card(24_000)], version="570.86.15", cuda=12_080)
        ray.env |= torch_built_for(tmp_path, "13.0", ray.env["PYTHONPATH"])
        ray.add_node(cpus=0, gpus=1)
        client = ray.deploy({"models": models})
        (warning,) = wait_for(lambda: client.events("warning"))
        assert "cannot use gpu0" in warning["message"] and FAULT in warning["message"]
        logs = ray.folder / "ray/session_latest/logs"
        wait_for(lambda: any(warning["message"] in log.read_text() for log in logs.glob("worker-*")), seconds=30)

        assert len(client.complete("cpu", [1, 2, 3])["choices"][0]["token_ids"]) == 4
        refusal = client.http.post("/v1/completions", json=completion("auto", [1, 2, 3], 1))
        assert (refusal.status_code, refusal.headers["x-should-retry"]) == (503, "false")
        assert FAULT in refusal.json()["error"]["message"]
        assert client.states() == {"auto": "failed", "cpu": "ready"}
        assert [event["model"] for event in client.events("placed")] == ["cpu"]

        status = ray.run("muntin", "status", "--url", client.url).splitlines()
        (card,) = (line for line in status if "/gpu0" in line)
        assert "unusable" in card and FAULT in card
        if dashboard.BROWSER:
            with dashboard.opened(client.url) as page:
                dashboard.expect(page.locator("#nodes")).to_contain_text(FAULT)
                dashboard.expect(page.locator(".vacant")).to_have_text("unusable")
