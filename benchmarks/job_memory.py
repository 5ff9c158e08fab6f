"""The peak memory of `samplepool run` as its input grows.

python benchmarks/job_memory.py 1000 1000000
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from samplepool.testing import make_tiny_model


def peak_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0)


def measure(folder: Path, rows: int) -> None:
    source, target = folder / f"in-{rows}.jsonl", folder / f"out-{rows}.jsonl"
    with source.open("w") as file:
        for number in range(rows):
            print(json.dumps({"custom_id": f"request-{number}", "prompt": "a"}), file=file)
    command = [sys.executable, "-m", "samplepool", "run", folder / "model", "--max-tokens=1"]
    command += ["--kv-cache-tokens=16384", "-i", source, "-o", target]
    peaks: dict[str, float] = {}
    started = time.perf_counter()
    with subprocess.Popen(command) as job:
        while job.poll() is None:
            with suppress(psutil.Error, OSError):
                peaks["job"] = max(peaks.get("job", 0), peak_mib(job.pid))
                for child in psutil.Process(job.pid).children(recursive=True):
                    name = "".join(child.cmdline()[:1]).partition(".")[0]
                    if "Shard" in name or "Driver" in name:
                        peaks[name] = max(peaks.get(name, 0), peak_mib(child.pid))
            time.sleep(0.2)
    seconds = time.perf_counter() - started
    with target.open() as file:
        ids = (json.loads(line)["custom_id"] for line in file)
        assert all(id_ == f"request-{n}" for n, id_ in zip(range(rows), ids, strict=True))
    shown = ", ".join(f"{name} {size:.0f}" for name, size in peaks.items())
    print(f"{rows} rows in {seconds:.0f} s; peak MiB: {shown}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make_tiny_model(Path(temporary, "model"))
        for size in sys.argv[1:] or ["1000", "1000000"]:
            measure(Path(temporary), int(size))
