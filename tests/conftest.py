import logging
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from workers.weight_cache.folder import CacheFolder

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # the oracle's idle threads would spin on the cores that servers need
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # the GPU kernels then run on the CPU; triton reads this when it is imported

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")

LIVE_TESTS = Path(__file__).parent / "live"


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the marks
def pytest_collection_modifyitems(items):
    """Mark the tests in `live/`, and keep all live tests in one process, so that a parallel run starts one Ray."""
    for item in items:
        if item.path.is_relative_to(LIVE_TESTS):
            item.add_marker("live")
        if item.get_closest_marker("live"):
            item.add_marker(pytest.mark.xdist_group("live"))


def pytest_terminal_summary(terminalreporter, exitstatus):
    """Name a full disk as the likely cause of failures, since most of the tests that it fails do not show it."""
    if exitstatus != pytest.ExitCode.TESTS_FAILED:
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            CacheFolder(Path(folder), limit=0).scratch_file(size=1 << 30).close()
        except OSError as error:
            terminalreporter.section("the disk is too full for the tests", red=True)
            terminalreporter.line(f"The weight cache refuses 1 GiB of weights in {tempfile.gettempdir()}: {error}.")
            terminalreporter.line("Make room there, or set TMPDIR to a folder on another disk.")


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    """Keep the tests' packed weights, and those of the servers that they start, out of the user's cache."""
    folder = tmp_path_factory.mktemp("weight-cache")
    os.environ["MUNTIN_WEIGHT_CACHE_DIR"] = str(folder)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_logger():
    """Reset the logger. Commands and actors set it up for their own process, which here is every later test's too."""
    logger = logging.getLogger("muntin")
    logger.disabled, logger.propagate, logger.handlers = False, True, []
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function that returns the folder of a tiny random model, given its name in `tests.support.models.TINY`."""
    from tests.support.models import write_tiny

    root = tmp_path_factory.mktemp("models")
    return lambda name: root / name if (root / name).exists() else write_tiny(name, root / name)
