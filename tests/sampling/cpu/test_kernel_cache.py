import os
import subprocess
import sys

KERNEL = """
from samplepool.sampling.cpu.jit import compiling, kernel

@kernel
def answer(x):
    return x + {}

with compiling("answer"):
    print(answer(40), "loaded" if answer.stats.cache_hits else "compiled")
"""


def start_together(count, script, cache):
    command, env = [sys.executable, script], {**os.environ, "SAMPLEPOOL_CACHE_DIR": str(cache)}
    running = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(count)]
    return sorted(process.communicate()[0].decode().strip() for process in running)


def test_processes_that_start_together_compile_once_and_write_nothing_beside_the_code(tmp_path):
    script, cache = tmp_path / "installed" / "kernels.py", tmp_path / "cache"
    script.parent.mkdir()
    script.write_text(KERNEL.format(2))
    assert start_together(3, script, cache) == ["42 compiled", "42 loaded", "42 loaded"]
    script.write_text(KERNEL.format(3))
    assert start_together(1, script, cache) == ["43 compiled"]
    assert start_together(1, script, script / "cannot be made") == ["43 compiled"]
    assert list(script.parent.iterdir()) == [script]
