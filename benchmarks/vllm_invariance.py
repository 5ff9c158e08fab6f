"""How far backend vllm keeps a request's bits and tokens when the circumstances change."""

import argparse

import numpy as np

from samplepool import Pool, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, TOKENS = 16, 48
TOPICS = ("rivers", "bees", "clocks", "bread")
# Each has a block of its own for the prefix cache, and grows into a third one.
PROMPTS = [
    f"Note {number}. " + f"We have much to learn about {TOPICS[number % 4]} today. " * 24 + "First,"
    for number in range(REQUESTS)
]
PARAMS = [
    SamplingParams(temperature=1, seed=seed, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
    for seed in range(REQUESTS)
]


def drawn(results):
    """[requests, tokens] ids and logprobs."""
    outputs = [result.outputs[0] for result in results]
    pairs = [zip(output.token_ids, output.logprobs, strict=True) for output in outputs]
    logprobs = [[told[token].logprob for token, told in own] for own in pairs]
    return np.array([output.token_ids for output in outputs]), np.array(logprobs)


def compare(name, plain, changed):
    # Once a token differs, the later ones answer another question.
    agree = np.logical_and.accumulate(plain[0] == changed[0], axis=1)
    gaps = np.abs(plain[1] - changed[1])[agree]
    figures = f"{(gaps == 0).mean():.0%}", f"{gaps.max():.1g}", f"{agree[:, -1].sum()}"
    print(f"| {name} | {' | '.join(figures)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="cpu")
    common = {"backend": "vllm", "max_model_len": 512, **vars(parser.parse_args())}

    print(f"| Change | Logprobs with the same bits | Largest gap | Same text, of {REQUESTS} |")
    print("|---" * 4 + "|")
    with Pool(MODEL, **common, kv_cache_tokens=8192, enable_prefix_caching=False) as pool:
        plain = drawn(pool.generate(*pair)[0] for pair in zip(PROMPTS, PARAMS, strict=True))
        compare("All in one batch", plain, drawn(pool.generate(PROMPTS, PARAMS)))
    changes = {
        "Chunks of 50 tokens": {"max_num_batched_tokens": 50},
        "Preemption": {"kv_cache_tokens": 1024},
        "Three shards": {"tensor_parallel_size": 3},
    }
    for name, options in changes.items():
        with Pool(MODEL, **common, **{"kv_cache_tokens": 8192, **options}) as pool:
            compare(name, plain, drawn(pool.generate(PROMPTS, PARAMS)))
            assert bool(pool.status().preemptions) == (name == "Preemption")
            if "max_num_batched_tokens" in options:
                compare("And a warm prefix cache", plain, drawn(pool.generate(PROMPTS, PARAMS)))


if __name__ == "__main__":
    main()
