"""The seeded requests whose results each release is held to. They use only the public API."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOB_FLAGS = ["--seed=11", "--top-p=0.9", "--logprobs=1", "--max-model-len=512", "--max-num-seqs=2"]

_STORY = "The lighthouse keeper counted the ships each night, and each night one was missing. " * 5
REQUESTS = {
    "readme": ("Hello, my name is", {"top_k": 50, "top_p": 0.9, "seed": 1}),
    "greedy": ("def fibonacci(n):", {"temperature": 0, "seed": 0}),
    "choices": ("Bees eat", {"n": 3, "temperature": 1.2, "seed": 2**63 + 5}),
    "penalties": (
        _STORY,
        {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.3, "seed": 3},
    ),
    "processed": (
        "Café 🐝:",
        {"min_p": 0.05, "top_p": 0.8, "logprobs_mode": "processed_logprobs", "seed": -7},
    ),
    "masked": ("Count: 1, 2,", {"logit_bias": {216: -2.5}, "bad_words": ["4"], "seed": 4}),
    "as-vllm": ("Once upon a time", {"convention": "vllm", "top_k": 5000, "seed": 5}),
    "scored": ("The sky is blue.", {"prompt_logprobs": 1, "max_tokens": 0, "seed": 6}),
    "chat": ([{"role": "user", "content": "Name a colour."}], {"stop": ["."], "seed": 7}),
}


def sample(pool, name):
    """One request's result as JSON data. Logprobs are in hex, so that every bit counts."""
    from samplepool import SamplingParams

    prompt, fields = REQUESTS[name]
    call = pool.generate if isinstance(prompt, str) else pool.chat
    [result] = call(prompt, SamplingParams(logprobs=1, **fields))
    return {
        "system_fingerprint": result.system_fingerprint,
        "prompt_token_ids": " ".join(map(str, result.prompt_token_ids)),
        "prompt_logprobs": [_exact(position) for position in result.prompt_logprobs or ()],
        "outputs": [
            {
                "text": output.text,
                "finish_reason": output.finish_reason,
                "token_ids": " ".join(map(str, output.token_ids)),
                "logprobs": [_exact(position) for position in output.logprobs],
            }
            for output in result.outputs
        ],
    }


def _exact(position):
    entries = (position or {}).items()
    return ", ".join(f"{token} #{entry.rank} {entry.logprob.hex()}" for token, entry in entries)
