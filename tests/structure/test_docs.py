"""The README and the manual point only at things that exist."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = (".ci", "benchmarks", "cluster", "deploy", "docs", "helm", "kvcache", "tests", "workers")

FENCED_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED_BLOCK.sub("", page.read_text())


def anchors(page):
    """Return the anchors that GitHub gives the page's headings. It numbers those that repeat."""
    seen = Counter()
    found = set()
    for heading in HEADING.findall(prose(page)):
        anchor = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def relative_links(page):
    targets = LINK_TARGET.findall(CODE_SPAN.sub("", prose(page)))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def linked_file(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def resolves(page, link):
    file = linked_file(page, link)
    anchor = link.partition("#")[2]
    return file.exists() and (not anchor or anchor in anchors(file))


def words_in_backticks(page):
    return [word.strip("\"'") for span in CODE_SPAN.findall(prose(page)) for word in span.split()]


def is_missing_source(word):
    """A path is taken from the repository's root. A Python file may also be named by the end of its path."""
    path = word.partition(":")[0]
    folder, slash, _ = path.partition("/")
    if slash and folder in SOURCE_FOLDERS:
        return not any(ROOT.glob(path))
    if re.fullmatch(r"\w[\w/]*\.py", path):
        return not any(any((ROOT / source).rglob(path)) for source in SOURCE_FOLDERS)
    return False


def imported_names(program):
    imports = [node for node in ast.walk(ast.parse(program)) if isinstance(node, ast.ImportFrom)]
    return {(node.module, alias.name) for node in imports for alias in node.names}


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


@each_page
def test_every_source_path_in_backticks_exists(page):
    assert [word for word in words_in_backticks(page) if is_missing_source(word)] == []


def test_the_first_page_of_the_manual_links_to_every_other():
    first = ROOT / "docs/README.md"
    linked = {linked_file(first, link) for link in relative_links(first)}
    assert {page.resolve() for page in (ROOT / "docs").rglob("*.md") if page != first} - linked == set()


def test_the_python_example_imports_exactly_the_public_names():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.DOTALL)
    assert imported_names(example) == imported_names(Path(__file__).with_name("engine_program.py").read_text())
