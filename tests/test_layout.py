"""Rules of the layout that import-linter cannot state. Its own are in pyproject.toml."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("samplepool", "cluster", "workers", "sampling")
    for path in (ROOT / folder).rglob("*.py")
}


def files_with(pattern):
    return sorted(name for name, text in SOURCES.items() if re.search(pattern, text, re.MULTILINE))


def imports(folder):
    for name, text in SOURCES.items():
        for node in ast.walk(ast.parse(text)) if name.startswith(folder) else ():
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("sampling", ("samplepool.workers", "samplepool.cluster", "ray", "transformers")),
        ("workers", ("samplepool.cluster", "ray")),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    found = set(imports(folder))
    assert any(name.startswith("samplepool.sampling") for name in found)
    assert not [name for name in found if name.startswith(forbidden)]


def test_no_folder_has_more_than_twenty_modules():
    sizes = Counter(Path(name).parent for name in SOURCES if not name.endswith("__init__.py"))
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_one_module_has_all_of_rays_private_names():
    private = r"\bray(\.\w+)*\._|__internal_head__|\b_client_job\b|\b_node_ip_address\b"
    assert files_with(private) == ["cluster/runtime/ray_internals.py"]


def test_nothing_outside_the_pool_touches_its_private_fields():
    assert files_with(r"\b(pool|client_of\(\w+\))\._[a-z]") == ["cluster/pool.py"]


def test_no_two_classes_have_the_same_name():
    classes = re.findall(r"^class ([A-Z]\w*)", "".join(SOURCES.values()), re.MULTILINE)
    assert "Scheduler" in classes
    assert [name for name, count in Counter(classes).items() if count > 1] == []


def test_every_path_that_the_docs_name_exists():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    tops = "samplepool|cluster|workers|sampling|tests|benchmarks|scripts|deploy|examples"
    named = {x for page in pages for x in re.findall(rf"`((?:{tops})/[\w./-]*)`", page.read_text())}
    assert "cluster/driver/scheduler.py" in named
    assert sorted(name for name in named if not (ROOT / name).exists()) == []


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("workers.cpu.shard", ["ray", "pydantic", "torch"]),
        ("workers.models", ["ray", "pydantic", "torch", "numba", "jax"]),
        ("cluster.driver.loop", ["ray", "torch", "numba"]),
        ("cli", ["ray", "torch", "numba", "transformers"]),
    ],
)
def test_a_module_loads_without_what_it_does_not_need(module, absent):
    script = f"import sys, samplepool.{module}; print([m for m in {absent} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
