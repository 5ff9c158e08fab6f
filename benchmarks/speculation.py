"""Prompt-lookup speculation on against off, in two pools that take turns."""

import statistics
import time

from samplepool import Pool, SamplingParams

MODEL, RUNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5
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
WORKLOADS = {
    "copying code, greedy": (COPY, 1, 0),
    "copying code, temperature 0.7": (COPY, 1, 0.7),
    "copying code, 8 requests at 0.7": (COPY, 8, 0.7),
    "rewording code, greedy": (PARAPHRASE, 1, 0),
    "a story, temperature 0.7": (STORY, 1, 0.7),
}


def run(pool, prompt, requests, temperature):
    """Output tokens a second, prefill included, and the tokens."""
    fields = {"temperature": temperature, "max_tokens": 96, "ignore_eos": True}
    params = [SamplingParams(seed=seed, **fields) for seed in range(requests)]
    started = time.perf_counter()
    tokens = [result.outputs[0].token_ids for result in pool.generate([prompt] * requests, params)]
    return sum(map(len, tokens)) / (time.perf_counter() - started), tokens


def main():
    plain = {"enable_prefix_caching": False}
    with Pool(MODEL, **plain) as off, Pool(MODEL, speculative_config={}, **plain) as on:
        if CODE[22:200] not in on.generate(COPY, GREEDY)[0].outputs[0].text:
            raise SystemExit("the model does not copy from the prompt")
        print("| Workload | Off | On | Ratio |\n" + "|---" * 4 + "|")
        for name, workload in WORKLOADS.items():
            runs = [[run(pool, *workload) for pool in (off, on)] for _ in range(RUNS + 1)][1:]
            if any(without[1] != with_drafts[1] for without, with_drafts in runs):
                raise SystemExit(f"speculation changed the tokens of: {name}")
            slow, fast = (
                statistics.median(rate for rate, _ in side) for side in zip(*runs, strict=True)
            )
            print(f"| {name} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} |", flush=True)


if __name__ == "__main__":
    main()
