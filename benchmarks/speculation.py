"""Speculation on against off, in two pools that take turns: prompt lookup, or a draft model."""

import argparse
import json
import statistics
import time
from typing import NamedTuple
from urllib.request import urlopen

from prometheus_client.parser import text_string_to_metric_families

from samplepool import Pool, SamplingParams

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CODE = '''def read_config(path):
    """Load the settings, and fill in what the file leaves out."""
    with open(path, encoding="utf-8") as file:
        settings = json.load(file)
    for name, default in DEFAULTS.items():
        if name not in settings:
            logger.info("Using the default for %s", name)
            settings[name] = default
    if settings["workers"] < 1:
        raise ValueError("workers should be at least 1")
    return settings
'''
COPY = f"# a.py\n{CODE}\n# b.py\n{CODE}\n# c.py\ndef read_config(path):"
PARAPHRASE = f"{CODE}\n\ndef read_config(path):"
GREEDY = SamplingParams(temperature=0, max_tokens=96)
STORY = "Once upon a time, in a village by the sea,"
CHAT = [{"role": "user", "content": "How do vaccines work? Explain it to a teenager."}]
TASK = [{"role": "user", "content": "Write a Python function that finds all primes up to n."}]


class Workload(NamedTuple):
    prompt: str | list  # Text, or a chat's messages.
    temperature: float
    requests: int = 1
    tokens: int = 96


LOOKUP_WORKLOADS = {
    "copying code, greedy": Workload(COPY, 0),
    "copying code, temperature 0.7": Workload(COPY, 0.7),
    "copying code, 8 requests at 0.7": Workload(COPY, 0.7, requests=8),
    "rewording code, greedy": Workload(PARAPHRASE, 0),
    "a story, temperature 0.7": Workload(STORY, 0.7),
}
DRAFT_MODEL_WORKLOADS = {
    "chat, greedy": Workload(CHAT, 0),
    "chat, temperature 0.7": Workload(CHAT, 0.7),
    "code, greedy": Workload(TASK, 0),
    "code, temperature 0.7": Workload(TASK, 0.7),
    "a story, 8 requests at 0.7": Workload(STORY, 0.7, requests=8, tokens=24),
}


def run(pool, workload, first_seed):
    """Output tokens a second, prefill included, and the tokens."""
    fields = {"temperature": workload.temperature, "max_tokens": workload.tokens}
    seeds = range(first_seed, first_seed + workload.requests)
    params = [SamplingParams(seed=seed, ignore_eos=True, **fields) for seed in seeds]
    call = pool.generate if isinstance(workload.prompt, str) else pool.chat
    started = time.perf_counter()
    results = call([workload.prompt] * workload.requests, params)
    seconds = time.perf_counter() - started
    tokens = [result.outputs[0].token_ids for result in results]
    return sum(map(len, tokens)) / seconds, tokens


def draft_counts(pool):
    """How many drafts it has run so far, and how many it has kept."""
    with urlopen(f"http://127.0.0.1:{pool.status().metrics_port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    totals = {family.name: family.samples[0].value for family in families if family.samples}
    return [totals[f"samplepool:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted")]


def compare(off, on, workloads, seeds):
    """Print a row for each workload, with the medians over a run for each seed."""
    for pool in (off, on):
        run(pool, Workload(STORY, 0.7, tokens=16), 0)  # A warm-up.
    print("| Workload | Off | On | Ratio | Drafts kept |\n" + "|---" * 5 + "|")
    for name, workload in workloads.items():
        before = draft_counts(on)
        runs = [[run(pool, workload, seed) for pool in (off, on)] for seed in seeds]
        if any(without[1] != with_drafts[1] for without, with_drafts in runs):
            raise SystemExit(f"speculation changed the tokens of: {name}")
        slow, fast = (
            statistics.median(rate for rate, _ in side) for side in zip(*runs, strict=True)
        )
        drafted, kept = (now - then for now, then in zip(draft_counts(on), before, strict=True))
        share = f"{kept / drafted:.0%}" if drafted else "none made"
        print(f"| {name} | {slow:.1f} | {fast:.1f} | {fast / slow:.2f} | {share} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", nargs="?", choices=["ngram", "draft_model"], default="ngram")
    parser.add_argument("--runs", type=int, help="by default 5, or 3 with a draft model")
    parser.add_argument("--options", type=json.loads, default={}, help="for both pools, as JSON")
    parser.add_argument("--keys", type=json.loads, default={}, help="for speculative_config")
    args = parser.parse_args()

    is_lookup = args.method == "ngram"
    model = SMALL if is_lookup else LARGE
    speculation = ({} if is_lookup else {"model": SMALL}) | args.keys
    plain = {"enable_prefix_caching": False} | args.options
    with (
        Pool(model, **plain) as off,
        Pool(model, speculative_config=speculation, metrics_port=0, **plain) as on,
    ):
        if not is_lookup:  # How many drafts are kept depends on the text, so the seed varies.
            compare(off, on, DRAFT_MODEL_WORKLOADS, seeds=range(args.runs or 3))
            return
        if CODE[22:200] not in on.generate(COPY, GREEDY)[0].outputs[0].text:
            raise SystemExit("the model does not copy from the prompt")
        compare(off, on, LOOKUP_WORKLOADS, seeds=[0] * (args.runs or 5))


if __name__ == "__main__":
    main()
