"""Real clients, unchanged, against `muntin serve`.

The server and the clients share a network namespace that has only loopback. Each client gets an empty environment and a
home of its own. They are installed once, into pytest's cache.
"""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import yaml

from tests.support import agent
from tests.support.agent import AGENT, write_agent
from tests.support.launcher import wait_until_ready
from tests.support.ray_cluster import ROOT, kill_family, program, serve_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PACKAGES = [
    "langchain==1.7.1",
    "langchain-anthropic==1.9.3",
    "langchain-openai==1.8.11",
    "litellm==1.114.2",
    "openai-agents==0.28.0",
]
CODEX = "@openai/codex@0.177.3"
KNOWN_TO_CODEX = "gpt-5.5"  # only to a model that it knows does Codex offer its custom tool
URL = "http://127.0.0.1:8000"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
CODEX_WITHOUT_TELEMETRY = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
metrics_exporter = "none"
"""
ISOLATED = ["unshare", "--map-root-user", "--net"]


def needs(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The process, whose namespace the clients enter."""
    needs("unshare", "nsenter", "ip")
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("this user may not make a network namespace")
    folder = tmp_path_factory.mktemp("server")
    weights = str(write_agent(folder / AGENT))
    models = [{"name": name, "model": weights, "pinned": True} for name in (AGENT, KNOWN_TO_CODEX)]
    (folder / "serve.yaml").write_text(yaml.safe_dump(serve_config({"cpu_devices": 2, "models": models}, 8000)))
    command = [*ISOLATED, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", program("muntin"), "serve", "serve.yaml"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        wait_until_ready(process, (folder / "log").read_text)
        interfaces = re.findall(r"^\s*(\w+):", Path(f"/proc/{process.pid}/net/dev").read_text(), re.MULTILINE)
        assert interfaces == ["lo"]
        yield process
    finally:
        kill_family(process)


@pytest.fixture
def run(server, tmp_path):
    """Run a client in `tmp_path`, which is also its home, and return what it prints."""

    def run(*command, path=os.defpath):
        enter = [shutil.which("nsenter"), f"--target={server.pid}", "--user", "--net", "--preserve-credentials"]
        env = NO_TELEMETRY | {"HOME": str(tmp_path), "PATH": path}
        done = subprocess.run(
            [*enter, *command], env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture(scope="module")
def python(pytestconfig):
    folder = pytestconfig.cache.mkdir("clients")
    venv.create(folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--quiet", *PACKAGES], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def codex(pytestconfig):
    needs("npm")
    folder = pytestconfig.cache.mkdir("codex")
    subprocess.run(
        ["npm", "install", "--no-audit", "--no-fund", "--no-update-notifier", "--prefix", folder, CODEX], check=True
    )
    return folder / "node_modules/.bin/codex"


@pytest.mark.parametrize("mode", ["whole", "stream"])
@pytest.mark.parametrize(
    ("library", "protocol"),
    [
        ("litellm", "openai"),
        ("litellm", "hosted_vllm"),
        ("litellm", "anthropic"),
        ("langchain", "chat"),
        ("langchain", "responses"),
        ("langchain", "anthropic"),
        ("openai_agents", "chat"),
        ("openai_agents", "responses"),
    ],
)
def test_a_library_finishes_a_tool_loop(run, python, library, protocol, mode):
    script = Path(__file__).with_name(f"with_{library}.py")
    assert run(python, script, URL, AGENT, protocol, mode).splitlines()[-1] == agent.ANSWER


@pytest.mark.parametrize(("model", "word"), [(AGENT, "shell"), (AGENT, "goal"), (KNOWN_TO_CODEX, "patch")])
def test_codex_finishes_a_tool_loop_with_the_manuals_configuration(run, codex, tmp_path, model, word):
    (config,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.DOTALL)
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(
        f"check_for_update_on_startup = false\n{config}{CODEX_WITHOUT_TELEMETRY}"
    )
    options = ["--skip-git-repo-check", "--sandbox=danger-full-access", f"--model={model}"]  # its own needs privileges
    path = f"{Path(shutil.which('node')).parent}:{os.defpath}"
    assert run(codex, "exec", *options, word, path=path) == agent.ANSWER
    assert word != "patch" or (tmp_path / "sleet.txt").read_text() == "Oslo\n"
