"""Promises about the code as a whole: its public Python names, its class names, and what each process imports."""

import ast
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.models import SMOLLM, download

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


def test_a_program_written_against_the_first_release_runs_unchanged():
    folder, prompt = download(SMOLLM), [504, 3575, 282, 4649, 314]
    reply = json.loads(run_python("-m", "tests.structure.engine_program", folder))
    assert len(reply) == 8
    assert oracle.logprobs(folder, prompt, reply).argmax(-1).tolist() == reply


def test_each_class_name_has_one_meaning():
    homes = defaultdict(list)
    for package in ("cluster", "kvcache", "workers"):
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ClassDef):
                    homes[node.name].append(str(file.relative_to(ROOT)))
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("cluster.app", ["cluster.control", "cluster.node", "workers.engine", "torch"]),
        ("cluster.control.controller", ["cluster.http", "workers.engine", "torch"]),
        ("workers.engine.scheduler", ["torch", "ray"]),
    ],
)
def test_a_process_imports_only_its_own_layers(module, unwanted):
    imported = run_python("-c", f"import sys, {module}; print(*sys.modules)").split()
    assert module in imported
    assert [name for name in unwanted if name in imported] == []
