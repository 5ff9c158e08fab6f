"""The engines that the side-by-side scripts compare, each in a process of its own.

A name is FAMILY:SETTING, such as samplepool:int8 (one of ARITHMETICS, or a number of shards),
vllm:float32, transformers:float32 or llama.cpp:q8_0-flash (weights, and flash or plain attention).
checkout:FOLDER is another checkout of samplepool, such as the last release, on one shard. The
variable MODEL chooses the model, and RUNS how many runs a median has.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from samplepool.cluster.bench.workloads import Workload

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
VOCAB = 49_152  # Prompts are drawn from so many ids, which all of those models have.
MAX_MODEL_LEN = 2048
PEERS = Path(os.environ.get("PEERS", Path(__file__).parent.parent / ".venv-peers"))
CORES = len(os.sched_getaffinity(0))
RUNS = int(os.environ.get("RUNS", 3 if MODEL == LARGE else 5))
_SIXTEEN_BITS = {"compute_dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
ARITHMETICS = {
    "float32": {},
    "kv16": {"kv_cache_dtype": "bfloat16"},
    "bfloat16": _SIXTEEN_BITS,
    "int8": {"quantization": "int8", **_SIXTEEN_BITS},
    "int4": {"quantization": "int4", **_SIXTEEN_BITS},
}
_OPTIONS = {"max_model_len": MAX_MODEL_LEN, "enable_prefix_caching": False}


def _like_vllm(model, make_params):
    def generate(prompts, fields):
        prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = model.generate(prompts, [make_params(**own) for own in fields])
        return sum(len(result.outputs[0].token_ids) for result in results)

    return generate


def open_samplepool(setting):
    from samplepool import Pool, SamplingParams

    options = {"tensor_parallel_size": int(setting)} if setting.isdigit() else ARITHMETICS[setting]
    return _like_vllm(Pool(MODEL, **options, **_OPTIONS), SamplingParams)


def open_checkout(folder):
    import samplepool

    assert Path(samplepool.__file__).parents[1] == Path(folder).resolve()
    return open_samplepool("1")


def open_vllm(setting):
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "2")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, os.sched_getaffinity(0))))
    from vllm import LLM, SamplingParams

    dtype, _, eager = setting.partition("-")
    model = LLM(MODEL, dtype=dtype, enforce_eager=bool(eager), **_OPTIONS)
    generate = _like_vllm(model, SamplingParams)

    def sparing_it_seeds(prompts, fields):
        """The CPU build crashes on a seeded request whose prefill it has to cut into chunks."""
        chunked = sum(map(len, prompts)) > MAX_MODEL_LEN
        return generate(prompts, [own | {"seed": None} for own in fields] if chunked else fields)

    return sparing_it_seeds


def open_transformers(dtype):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    def generate(prompts, fields):
        ids, length = torch.tensor(prompts), fields[0]["max_tokens"]
        options = {"do_sample": fields[0].get("temperature") != 0, "top_k": None}
        options |= {k: v for k, v in fields[0].items() if k.startswith(("top_", "repetition"))}
        options |= {"max_new_tokens": length, "eos_token_id": None}
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return tokens.numel() - ids.numel()

    return generate


def load_gguf(weights):
    import llama_cpp as llama

    llama.llama_backend_init()
    path = os.fsencode(PEERS / f"{Path(MODEL).name}-{weights}.gguf")
    return llama.llama_model_load_from_file(path, llama.llama_model_default_params())


def open_llama_cpp(setting):
    """As in its own llama-batched-bench, it computes the logits and samples nothing."""
    import llama_cpp as llama

    weights, attention = setting.split("-")
    model = load_gguf(weights)
    batch, contexts = llama.llama_batch_init(MAX_MODEL_LEN, 0, 1), {}

    def context_for(rows, length):
        if (rows, length) not in contexts:
            options = llama.llama_context_default_params()
            options.n_ctx, options.n_seq_max = rows * -(-length // 256) * 256, rows
            options.n_threads = options.n_threads_batch = CORES
            options.flash_attn_type = attention == "flash"
            contexts[rows, length] = llama.llama_init_from_model(model, options)
        llama.llama_memory_clear(llama.llama_get_memory(contexts[rows, length]), False)
        return contexts[rows, length]

    def decode(context, tokens):
        for first in range(0, len(tokens), MAX_MODEL_LEN):
            part = tokens[first : first + MAX_MODEL_LEN]
            batch.n_tokens = len(part)
            for at, (row, position, token, wants_logits) in enumerate(part):
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, wants_logits
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
            assert llama.llama_decode(context, batch) == 0
        llama.llama_synchronize(context)

    def generate(prompts, fields):
        start, length = len(prompts[0]), fields[0]["max_tokens"]
        context, rows = context_for(len(prompts), start + length), range(len(prompts))
        prefill = [(r, at, prompts[r][at], at == start - 1) for r in rows for at in range(start)]
        decode(context, prefill)
        for position in range(start, start + length - 1):
            decode(context, [(row, position, prompts[row][-1], True) for row in rows])
        return len(prompts) * length

    return generate


FAMILIES = {
    "samplepool": open_samplepool,
    "checkout": open_checkout,
    "vllm": open_vllm,
    "llama.cpp": open_llama_cpp,
    "transformers": open_transformers,
}


def serve(name, reply_fd):
    """In an engine's process: run each workload on stdin, and reply with its seconds."""
    family, setting = name.split(":")
    generate = FAMILIES[family](setting)
    for run, line in enumerate(sys.stdin):
        workload = Workload(**json.loads(line))
        prompts, fields = workload.prompts(VOCAB, run), workload.fields()
        started = time.perf_counter()
        tokens = generate(prompts, fields)
        seconds = time.perf_counter() - started
        assert tokens == workload.num_prompts * workload.output_len
        os.write(reply_fd, f"{seconds}\n".encode())


