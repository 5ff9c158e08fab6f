"""A Pool on Ray against its peers. The exit status is 1 if a target is missed.

docs/performance.md has the commands, and engines.py the names that --peers takes.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace

from engines import LARGE, MODEL, MOE, RUNS, Engine, speeds

from samplepool.cluster.bench.workloads import WORKLOADS, Workload
from samplepool.workers.cpu.kernels.matrices.features import AVX512_BF16

if MODEL == LARGE:
    _shorter = replace(WORKLOADS["long-prompt"], num_prompts=2, input_len=1024, output_len=64)
    WORKLOADS = WORKLOADS | {"long-prompt": _shorter}
# For each of our settings: its peers, and how many times the fastest one's speed is the target.
_SIXTEEN_BITS = ["vllm:float32", "llama.cpp:f16-flash"]
if AVX512_BF16:
    _SIXTEEN_BITS = ["vllm:bfloat16", "llama.cpp:f16-flash", "llama.cpp:bf16-flash"]
TARGETS = {
    "float32": (["vllm:float32"], 1.1),
    "kv16": (_SIXTEEN_BITS, 1.3 if MODEL == MOE else 1.5),
    "bfloat16": (_SIXTEEN_BITS, 1.3 if MODEL == MOE else 1.5),
    "int8": (["llama.cpp:q8_0-flash"], 1.2),
    "int4": (["llama.cpp:q4_0-flash"], 1.2),
}
LEVEL = 0.97  # Times another checkout's speed. Two equal ones differ by about this much.
ALL_CONTROLS = {
    **{"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "min_tokens": 16},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    **{"logit_bias": {100: 1, 200: -1}, "bad_words": ["the cat", "dog"], "stop": ["@@@@"]},
}


def verdict(what, figure, least):
    print(f"{what}: {figure:.3f}, {'meets' if figure >= least else 'MISSES'} {least}", flush=True)
    return figure >= least


def workloads(arguments, cleanup):
    """Whether each of our settings meets its target on every workload. All engines take turns."""
    peers_of = {setting: arguments.peers or TARGETS[setting][0] for setting in arguments.settings}
    names = {name: None for own, peers in peers_of.items() for name in (_ours(own), *peers)}
    engines = [cleanup.enter_context(Engine(name)) for name in names]
    met = []
    for workload in arguments.workloads:
        found = speeds([(engine, WORKLOADS[workload]) for engine in engines])
        speed = dict(zip(names, found, strict=True))
        print(workload, *(f"{name} {x:.2f}" for name, x in speed.items()), sep=" | ")
        for setting, peers in peers_of.items():
            is_against_ourselves = all(name.startswith("checkout:") for name in peers)
            target = LEVEL if is_against_ourselves else TARGETS[setting][1]
            ratio = speed[_ours(setting)] / max(speed[name] for name in peers)
            met.append(verdict(f"{workload}, {setting}, times the fastest peer", ratio, target))
    return all(met)


def _ours(setting):
    return f"samplepool:{setting}"


def controls(_, cleanup):
    pool = cleanup.enter_context(Engine("samplepool:1"))
    greedy, controlled = (Workload(32, 32, 64, x) for x in ({"temperature": 0}, ALL_CONTROLS))
    pool.seconds(controlled)
    # The difference is less than the machine drifts, which cancels within such a group of four.
    order = greedy, controlled, controlled, greedy
    groups = [[pool.seconds(workload) for workload in order] for _ in range(2 * RUNS)]
    ratios = sorted((a + d) / (b + c) for a, b, c, d in groups)
    print("each group:", *(f"{ratio:.3f}" for ratio in ratios))
    return verdict("all controls, times greedy", statistics.median(ratios), 0.97)


def shards(_, cleanup):
    pools = [cleanup.enter_context(Engine(f"samplepool:{count}")) for count in (1, 2, 3)]
    one, two, three = speeds([(pool, WORKLOADS["mixed-32"]) for pool in pools])
    print(f"one shard {one:.1f} | two {two:.1f} | three {three:.1f}")
    return verdict("two shards, times one", two / one, 0.8)


def start(*_):
    def seconds(name):
        with Engine(name) as engine:
            return engine.start_seconds

    # vLLM starts soonest uncompiled. The first round fills the caches on disk.
    rounds = [[seconds(x) for x in ("samplepool:1", "vllm:float32-eager")] for _ in range(RUNS + 1)]
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"seconds to the first token: samplepool {ours:.2f} | vLLM {theirs:.2f}")
    return verdict("vLLM's start, times ours", theirs / ours, 4)


def main():
    parts = {part.__name__: part for part in (workloads, controls, shards, start)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--workloads", choices=WORKLOADS, nargs="+", default=list(WORKLOADS))
    settings = ["float32", "bfloat16" if AVX512_BF16 else "kv16", "int8", "int4"]
    parser.add_argument("--settings", choices=TARGETS, nargs="+", default=settings)
    parser.add_argument("--peers", nargs="+", help="in place of each setting's own")
    arguments, met = parser.parse_args(), []
    for name in arguments.parts:
        with ExitStack() as cleanup:
            met.append(parts[name](arguments, cleanup))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
