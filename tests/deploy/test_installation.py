"""As a user gets it: installed in a new environment, and run away from the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

from tests.support.client import Client, wait_for
from tests.support.models import SMOLLM
from tests.support.ray_cluster import ROOT, free_port, kill_family

PACKAGES = ("cluster", "kvcache", "workers")
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "RAY_", "TRITON_"))}


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], env=ENV, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since a build leaves files where it runs."""
    source, built = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheel")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", built, source)
    return next(built.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_packages_and_the_command(wheel):
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*"))
    expected = {str(file.relative_to(ROOT)) for file in files if file.is_file() and "__pycache__" not in file.parts}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        (entry_points,) = (name for name in archive.namelist() if name.endswith("/entry_points.txt"))
        assert b"\nmuntin = " in archive.read(entry_points)


@pytest.mark.slow
@pytest.mark.live
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_muntin_chats_and_serves_its_dashboard(request, tmp_path, origin):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    package = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{ROOT.as_uri()}"
    pip(tmp_path / "env/bin/python", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", package)

    client, muntin = Client(port := free_port()), tmp_path / "env/bin/muntin"
    server = subprocess.Popen([muntin, "serve", SMOLLM, "--port", str(port)], cwd=tmp_path, env=ENV)
    try:
        wait_for(lambda: client.is_healthy() or server.poll() is not None, seconds=400)
        question = [muntin, "chat", "--url", client.url, "--temperature=0", "-m", "What is the capital of France?"]
        assert "Paris" in subprocess.check_output(question, text=True, cwd=tmp_path, env=ENV)
        assert [client.http.get(path).status_code for path in ("/dashboard", "/dashboard/main.js")] == [200, 200]
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0
    finally:
        kill_family(server)
