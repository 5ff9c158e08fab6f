import json
import subprocess

import pytest
from live_server import KEY, NAME
from processes import SAMPLEPOOL

SIZES = ["--num-prompts=6", "--input-len=20", "--output-len=9"]


def bench(*arguments):
    return subprocess.run([*SAMPLEPOOL, "bench", *arguments], capture_output=True, text=True)


def test_it_measures_a_server(tiny):
    key = f"--api-key={KEY}"
    ran = bench("serve", NAME, f"--base-url={tiny.url}/v1", key, *SIZES, "--top-k=8", "--json")
    figures = json.loads(ran.stdout)
    assert (figures["completed"], figures["total_output_tokens"]) == (6, 54)
    assert 0 < figures["median_ttft_ms"] < figures["median_e2el_ms"] < 1000 * figures["duration"]

    cut = bench(
        "serve", NAME, f"--base-url={tiny.url}", key, "--allowed-token-ids=9", "--stop-token-ids=9"
    )
    assert "fewer than 2048 tokens" in cut.stderr

    refused = bench("serve", NAME, f"--base-url={tiny.url}", key, "--input-len=5000")
    assert refused.returncode == 1
    assert "says 400" in refused.stderr


@pytest.mark.parametrize("command", ["throughput", "serve"])
def test_it_measures_a_pool_of_its_own(model, command):
    rows = bench(command, model, *SIZES, "--workload=long-prompt").stdout.splitlines()
    table = {row[:24].strip(): row[24:].split() for row in rows}
    assert (table["Input tokens"], table["Output tokens"]) == (["120"], ["54"])
    assert ("Inter-token latency" in table) == (command == "serve")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["throughput", "--workload=big"], "one of single, mixed-32"),
        (["throughput", "--max-tokens=5"], "--output-len"),
        (["throughput", "--output-len=2040"], "come to 2072 tokens"),
        (["serve", "--n=2"], "n: should be 1"),
        (["serve", "--request-rate=nan"], "request_rate"),
        (["serve", "--base-url=http://127.0.0.1:9", "--max-num-seqs=2"], "cannot go with"),
    ],
)
def test_a_mistake_gets_one_line(model, arguments, cause):
    ran = bench(arguments[0], model, *arguments[1:])
    assert (ran.returncode, ran.stdout) == (2, "")
    assert cause in ran.stderr.splitlines()[-1]
