"""A pool starts wherever people start it: under uv, among their own files, with a gated model."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from gated_hub import NAME, gated_hub

from samplepool.testing import make_tiny_model

TOKEN = "hf_known_only_to_the_pool"
# The node has a cache of its own and none of the hub's variables, as another machine would.
ON_A_CLUSTER = """
import sys
sys.path.append(sys.path.pop(0))  # Its own folder comes last here, but first in Ray's workers.
import asyncio, os, shutil
from unittest import mock
from samplepool import Pool, SamplingParams
from samplepool.testing import LocalCluster, kill_shard

name, node_home = sys.argv[1:]

async def main():
    params = SamplingParams(seed=1, max_tokens=4)
    with LocalCluster(nodes=0) as cluster:
        with mock.patch.dict(os.environ, HF_HOME=node_home):
            del os.environ["HF_ENDPOINT"]
            cluster.add_node()
        with Pool(name, max_restarts=1) as pool:
            [first] = await pool.generate_async("Hi", params)
            shutil.rmtree(os.environ["HF_HOME"] + "/hub")  # Now the node has to fetch the model.
            kill_shard(pool)
            [second] = await pool.generate_async("Hi", params)
            assert second.outputs == first.outputs, second.error

asyncio.run(main())
"""


@pytest.fixture
def project(tmp_path):
    """A working directory whose files have the names of standard modules."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "pyproject.toml").write_text("[project]\nname = 'theirs'\nversion = '1'\n")
    for module in ("timeit", "profile"):
        (folder / f"{module}.py").write_text(f"raise SystemExit('the wrong {module}')")
    return folder


def uv_run(project, arguments, environment):
    """Ray knows `uv run` by an ancestor's command line, so a shell of that name stands in."""
    (project / "run").write_text('"$@"; exit $?')
    command = ["uv", "run", sys.executable, *map(str, arguments)]
    output = {"capture_output": True, "text": True, "timeout": 240}
    done = subprocess.run(command, executable="/bin/sh", cwd=project, env=environment, **output)
    assert done.returncode == 0, done.stderr
    return done


def test_the_command_runs_under_uv_with_a_long_tmpdir(project, tmp_path):
    temporary = tmp_path / ("a batch system's folder for one job " * 2).strip()
    temporary.mkdir()
    environment = {**os.environ, "TMPDIR": str(temporary)}
    environment.pop("RAY_TMPDIR", None)
    model = make_tiny_model(tmp_path / "model")
    command = ["-P", "-m", "samplepool", "generate", model, "Hi", "--max-tokens=4", "--ignore-eos"]
    done = uv_run(project, command, environment)
    assert done.stdout.startswith("Hi")
    assert "4 tokens" in done.stderr


def test_a_script_under_uv_gets_a_gated_model_to_a_node_and_shows_no_token(project, tmp_path):
    (project / "script.py").write_text(ON_A_CLUSTER)
    pool_home = tmp_path / "pool"
    pool_home.mkdir()
    (pool_home / "token").write_text(TOKEN)  # As `hf auth login` leaves it.
    environment = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
    with (
        gated_hub(make_tiny_model(tmp_path / "model"), TOKEN) as (endpoint, sent),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_folder,
    ):
        environment |= {"HF_HOME": str(pool_home), "HF_ENDPOINT": endpoint}
        environment |= {"RAY_TMPDIR": ray_folder, "no_proxy": "127.0.0.1"}
        done = uv_run(project, ["script.py", NAME, tmp_path / "node"], environment)
        logs = [path for path in Path(ray_folder).rglob("*") if path.is_file()]
        assert any("raylet" in path.name for path in logs)
        assert [path for path in logs if TOKEN.encode() in path.read_bytes()] == []
    assert TOKEN not in done.stdout + done.stderr
    assert sent.count("model.safetensors") == 2
    assert list((tmp_path / "node").rglob("model.safetensors"))
