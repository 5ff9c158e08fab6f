"""The CPU time that a running server's own process spends on each token, streamed and not.

    python benchmarks/streaming.py --port 8000

It works on any server with OpenAI's completions, such as vLLM's. Workers are other processes,
so the model's work is not counted. Detokenizing, and talking to the workers, is.
"""

import argparse
import asyncio
import json
import time

import aiohttp
import psutil


async def complete(session, url, body):
    """Returns the numbers of tokens and of chunks."""
    async with session.post(url, json=body, raise_for_status=True) as response:
        text = await response.text()
    chunks = text.split("\n\n")[:-2] if body["stream"] else [text]
    return json.loads(chunks[-1].removeprefix("data: "))["usage"]["completion_tokens"], len(chunks)


async def measure(options):
    listeners = (x for x in psutil.net_connections() if x.status == psutil.CONN_LISTEN)
    server = psutil.Process(next(x.pid for x in listeners if x.laddr.port == options.port))
    url = f"http://127.0.0.1:{options.port}/v1/completions"
    whole = {"prompt": "Hello", "max_tokens": options.tokens, "ignore_eos": True, "stream": False}
    streamed = whole | {"stream": True, "stream_options": {"include_usage": True}}
    cases = {
        "whole": whole,
        "streamed": streamed,
        "streamed, logprobs=1": streamed | {"logprobs": 1},
    }
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await complete(session, url, streamed | {"max_tokens": 4})
        for name, body in cases.items():
            cpu, started = sum(server.cpu_times()[:2]), time.perf_counter()
            calls = (complete(session, url, body) for _ in range(options.concurrency))
            tokens, chunks = map(sum, zip(*await asyncio.gather(*calls), strict=True))
            cpu, seconds = sum(server.cpu_times()[:2]) - cpu, time.perf_counter() - started
            print(
                f"{name}: {cpu / tokens * 1e6:.0f} µs of CPU a token, "
                f"{tokens / seconds:.0f} tokens/s, {tokens / chunks:.1f} tokens a chunk"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    asyncio.run(measure(parser.parse_args()))
