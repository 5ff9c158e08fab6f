"""The README's command, installed with the declared dependencies and nothing else."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from models import SMOL
from packaging.requirements import Requirement

from samplepool import SamplingParams

ROOT = Path(__file__).parents[2]
FOLDERS = ("samplepool", "cluster", "workers", "sampling")
PIP = [sys.executable, "-m", "pip", "-q"]


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git = (
        "git init -q && git add . && git -c user.name=test -c user.email=test@test commit -qm test"
    )
    subprocess.run(git, shell=True, check=True, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    flags = ["--no-deps", "--no-build-isolation", "-w", folder]
    subprocess.run([*PIP, "wheel", *flags, checkout], check=True)
    return next(folder.glob("*.whl"))


def dependencies(name, found):
    for requirement in map(Requirement, importlib.metadata.requires(name) or []):
        needed = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if needed and requirement.name not in found:
            found.add(requirement.name)
            dependencies(requirement.name, found)
    return found


def install(source, prefix):
    """Dependencies are linked from this environment, so no network is needed."""
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    flags = ["--no-deps", "--no-build-isolation", "--target", site]
    subprocess.run([*PIP, "install", *flags, source], check=True)
    for name in dependencies("samplepool", set()):
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    assert not (site / "torch").exists()
    return [prefix / "bin" / "python", site / "bin" / "samplepool"]


def test_the_wheel_holds_every_module_under_one_name(wheel):
    packaged = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = {path.relative_to(ROOT) for name in FOLDERS for path in (ROOT / name).rglob("*.py")}
    expected = {f"samplepool/{str(path).removeprefix('samplepool/')}" for path in sources}
    assert packaged == expected | {
        "samplepool/py.typed",
        "samplepool/sampling/conformance/golden.json",
    }


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_readmes_command_runs_when_installed(origin, wheel, checkout, pool, tmp_path):
    program = install(wheel if origin == "wheel" else f"git+file://{checkout}", tmp_path / "env")
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    arguments = shlex.split(re.search(r"bin/samplepool (generate .*)", readme)[1])
    for name in ("workers", "cluster", "sampling", "timeit", "secrets"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a file of the user was imported')")
    params = SamplingParams(top_k=50, top_p=0.9, seed=1)
    expected = pool.generate("Hello, my name is", params)[0].outputs[0].text
    assert SMOL in arguments

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for folder in (tmp_path, checkout) if origin == "wheel" else (tmp_path,):
        done = subprocess.run(
            [*program, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stdout) == (0, f"Hello, my name is{expected}\n"), done.stderr
        assert re.search(r"16 tokens, [\d.]+ tokens/s, TTFT \d+ ms", done.stderr)
        assert "PyTorch" not in done.stderr
