"""A Pool on Ray against its peers. The exit status is 1 if a target is missed.

docs/performance.md has the commands, and engines.py the names that --peers takes.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack

from engines import MODEL, MOE, RUNS, Engine, speeds

from samplepool.cluster.bench.workloads import WORKLOADS, Workload

# Times vLLM's speed, and times the fastest peer's.
TARGETS = {"single": (2, 1.5), "mixed-32": (2.5, 1.5), "long-prompt": (1.4, 1.4)}
if MODEL == MOE:
    TARGETS = {"single": (1.3, 1.3), "mixed-32": (1.3, 1.3)}
LEVEL = 0.97  # Times another checkout's speed. Two equal ones differ by about this much.
PEERS = ["vllm:float32", "vllm:bfloat16", "llama.cpp:f16-flash", "transformers:float32"]
ALL_CONTROLS = {
    **{"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "min_tokens": 16},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.2},
    **{"logit_bias": {100: 1, 200: -1}, "bad_words": ["the cat", "dog"], "stop": ["@@@@"]},
}


def verdict(what, figure, least):
    print(f"{what}: {figure:.3f}, {'meets' if figure >= least else 'MISSES'} {least}", flush=True)
    return figure >= least


def workloads(arguments, cleanup):
    names = ["samplepool:1", *arguments.peers]
    engines, met = [cleanup.enter_context(Engine(name)) for name in names], []
    for name in arguments.workloads:
        ours, *theirs = found = speeds([(engine, WORKLOADS[name]) for engine in engines])
        print(
            name, *(f"{engine} {x:.1f}" for engine, x in zip(names, found, strict=True)), sep=" | "
        )
        met += compare(name, ours, dict(zip(arguments.peers, theirs, strict=True)))
    return all(met)


def compare(workload, ours, peers):
    """Whether each target is met. `peers` has their speeds by name."""
    checkouts = {name: speed for name, speed in peers.items() if name.startswith("checkout:")}
    others = [speed for name, speed in peers.items() if name not in checkouts]
    vllm = [speed for name, speed in peers.items() if name.startswith("vllm:")]
    times_vllm, times_fastest = TARGETS[workload]
    for name, speed in checkouts.items():
        yield verdict(f"{workload}, times {name}", ours / speed, LEVEL)
    if vllm:
        yield verdict(f"{workload}, times vLLM", ours / max(vllm), times_vllm)
    if others:
        yield verdict(f"{workload}, times the fastest peer", ours / max(others), times_fastest)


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
    parser.add_argument("--workloads", choices=TARGETS, nargs="+", default=list(TARGETS))
    parser.add_argument("--peers", nargs="+", default=PEERS)
    arguments, met = parser.parse_args(), []
    for name in arguments.parts:
        with ExitStack() as cleanup:
            met.append(parts[name](arguments, cleanup))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
