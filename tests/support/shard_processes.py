"""One stage of real shards, each in a process of its own and with no Ray.

Steps reach them over sockets, as in a pool.
"""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.workers.messages import merge_results
from samplepool.workers.registry import load_shard
from samplepool.workers.transport.rpc import Raised, RpcClient, serve_replies, transfer
from samplepool.workers.transport.sockets import PeerAddresses, SocketCollective, listen_on

_STEP_SECONDS = 120
_own = {}  # What a shard's process keeps between calls.


def _listen():
    _own["listener"] = listen_on("127.0.0.1")
    return _own["listener"].getsockname()


def _serve(load, spec, rank, peers):
    if os.environ.get("TRITON_INTERPRET") == "1":
        from quick_interpreter import hasten

        hasten()
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
    os.environ |= {"NCCL_HOSTID": f"shard-{rank}", "NCCL_IB_DISABLE": "1"}
    collective = SocketCollective(_own["listener"], peers, rank) if spec.shards > 1 else None
    _own["runner"] = runner = load(spec, rank, collective, 0)
    return runner.info, serve_replies(runner.replies)


def _call(function, *arguments):
    return function(_own["runner"], *arguments)


def _control(runner, control):
    return runner.control(control)


def _stage(runner, control):
    runner.stage(control)


class ShardProcesses:
    """See `driver.loop.Shards`. Use it in a `with` block."""

    def __init__(self, spec, load=load_shard):
        self.spec = spec
        self._load = load
        context = multiprocessing.get_context("spawn")
        self._processes = [ProcessPoolExecutor(1, context) for _ in range(spec.shards)]

    def __enter__(self):
        listening = [process.submit(_listen) for process in self._processes]
        peers = PeerAddresses([address.result() for address in listening], b"secret")
        loads = [
            process.submit(_serve, self._load, self.spec, rank, peers)
            for rank, process in enumerate(self._processes)
        ]
        try:
            self.infos, endpoints = zip(*(loaded.result() for loaded in loads), strict=True)
        except BaseException:
            self.__exit__()
            raise
        self._clients = [RpcClient(endpoint) for endpoint in endpoints]
        return self

    def __exit__(self, *_):
        for process in self._processes:
            for child in process._processes.values():
                child.kill()  # NCCL would wait at exit for the graphs that use it.
            process.shutdown()

    def driver(self, steps_in_flight=2, **limits):
        """A driver whose scheduler has the shards' own limits, except for those that are given."""
        own = SchedulerLimits.of_shards(self.spec, self.infos)
        return Driver(Scheduler(replace(own, **limits)), self, steps_in_flight)

    def on_each(self, function, *arguments):
        """The results of `function(runner, *arguments)`, from each shard's process."""
        calls = [process.submit(_call, function, *arguments) for process in self._processes]
        return [call.result() for call in calls]

    def submit(self, step):
        arguments = pickle.dumps((step,))
        for client in self._clients:
            client.call(arguments)

    def collect(self):
        while not all(client.replies for client in self._clients):
            assert transfer(self._clients, _STEP_SECONDS), "the step hangs"
            assert not any(client.broken for client in self._clients), "a shard has died"
        results = [client.replies.popleft() for client in self._clients]
        for result in results:
            assert not isinstance(result, Raised), result.traceback
            assert result.tokens == results[0].tokens
        return merge_results(results)

    def stage(self, control):
        self.on_each(_stage, control)

    def control(self, control):
        assert set(self.on_each(_control, control)) == {control.number}

    def check(self):
        pass
