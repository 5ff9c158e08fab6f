"""The CPU time of the drivers and of the pool's own process, with stand-in shards and no Ray.

Each replica is the real driver and scheduler. Its shards only wait for the step's time and hand
back tokens. Every message is pickled as Ray would, and each side is charged for its own half.
"""

import argparse
import pickle
import statistics
import threading
import time
from collections import deque

import numpy as np

from samplepool import SamplingParams
from samplepool.cluster import waiting
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.replicas.manager import ReplicaManager
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.routing.dispatcher import DispatchPolicy
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.routing.groups import Group
from samplepool.workers.messages import StepResult

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, OUTPUT, STEP_SECONDS = 32, 256, 0.01


class StandIn:
    """Both a replica, and its driver's shards."""

    device_kind, cache_tokens, kv_blocks, driver_pid, shards = "stand-in", 1 << 20, 1 << 15, 1, ()
    timings = ()

    def __init__(self, rows, text):
        self.rows, self.text = rows, text
        self.driver_seconds = self.elsewhere_seconds = 0.0
        self.full_steps = []
        self._queue, self._running = deque(), {}

    def begin(self, epoch, control):
        limits = SchedulerLimits(
            max_rows=self.rows,
            max_tokens=self.rows * PROMPT,
            max_logits=self.rows,
            block_size=32,
            num_blocks=self.kv_blocks,
            prefix_caching=True,
        )
        self._driver = Driver(Scheduler(limits, epoch), self, 2)

    def step(self, commands):
        sent, started, self._shard_seconds = pickle.dumps(commands), time.thread_time(), 0.0
        report = self._driver.step(pickle.loads(sent))
        reply, spent = pickle.dumps(report), time.thread_time() - started
        self.elsewhere_seconds += spent
        self.driver_seconds += spent - self._shard_seconds
        if len(report.progress) == self.rows:
            self.full_steps.append(spent - self._shard_seconds)
        return pickle.loads(reply)

    def submit(self, step):
        self._queue.append(pickle.dumps(step))

    def collect(self):
        started, step = time.thread_time(), pickle.loads(self._queue.popleft())
        for row in step.left:
            del self._running[row]
        self._running |= dict.fromkeys(join.row for join in step.joined)
        size = len(self.text)
        tokens = {row: [self.text[(row * 7 + step.number) % size]] for row in self._running}
        reply = pickle.dumps(
            StepResult(step.epoch, step.number, tokens=tokens, seconds={"forward": 0.0})
        )
        time.sleep(STEP_SECONDS)
        self._shard_seconds += time.thread_time() - started
        return pickle.loads(reply)

    def start(self, min_cache_tokens): ...

    def check(self): ...

    def close(self): ...


def measure(model, replicas, rows, streaming):
    config = PoolConfig(data_parallel_size=replicas, max_num_seqs=rows)
    text = model.tokenizer.encode(argparse.__doc__, 8192)
    metrics, made = Metrics(MODEL, "default"), []
    engine = Engine(metrics, DispatchPolicy(1 << 20, 3, 3), model.weights_digest)

    def make_replica(group, stop):
        made.append(stand_in := StandIn(rows, text))
        return stand_in

    manager = ReplicaManager(
        model=MODEL,
        config=config,
        engine=engine,
        metrics=metrics,
        groups=[Group("0", config)],
        make_replica=make_replica,
    )
    manager.start(model.max_model_len)
    admission = Admission(
        model, model.max_model_len, Fingerprints([(StandIn.device_kind, config)], str), 0
    )
    params = SamplingParams(max_tokens=OUTPUT, ignore_eos=True)
    prompts = np.random.default_rng(0).integers(1000, 40_000, (replicas * rows, PROMPT)).tolist()

    started, done = time.process_time(), threading.Semaphore(0)
    requests = [admission.admit({"prompt_token_ids": ids}, params, None) for ids in prompts]
    if streaming:
        for request in requests:
            request.streaming, request.listener = True, lambda x: x.finished and done.release()
        engine.submit(requests)
        for _ in requests:
            done.acquire()
    else:
        waiting.run_all(engine, requests)
    front = time.process_time() - started - sum(x.elsewhere_seconds for x in made)
    manager.close()
    tokens = len(requests) * OUTPUT
    step = statistics.median(seconds for x in made for seconds in x.full_steps)
    return step * 1e3, sum(x.driver_seconds for x in made) / tokens * 1e6, front / tokens * 1e6


def main():
    model = ModelDescription(MODEL, PoolConfig())
    print("| Replicas x rows | Results | Driver step, ms | Driver, µs a token ", end="")
    print("| Front end, µs a token | Front end's limit, tokens a second |\n" + "|---" * 6 + "|")
    for replicas, rows in ((1, 512), (8, 64), (8, 512)):
        for streaming in (False, True):
            runs = [
                measure(model, replicas, rows, streaming)
                for _ in range(1 if rows * replicas > 512 else 3)
            ]
            step, driver, front = map(statistics.median, zip(*runs, strict=True))
            figures = f"{step:.2f} | {driver:.1f} | {front:.1f} | {1e6 / front:,.0f}"
            print(f"| {replicas} x {rows} | {'streamed' if streaming else 'whole'} | {figures} |")


if __name__ == "__main__":
    main()
