"""Record the installed samplepool as a release: python tests/release/record.py NEW_FOLDER

Run it once, on the release's own commit. A recording is never made again.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import public_surface
from release_samples import JOB_FLAGS, MODEL, REQUESTS, sample

from samplepool import Pool


def record_names(folder):
    lines = public_surface.python_names() | public_surface.command_line_flags()
    (folder / "names.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))


def record_samples(folder):
    with Pool(MODEL, device="cpu") as pool:
        samples = {name: sample(pool, name) for name in REQUESTS}
    (folder / "samples.json").write_text(json.dumps(samples, indent=1) + "\n")


def record_job(folder):
    """Keep the job as SIGTERM left it, and the output that this release then resumes it to."""
    with tempfile.TemporaryDirectory() as scratch:
        lines = [{"custom_id": f"q{n}", "prompt": f"Fact {n}:"} for n in range(12)]
        lines[1] = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16, "seed": 3}
        lines[2]["prompt"] = ""  # An error line.
        source = Path(scratch, "in.jsonl")
        source.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        command = [sys.executable, "-m", "samplepool", "run", MODEL, *JOB_FLAGS]
        command += ["-i", "in.jsonl", "-o", "out.jsonl"]

        with subprocess.Popen(command, cwd=scratch) as job:
            while not list(Path(scratch).glob("out.jsonl.job/part-*")) and job.poll() is None:
                time.sleep(0.01)
            job.terminate()
        assert not Path(scratch, "out.jsonl").exists(), "the job ended before it was stopped"
        shutil.copytree(scratch, folder / "half_done_job")

        subprocess.run(command, cwd=scratch, check=False)  # The error line gives status 1.
        shutil.copy(Path(scratch, "out.jsonl"), folder / "finished_job.jsonl")


if __name__ == "__main__":
    new_folder = Path(sys.argv[1])
    new_folder.mkdir()
    record_names(new_folder)
    record_samples(new_folder)
    record_job(new_folder)
