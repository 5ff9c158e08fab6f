import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from samplepool.sampling.cpu import kernel_cache

pytestmark = pytest.mark.slow

KERNEL = """
from samplepool.sampling.cpu.jit import compiling, kernel

@kernel
def answer(x):
    return x + {}

with compiling("answer"):
    print(answer(40), "loaded" if answer.stats.cache_hits else "compiled")
"""


def start_together(count, script, cache):
    command = [sys.executable, script]
    env = {**os.environ, "SAMPLEPOOL_CACHE_DIR": str(cache)}
    running = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(count)]
    return sorted(process.communicate()[0].decode().strip() for process in running)


def test_processes_that_start_together_compile_once_and_write_nothing_beside_the_code(tmp_path):
    script = tmp_path / "installed" / "kernels.py"
    cache = tmp_path / "cache"
    script.parent.mkdir()
    script.write_text(KERNEL.format(2))
    assert start_together(3, script, cache) == ["42 compiled", "42 loaded", "42 loaded"]
    script.write_text(KERNEL.format(3))
    assert start_together(1, script, cache) == ["43 compiled"]
    assert start_together(1, script, script / "cannot be made") == ["43 compiled"]
    assert list(script.parent.iterdir()) == [script]


def test_installations_of_the_same_sources_share_their_kernels(tmp_path):
    printed = []
    for name in ("checkout", "site-packages"):
        script = tmp_path / name / "kernels.py"
        script.parent.mkdir()
        script.write_text(KERNEL.format(2))
        printed += start_together(1, script, tmp_path / "cache")
    assert printed == ["42 compiled", "42 loaded"]


def test_an_edit_anywhere_in_a_kernels_cpu_package_compiles_it_again(tmp_path):
    kernels = tmp_path / "model" / "cpu" / "kernels"
    kernels.mkdir(parents=True)
    (kernels / "answer.py").write_text("from model.cpu.sizes import TWO\n" + KERNEL.format("TWO"))
    script = tmp_path / "main.py"
    cache = tmp_path / "cache"
    script.write_text("import model.cpu.kernels.answer")
    (kernels.parent / "sizes.py").write_text("TWO = 2")
    assert start_together(1, script, cache) == ["42 compiled"]
    (tmp_path / "model" / "unrelated.py").write_text("TWO = 4")
    assert start_together(1, script, cache) == ["42 loaded"]
    (kernels.parent / "sizes.py").write_text("TWO = 2 + 1")
    assert start_together(1, script, cache) == ["43 compiled"]


def test_the_cache_key_covers_all_that_the_samplers_kernels_import():
    imported = {
        node.module
        for source in (Path(kernel_cache.__file__).parent / "kernels").glob("*.py")
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("samplepool")
    }
    assert "samplepool.sampling.settings" in imported
    files = {Path(importlib.util.find_spec(module).origin) for module in imported}
    assert files <= kernel_cache.sampling_sources()
