"""What the chart would give KubeRay, on a real Ray."""

import subprocess
import sys

from tests.support.adapters import write_adapter
from tests.support.chart import Release, needs_helm


@needs_helm
def test_the_rendered_config_serves_as_soon_as_it_runs_and_passes_the_charts_own_test(ray, tiny, tmp_path):
    model = {"name": "charted", "model": str(tiny("gpt2")), "pinned": True}
    model["adapters"] = [{"name": "tuned", "model": str(write_adapter(tiny("gpt2"), tmp_path))}]
    release = Release({"args": {"models": [model]}})
    client = ray.deploy(release.args, "run", healthy=False)  # waits only for RUNNING, as KubeRay does
    assert client.states() == {"charted": "ready"}
    assert len(client.complete("charted", [1, 2, 3], 4)["choices"][0]["token_ids"]) == 4

    _, *arguments = release.one("Pod")["spec"]["containers"][0]["command"]
    hook = subprocess.run([sys.executable, *arguments], env={"MUNTIN_URL": client.url}, capture_output=True, text=True)
    assert hook.returncode == 0 and "charted: generated 1 token" in hook.stdout, hook.stderr
    assert "tuned: generated 1 token" in hook.stdout
