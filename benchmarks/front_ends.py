"""The CPU time that each process of a server spends on a streamed token, with stand-in shards.

This process is the pool's. The drivers, the front ends and the HTTP client are the real ones, each
in a process of its own. The shards only wait for the step's time, and hand back tokens.
"""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import threading
import time
from collections import deque
from contextlib import ExitStack, closing
from unittest import mock

import aiohttp
import psutil

from samplepool.cluster import local_client
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.runtime.calls import await_rpc_replies, call_all
from samplepool.cluster.server.front_ends import FrontEnds, FrontEndSpec
from samplepool.cluster.server.settings import ServerSettings
from samplepool.workers.messages import StepResult
from samplepool.workers.transport.rpc import RpcClient, serve_calls

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPAWN = multiprocessing.get_context("spawn")
ROWS = 256
OUTPUT = 256
STEP_SECONDS = 0.04  # Slow enough for two cores to send each token by itself.
PROMPT = "Tell me about the history of the city, its river, its bridges and its markets. " * 2


class StandInShards:
    def __init__(self):
        self._steps = deque()
        self._rows = {}

    def submit(self, step):
        self._steps.append(step)

    def collect(self):
        step = self._steps.popleft()
        for row in step.left:
            del self._rows[row]
        self._rows |= {join.row: join.request.prompt_token_ids for join in step.joined}
        tokens = {row: [words[step.number % len(words)]] for row, words in self._rows.items()}
        time.sleep(STEP_SECONDS)
        return StepResult(step.epoch, step.number, tokens=tokens, seconds={"forward": STEP_SECONDS})

    def control(self, control): ...

    def check(self): ...


def run_driver(epoch, pipe):
    limits = SchedulerLimits(
        max_rows=ROWS,
        max_tokens=65_536,
        max_logits=ROWS,
        block_size=32,
        num_blocks=1 << 15,
        prefix_caching=False,
    )
    pipe.send(serve_calls(Driver(Scheduler(limits, epoch), StandInShards(), 2).step))
    threading.Event().wait()


class StandInReplica:
    device_kind = "stand-in"
    cache_tokens = 1 << 20
    kv_blocks = 1 << 15
    driver_pid = 0
    shards = timings = ()

    def start(self, min_cache_tokens, weights): ...

    def begin(self, epoch, control):
        pipe, other_end = SPAWN.Pipe()
        self._process = SPAWN.Process(target=run_driver, args=(epoch, other_end))
        self._process.start()
        self._rpc = RpcClient(pipe.recv())
        self.driver_pid = self._process.pid
        self.step([control])

    def step(self, commands):
        call_all([self._rpc], commands)
        return await_rpc_replies({"the driver": self._rpc}, {}, timeout=60)[0]

    def close(self):
        self._process.kill()


async def stream_all(port):
    """Returns the number of events."""
    body = {"prompt": PROMPT, "max_tokens": OUTPUT, "ignore_eos": True, "stream": True}

    async def stream(session):
        async with session.post(f"http://127.0.0.1:{port}/v1/completions", json=body) as answer:
            answer.raise_for_status()
            return (await answer.read()).count(b"\n\n") - 1

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return sum(await asyncio.gather(*(stream(session) for _ in range(ROWS))))


def run_client(port):
    return asyncio.run(stream_all(port))


def measure(pool, port, front_ends, client):
    """Microseconds a token: in the pool's process, the driver, the busiest front end and all."""
    processes = [psutil.Process(), psutil.Process(pool.status().driver_pid), *front_ends]
    before = [sum(process.cpu_times()[:2]) for process in processes]
    events = client.apply(run_client, [port])
    after = [sum(process.cpu_times()[:2]) for process in processes]
    tokens = ROWS * OUTPUT
    own, driver, *each = (1e6 * (b - a) / tokens for a, b in zip(before, after, strict=True))
    return own, driver, max(each), sum(each), own + driver + sum(each), tokens / events


def start_front_ends(pool, count, cleanup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = ServerSettings(model=MODEL, api_server_count=count)
    spec = FrontEndSpec(settings=settings, defaults={}, host="127.0.0.1", port=port)
    before = set(psutil.Process().children())
    front_ends = cleanup.enter_context(closing(FrontEnds(spec)))
    front_ends.connect(pool)
    return port, list(set(psutil.Process().children()) - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 4])
    options = parser.parse_args()
    with ExitStack() as cleanup:
        cleanup.enter_context(
            mock.patch.multiple(
                local_client,
                SESSION=mock.Mock(is_local=False),
                own_host=lambda: "127.0.0.1",
                resolve_hardware=lambda config, _: config,
                _replica_factory=lambda *_: lambda *_: StandInReplica(),
            )
        )
        config = PoolConfig(device="cpu", backend="native", max_num_seqs=ROWS)
        pool = cleanup.enter_context(closing(local_client.LocalClient(MODEL, config)))
        client = cleanup.enter_context(SPAWN.Pool(1))
        pool.reset_prefix_cache()  # It returns once the driver's process is there.
        servers = {count: start_front_ends(pool, count, cleanup) for count in options.counts}
        runs = {count: [] for count in servers}
        for _ in range(1 + options.runs):
            for count, server in servers.items():
                runs[count].append(measure(pool, *server, client))
    print("| Front ends | Pool | Driver | Busiest front end | All front ends | In all ", end="")
    print("| Tokens an event |\n" + "|---" * 7 + "|")
    for count, (_, *timed) in runs.items():
        medians = map(statistics.median, zip(*timed, strict=True))
        print(f"| {count} |", " | ".join(f"{median:.1f}" for median in medians), "|")


if __name__ == "__main__":
    main()
