"""Record the Triton launches that some code makes, and compile them for a GPU that is not here.

    with recorded(run=False) as launches:
        code_at_real_shapes()
    for binary in compiled(launches, (80, 90)):
        assert binary.spilled_bytes == 0

Compiling takes a process of its own, since TRITON_INTERPRET decides at import what `triton.jit`
makes. Triton's own binder specializes the arguments there, as it would in a launch.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

# The most for one program.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}


class Pointer:
    """All that the compiler learns of a tensor."""

    def __init__(self, tensor):
        self.dtype = str(tensor.dtype)
        self._offset = tensor.data_ptr() % 16

    def data_ptr(self):
        return self._offset

    def __repr__(self):
        return f"*{self.dtype}+{self._offset}"


class Launch(NamedTuple):
    module: str
    name: str
    grid: object
    args: tuple
    kwargs: dict


class Binary(NamedTuple):
    name: str
    capability: int
    launch: int  # The first of the launches that needs it.
    ptx: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


@contextmanager
def recorded(run=True):
    """Gives a list that fills with launches. Without `run` they are skipped, and cost no time."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    launches = []

    def recording(original):
        def launch(kernel, *args, grid, warmup, **kwargs):
            named = {name: _described(value) for name, value in kwargs.items()}
            where = kernel.fn.__module__, kernel.fn.__name__
            launches.append(
                Launch(*where, None if callable(grid) else grid, _described(args), named)
            )
            return original(kernel, *args, grid=grid, warmup=warmup, **kwargs) if run else None

        return launch

    with (
        mock.patch.object(InterpretedFunction, "run", recording(InterpretedFunction.run)),
        mock.patch.object(JITFunction, "run", recording(JITFunction.run)),
    ):
        yield launches


def compiled(launches, capabilities=(80, 90)):
    """One binary for each distinct specialization and capability, in the order of first use.

    So code compiles nothing after its warm-up if no binary's `launch` comes after the warm-up's.
    SAMPLEPOOL_TEST_TRITON may name a folder with another version of Triton to compile with.
    """
    paths = [os.environ.get("SAMPLEPOOL_TEST_TRITON"), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment.pop("TRITON_INTERPRET", None)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "exchange")
        file.write_bytes(pickle.dumps((launches, capabilities)))
        script = f"import triton_compile; triton_compile._compile_file({str(file)!r})"
        done = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{done.stderr[:1500]}\n...\n{done.stderr[-4500:]}"
        return pickle.loads(file.read_bytes())


def _described(value):
    if isinstance(value, tuple):
        parts = map(_described, value)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return Pointer(value) if hasattr(value, "data_ptr") else value


class _AbsentGpu:
    """A driver whose device number is its capability, which keeps Triton's caches apart."""

    def __init__(self, capability):
        self._capability = capability

    def get_current_device(self):
        return self._capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._capability, 32)


def _compile_file(path):
    import triton

    import samplepool.sampling.cuda.compiling  # noqa: F401 (its hook limits what a constant can be)

    launches, capabilities = pickle.loads(Path(path).read_bytes())
    binaries = {}
    for capability in capabilities:
        triton.runtime.driver.set_active(_AbsentGpu(capability))
        for number, (module, name, _, args, kwargs) in enumerate(launches):
            function = getattr(importlib.import_module(module), name)
            kernel = function.run(*args, grid=(1,), warmup=True, **kwargs)
            if kernel.hash not in binaries:
                shared = kernel.metadata.shared
                ptx = kernel.asm["ptx"]
                assert shared <= SHARED_MEMORY[capability], f"{name} needs {shared} shared bytes"
                usage = _usage(kernel.asm["cubin"], Path(path).with_suffix(".cubin"))
                binaries[kernel.hash] = Binary(name, capability, number, ptx, shared, *usage)
    Path(path).write_bytes(pickle.dumps(list(binaries.values())))


def _usage(cubin, file):
    """Registers, and bytes of stack, which is where they spill."""
    import triton

    file.write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
    usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return map(int, usage.groups())
