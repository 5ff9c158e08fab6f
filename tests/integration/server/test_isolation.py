"""What holds beside hostile input even on a busy machine. benchmarks/isolation.py has the times."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
from live_server import CHAT, COMPLETIONS
from processes import wait_until

MIB = 1 << 20
HEALTHY = {"prompt": "a", "seed": 1, "user": "a" * 200_000}
HOSTILE = [
    (12, {"prompt": "", "user": "a" * 15 * MIB}, {400, 429}),
    (4, {"prompt": ["a" * 50] * 4095 + [""]}, {400}),
    (2, {"prompt": [1] * 300, "n": 1024, "echo": True, "logprobs": 256}, {400}),
    (1, {"prompt": "", "metadata": [[]] * 500_000}, {400, 429}),
    (1, {"prompt": "a" * 1000, "max_tokens": 0, "prompt_logprobs": 256}, {200}),
]


def test_a_healthy_request_is_answered_beside_hostile_ones_and_their_memory_returns(tiny):
    def memory():
        return psutil.Process(tiny.process.pid).memory_info().rss

    def status(content):
        return tiny.http.post(COMPLETIONS, content=content).status_code

    expected = tiny.answer(COMPLETIONS, HEALTHY)["choices"]
    before = memory()
    peak = before
    with ThreadPoolExecutor(20) as threads:
        sent = []
        for count, body, statuses in HOSTILE:
            content = json.dumps(body).encode()
            sent += [(threads.submit(status, content), statuses) for _ in range(count)]
        while not all(future.done() for future, _ in sent):
            assert tiny.answer(COMPLETIONS, HEALTHY)["choices"] == expected
            peak = max(peak, memory())
    assert [future.result() for future, statuses in sent if future.result() not in statuses] == []
    assert peak < before + 600 * MIB
    # Each object that outlives the crowd keeps the MiB that Python allocated it in.
    wait_until(lambda: memory() < before + 80 * MIB, 20)
    print(f"MiB: {before // MIB} before, {peak // MIB} at most, {memory() // MIB} after")


def test_a_top_p_of_zero_draws_the_best_token(tiny):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 40, "seed": 1}
    best = tiny.answer(CHAT, body | {"temperature": 0})["choices"]
    assert tiny.answer(CHAT, body)["choices"] != best
    for convention in ("transformers", "vllm", "sglang"):
        asked = body | {"top_p": 0, "temperature": 2, "convention": convention}
        assert tiny.answer(CHAT, asked)["choices"] == best
