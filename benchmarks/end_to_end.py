"""Output tokens a second, prefill included: a Pool on Ray against vLLM's CPU build.

Each engine lives in a process of its own, and is paused while another runs. The exit status is 1
if a one-shard pool is slower than vLLM's best setting. docs/performance.md has the commands.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil

MODEL, VOCAB, MAX_MODEL_LEN = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152, 2048
RUNS = 5
# Requests, prompt tokens, output tokens, sampling.
WORKLOADS = {
    "single": (1, 32, 64, {"temperature": 0}),
    "mixed-32": (32, 32, 64, {"top_p": 0.95, "repetition_penalty": 1.1}),
    "long-prompt": (4, 1720, 128, {"top_k": 8, "top_p": 0.5}),
}


def serve(engine, reply_fd):
    """In an engine's process: run each workload named on stdin, and reply with its speed."""
    family, setting = engine.split(":")
    options = {"max_model_len": MAX_MODEL_LEN, "enable_prefix_caching": False}
    if family == "vllm":
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", f"0-{os.cpu_count() - 1}")
        from vllm import LLM, SamplingParams

        model = LLM(MODEL, dtype=setting, **options)
    else:
        from samplepool import Pool, SamplingParams

        model = Pool(MODEL, tensor_parallel_size=int(setting), **options)

    for line in sys.stdin:
        requests, prompt_length, length, fields = WORKLOADS[line.strip()]
        rng = random.Random(0)
        prompts = [
            {"prompt_token_ids": rng.choices(range(VOCAB), k=prompt_length)}
            for _ in range(requests)
        ]
        params = [
            SamplingParams(**fields, seed=seed, max_tokens=length, ignore_eos=True)
            for seed in range(requests)
        ]
        started = time.perf_counter()
        results = model.generate(prompts, params)
        seconds = time.perf_counter() - started
        assert [len(result.outputs[0].token_ids) for result in results] == [length] * requests
        os.write(reply_fd, f"{requests * length / seconds}\n".encode())


class Engine:
    def __init__(self, name, python, cleanup):
        reader, writer = os.pipe()
        command = [python, __file__, "--serve", name, str(writer)]
        streams = {"stdin": subprocess.PIPE, "stdout": sys.stderr, "pass_fds": [writer]}
        self.name, self.replies = name, os.fdopen(reader)
        self.process = cleanup.enter_context(subprocess.Popen(command, text=True, **streams))
        os.close(writer)
        cleanup.callback(self.set_paused, False)
        self.run("single")

    def set_paused(self, paused):
        """vLLM's processes poll while idle. Ray's need their heartbeats, and are left to run."""
        if self.name.startswith("vllm"):
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self.process.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    process.suspend() if paused else process.resume()

    def run(self, workload):
        self.set_paused(False)
        print(workload, file=self.process.stdin, flush=True)
        speed = json.loads(self.replies.readline() or sys.exit(f"{self.name} has failed"))
        self.set_paused(True)
        return speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python")
    parser.add_argument("--workloads", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    parser.add_argument("--vllm-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--shards", nargs="+", default=["1", "2"])
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve[0], int(arguments.serve[1]))

    with ExitStack() as cleanup:
        ours = [Engine(f"samplepool:{n}", sys.executable, cleanup) for n in arguments.shards]
        peers = [Engine(f"vllm:{d}", arguments.peer_python, cleanup) for d in arguments.vllm_dtypes]
        engines, ratios = ours + peers, []
        print("| workload |", *(f"{engine.name} |" for engine in engines), "ratio |")
        print("|---" * (len(engines) + 2) + "|")
        for workload in arguments.workloads:
            runs = [[engine.run(workload) for engine in engines] for _ in range(RUNS + 1)]
            speeds = [statistics.median(column) for column in zip(*runs[1:], strict=True)]
            ratios.append(speeds[0] / max(speeds[len(ours) :]))
            cells = (f"{speed:.1f} |" for speed in speeds)
            print(f"| {workload} |", *cells, f"{ratios[-1]:.2f} |", flush=True)
    return min(ratios) < 1


if __name__ == "__main__":
    sys.exit(main())
