"""Real shards on threads of this process, with no Ray."""

import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from samplepool.workers.backend import FlatBatch
from samplepool.workers.messages import ShardSpec, merge_results, merge_stages
from samplepool.workers.registry import load_shard
from samplepool.workers.transport.region import create_region
from samplepool.workers.transport.sockets import PeerAddresses, SocketCollective


def connect(shards, meanwhile=lambda addresses: None):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(shards)]
    peers = PeerAddresses([listener.getsockname() for listener in listeners], b"secret")
    meanwhile(peers.addresses)
    with ThreadPoolExecutor(shards) as threads:
        return list(threads.map(SocketCollective, listeners, [peers] * shards, range(shards)))


class LocalShards:
    def __init__(self, folder, shards=1, threads=1, over_tcp=False, spec=None, **limits):
        limits = {
            "max_model_len": 256,
            "max_num_seqs": 256,
            "max_num_batched_tokens": 512,
            "kv_cache_tokens": 2048,
            **limits,
        }
        self.spec = spec or ShardSpec(
            model=str(folder), folder=str(folder), shards=shards, threads=threads, **limits
        )
        self._threads = ThreadPoolExecutor(self.spec.shards)
        self._results = deque()
        *self._earlier_stages, self.runners = (
            self._load(stage, over_tcp) for stage in range(self.spec.stages)
        )

    @property
    def all_runners(self):
        return [runner for stage in [*self._earlier_stages, self.runners] for runner in stage]

    def _load(self, stage, over_tcp):
        spec = self.spec
        ranks = range(self.spec.shards)
        if over_tcp and spec.shards > 1:
            collectives = connect(spec.shards)
            return list(
                self._threads.map(lambda r: load_shard(spec, r, collectives[r], stage), ranks)
            )
        region = create_region() if spec.shards > 1 else None
        return [load_shard(spec, rank, region, stage) for rank in ranks]

    def submit(self, step):
        def run(stage, inputs):
            return list(self._threads.map(lambda shard, x: shard.step(step, x), stage, inputs))

        hidden = [None] * self.spec.shards
        earlier = []
        for stage in self._earlier_stages:
            hidden, results = zip(*run(stage, hidden), strict=True)
            earlier.append(results[0])
        self._results.append((run(self.runners, hidden), earlier))

    def collect(self):
        results, earlier = self._results.popleft()
        assert all(other.tokens == results[0].tokens for other in results)
        return merge_stages(merge_results(results), earlier)

    def control(self, control):
        for stage in [*self._earlier_stages, self.runners]:
            assert [runner.control(control) for runner in stage] == [control.number] * len(stage)

    def check(self):
        pass

    def logits(self, chunks, block_tables):
        """Run (slot, first position, token ids) chunks. Returns the logits of every token."""
        columns = zip(
            *(
                (token, start + index, slot)
                for slot, start, tokens in chunks
                for index, token in enumerate(tokens)
            ),
            strict=True,
        )
        tokens, positions, slots = (np.array(column, np.int32) for column in columns)
        sampled = np.arange(len(tokens), dtype=np.int32)
        batch = FlatBatch(
            token_ids=tokens,
            positions=positions,
            slots=slots,
            sampled=sampled,
            block_tables=np.array(block_tables, np.int32),
            states=np.stack([(slots + 1) * (positions > 0), slots + 1], 1),  # One for each slot.
        )
        return np.hstack(list(self._threads.map(lambda r: r._backend.execute(batch), self.runners)))

    def prefill(self, token_ids):
        return self.logits([(0, 0, token_ids)], [range(1, 9)])
