import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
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
