"""A tenant's time to first token over HTTP, quiet and beside another tenant's flood."""

import asyncio
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import aiohttp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEYS = [
    {"key": "small", "tenant": "s"},
    {"key": "unbounded", "tenant": "u"},
    {"key": "bounded", "tenant": "b", "max_concurrent_requests": 16},
]
FLOOD = 512
PROMPT_TOKENS = 128
PROBES = 9


async def ask(session, key, prompt_tokens, max_tokens):
    prompt = [random.randrange(1000, 40_000) for _ in range(prompt_tokens)]
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {key}"}
    async with session.post("/v1/completions", json=body, headers=headers) as answer:
        await answer.read()
        return answer.status


async def probe(session):
    """The median and the longest, in seconds."""
    times = []
    for _ in range(PROBES):
        started = time.perf_counter()
        assert await ask(session, "small", PROMPT_TOKENS, max_tokens=1) == 200
        times.append(time.perf_counter() - started)
        await asyncio.sleep(random.random() / 4)
    return statistics.median(times), max(times)


async def flood(session, key):
    while True:
        if await ask(session, key, prompt_tokens=8, max_tokens=1000) == 429:
            await asyncio.sleep(5)


async def is_ready(session):
    with suppress(aiohttp.ClientError):
        async with session.get("/ready") as answer:
            return answer.status == 200
    return False


async def measure(port, label, keys):
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        while not await is_ready(session):
            await asyncio.sleep(0.5)
        quiet, _ = await probe(session)
        for key in keys:
            flooding = [asyncio.create_task(flood(session, key)) for _ in range(FLOOD)]
            await asyncio.sleep(6)
            median, longest = await probe(session)
            for task in flooding:
                task.cancel()
            await asyncio.gather(*flooding, return_exceptions=True)
            ratios = f"{median / quiet:.1f} | {longest / quiet:.1f}"
            print(f"| {label} | {key} | {quiet * 1000:.0f} | {ratios} |", flush=True)


def main():
    random.seed(0)
    print("| max_num_seqs | The flood's key | Quiet, ms | Median, times that | Longest |")
    print("|---" * 5 + "|")
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(KEYS, file)
        file.flush()
        for rows, keys in ((256, ["bounded", "unbounded"]), (32, ["unbounded"])):
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            command = [sys.executable, "-m", "samplepool", "serve", MODEL, f"--port={port}"]
            command += [f"--api-keys-file={file.name}", f"--max-num-seqs={rows}"]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
                try:
                    asyncio.run(measure(port, rows, keys))
                finally:
                    server.terminate()


if __name__ == "__main__":
    main()