class Engine(ExitStack):
    """`start_seconds` is the time from the start of its process to its first token."""

    def __init__(self, name):
        super().__init__()
        family, setting = name.split(":")
        self.name = name
        self._is_ours = family in ("samplepool", "checkout")
        environment = dict(os.environ)
        if family == "checkout":
            environment["PYTHONPATH"] = str(Path(setting).resolve())
        reader, writer = os.pipe()
        command = [sys.executable if self._is_ours else PEERS / "bin/python", __file__, name]
        streams = {"stdin": subprocess.PIPE, "stdout": sys.stderr, "pass_fds": [writer]}
        started, self._replies = time.perf_counter(), self.enter_context(os.fdopen(reader))
        process = subprocess.Popen([*command, str(writer)], text=True, env=environment, **streams)
        self._process = self.enter_context(process)
        os.close(writer)
        self.callback(self._set_paused, False)
        self.seconds(Workload(1, 32, 1))
        self.start_seconds = time.perf_counter() - started

    def seconds(self, workload):
        self._set_paused(False)
        if self._process.poll() is not None:
            sys.exit(f"{self.name} has ended with status {self._process.returncode}")
        print(json.dumps(asdict(workload)), file=self._process.stdin, flush=True)
        seconds = float(self._replies.readline() or sys.exit(f"{self.name} has failed"))
        self._set_paused(True)
        return seconds

    def _set_paused(self, paused):
        """Peers may poll while idle. Ray's processes need their heartbeats, and are left to run."""
        if not self._is_ours:
            with suppress(psutil.NoSuchProcess):
                parent = psutil.Process(self._process.pid)
                for process in [parent, *parent.children(recursive=True)]:
                    process.suspend() if paused else process.resume()


def speeds(contenders):
    """Each (engine, workload)'s median tokens a second, over interleaved runs after a warm-up."""
    for engine, work in contenders:
        # A whole run of a large model takes minutes. One prompt and a few tokens warm it as well.
        engine.seconds(replace(work, num_prompts=1, output_len=4) if MODEL == LARGE else work)
    rounds = [[engine.seconds(work) for engine, work in contenders] for _ in range(RUNS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    tokens = (work.num_prompts * work.output_len for _, work in contenders)
    return [count / seconds for count, seconds in zip(tokens, medians, strict=True)]


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
