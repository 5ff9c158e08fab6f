"""The engine and the supervisors, over real drivers whose shards are fakes in this process."""

import threading
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from unittest import mock

from fake_shards import BLOCK, FakeShards, next_token

from samplepool import PoolError, SamplingParams
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.metrics import Metrics
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.replicas.manager import ReplicaManager
from samplepool.cluster.requests.state import RequestState
from samplepool.cluster.routing.dispatcher import DispatchPolicy
from samplepool.cluster.routing.engine import Engine
from samplepool.cluster.routing.groups import Group
from samplepool.cluster.sharing import host
from samplepool.cluster.sharing.connection import PoolConnection
from samplepool.cluster.sharing.listing import KnownAddress

UNREPORTED = 3  # The most tokens of a row that the pool has not heard of.
LIMITS = SchedulerLimits(
    max_rows=4, max_tokens=64, max_logits=4, block_size=BLOCK, num_blocks=101, prefix_caching=True
)


class FakeReplica:
    cache_tokens, kv_blocks, driver_pid, shards = 400, 100, 1, ()

    def __init__(self, world, group, stop):
        self.world, self.stop = world, stop
        group = group.name
        self.device_kind = group if len(world.groups) > 1 else world.device_kind
        self.timings = [(x, world.seconds[group](x)) for x in (1, 64) if group in world.seconds]
        self.node_lost = False

    def start(self, min_cache_tokens, weights):
        self.world.starts += 1
        if refusal := self.world.refusal or self.world.refusals.get(self.device_kind):
            self.stop.wait(0.005)
            raise refusal

    def begin(self, epoch, control):
        self.fake = FakeShards(LIMITS)
        self.driver = Driver(Scheduler(LIMITS, epoch), self.fake, 2)
        # Front ends get a step's tokens only once it is known not to crash.
        self.publish = self.driver._publisher.publish
        self.driver._publisher.publish = lambda report: report
        self.driver.step([control])
        self.world.shards.append(self.fake)

    def step(self, commands):
        return self.publish(self.run_step(commands))

    def run_step(self, commands):
        self.world.running.wait()
        report = self.driver.step(commands)
        rows = [row.history for row in self.fake.runner._table.rows.values()]
        for row in (row for row in rows if len(row.output) > UNREPORTED):
            self.world.ran_on[tuple(row.prompt)].add(self.device_kind)
        if self.timings:  # The fake's own times would say nothing.
            seconds = self.world.seconds[self.device_kind](report.tokens)
            report = replace(report, seconds={"forward": seconds})
        report = replace(report, load=replace(report.load, compilations=self.world.compilations))
        if cause := self.world.crash([[*row.prompt, *row.output] for row in rows]):
            self.node_lost = cause == "node"
            raise PoolError(f"lost a {cause}")
        return report

    def lost_nodes(self):
        self.world.before_verdict()
        return ["here"] if self.node_lost else []

    def close(self):
        self.world.closes += 1


class World:
    """With several groups, each one's name is its kind. `seconds` gives a step's time by group."""

    def __init__(self, replicas=1, max_queued=1000, crash=lambda _: None, seconds=(), **options):
        self.crash, self.refusal, self.device_kind = crash, None, "fake"
        self.seconds, self.refusals, self.ran_on = seconds, {}, defaultdict(set)
        self.shards = []  # Those of every life of every replica.
        self.before_verdict = lambda: None
        self.starts = self.closes = self.compilations = 0
        self.running = threading.Event()
        self.running.set()
        config = PoolConfig(data_parallel_size=replicas, max_num_seqs=4, **options)
        self.metrics = Metrics("model", "pool")
        policy = DispatchPolicy(max_queued, config.max_request_retries, UNREPORTED, batch_size=4)
        self.engine = Engine(self.metrics, policy, weights_digest="fake")
        self.groups = [Group(name, own) for name, own in config.groups().items()]
        self.replicas = ReplicaManager(
            model="",
            config=config,
            engine=self.engine,
            metrics=self.metrics,
            groups=self.groups,
            make_replica=partial(FakeReplica, self),
        )
        self.replicas.start(400)
        self.front_end = None
        self._host = None

    def connect(self):
        """From here on, requests belong to a front end that reaches the pool over sockets."""
        with mock.patch.object(host, "_identity", return_value="fake"):
            self._host = host.PoolHost(
                pool=mock.Mock(info=None, status=self.replicas.status),
                engine=self.engine,
                admission=mock.Mock(),
                metrics=self.metrics,
                max_queued=1000,
                host="127.0.0.1",
            )
        self.front_end = PoolConnection(KnownAddress(self._host.address), timeout=60)

    def close(self):
        self.running.set()
        self.replicas.close()
        if self.front_end:
            self.front_end.close()
            self._host.close()

    def submit(self, request, wait=True):
        """Returns a function that waits for its next delivery."""
        inbox = SimpleQueue()
        refusals = []
        request.listener = lambda x: (
            refusals.append(x) if isinstance(x, PoolError) else inbox.put(x)
        )
        if self.front_end:
            self.front_end.requests.submit([request], wait).result(60)
            if refusals:
                raise refusals[0]
        else:
            self.engine.submit([request], wait)
        return lambda: inbox.get(timeout=60)

    def send(self, prompt, count=20, wait=True, kind=None, n=1, caller="", tenant=None, **fields):
        kinds = [(group.kind, group.config) for group in self.groups]
        fingerprints = Fingerprints(kinds, "fake-{}".format).matching(kind)
        fingerprints = fingerprints if len(self.groups) > 1 else None
        request = make_request(prompt, count, n, fingerprints, **fields)
        request.caller = caller
        request.tenant = tenant
        return self.submit(request, wait)

    def total(self, name):
        if self.front_end:
            self.front_end.call("sync")
        samples = (x for family in self.metrics.registry.collect() for x in family.samples)
        return sum(sample.value for sample in samples if sample.name == f"samplepool:{name}")

    def states(self):
        return [replica.state for replica in self.replicas.status().replicas]


def make_request(prompt, count, n=1, fingerprints=None, **fields):
    return RequestState(
        request_id=str(prompt),
        prompt_token_ids=prompt,
        params=SamplingParams(top_k=1, seed=0, n=n, **fields),
        seed=0,
        max_tokens=count,
        fingerprint_by_kind=fingerprints,
        arrived=time.perf_counter(),
    )


def expected(prompt, count=20):
    history = list(prompt)
    for _ in range(count):
        history.append(next_token(history))
    return history[len(prompt) :]


def assert_whole(result, count=20):
    assert (result.error, result.outputs[0].token_ids) == (
        None,
        expected(result.prompt_token_ids, count),
    )
