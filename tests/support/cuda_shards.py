"""CUDA back ends on threads of this process: on one GPU, or under the interpreter."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from quick_interpreter import hasten

from samplepool._integers import ceil_div
from samplepool.sampling.cuda.transfers import DeviceEvent
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.backend import CudaBackend
from samplepool.workers.cuda.target import INTERPRETED, find_target
from samplepool.workers.messages import ShardSpec
from samplepool.workers.model_files import open_model
from samplepool.workers.models.split import Split

LIMITS = {
    "max_model_len": 256,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 512,
    "kv_cache_tokens": 2048,
}
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(not INTERPRETED, reason="watches what graphs would hide")
# The interpreter takes seconds for what a GPU does at once.
long_without_gpu = pytest.mark.long if INTERPRETED else pytest.mark.skipif(False, reason="")
_turn = threading.Lock()  # The interpreter runs one kernel at a time.
if INTERPRETED:
    hasten()


def cuda_spec(folder, shards=1, **options):
    return ShardSpec(
        model=str(folder), folder=str(folder), shards=shards, device="cuda", **LIMITS | options
    )


def counting_waits():
    """A patch that counts how often the host waits for the device."""
    return mock.patch.object(DeviceEvent, "wait", autospec=True, side_effect=DeviceEvent.wait)


def held_bytes():
    """What this process's tensors take of the device's memory."""
    if not INTERPRETED:
        return torch.cuda.memory_allocated()
    storages = (one.untyped_storage() for one in gc.get_objects() if type(one) is torch.Tensor)
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def reserved_bytes(runner):
    """What a shard's process keeps from the GPU's other users."""
    return held_bytes() if INTERPRETED else torch.cuda.memory_reserved()


def flat_batch(chunks, block_tables, adapters=None):
    """From (slot, first position, token ids) chunks, with every token sampled.

    `adapters` has the adapter of the row in each slot.
    """
    tokens = [
        (token_id, position, slot)
        for slot, start, ids in chunks
        for position, token_id in enumerate(ids, start)
    ]
    token_ids, positions, slots = np.array(tokens, np.int32).reshape(-1, 3).T
    return FlatBatch(
        token_ids=token_ids,
        positions=positions,
        slots=slots,
        sampled=np.arange(len(tokens), dtype=np.int32),
        block_tables=np.array(block_tables, np.int32),
        adapters=np.array(adapters, np.int32)[slots] if adapters else None,
    )


def assert_same_bits(found, expected):
    found, expected = (torch.as_tensor(x).float().cpu().numpy() for x in (found, expected))
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found, expected)


def run_in_random_chunks(model, texts, expected, rng, sizes, adapters=None):
    """Several texts side by side, in scattered blocks. Each token must get its expected logits."""
    done = [0] * len(texts)
    blocks = ceil_div(max(map(len, texts)), 64)
    tables = rng.permutation(len(texts) * blocks).reshape(-1, blocks) + 1
    while going := [slot for slot in rng.permutation(len(texts)) if done[slot] < len(texts[slot])]:
        chunks = [
            (slot, done[slot], texts[slot][done[slot] : done[slot] + rng.choice(sizes)])
            for slot in going[: rng.integers(1, 2 * len(going))]
        ]
        wanted = [expected[slot][start : start + len(ids)] for slot, start, ids in chunks]
        assert_same_bits(model.logits(chunks, tables, adapters), np.vstack(wanted))
        for slot, _, ids in chunks:
            done[slot] += len(ids)


class ThreadPeers:
    """The collective of shards that are threads. They take turns, for the interpreter's sake."""

    def __init__(self, size):
        self.size = size
        self.gathers = 0
        self._table = [None] * size
        self._barrier = threading.Barrier(size)

    def on_all(self, function):
        """Each shard's `function(rank, peer)`. With one shard the peer is None."""

        def run(rank):
            peer = SimpleNamespace(
                rank=rank, size=self.size, all_gather=partial(self._gather, rank)
            )
            try:
                with _turn, np.errstate(all="ignore"):  # Padding computes on whatever is there.
                    return function(rank, peer if self.size > 1 else None)
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(self.size) as threads:
            return list(threads.map(run, range(self.size)))

    def _gather(self, rank, tensor):
        self._table[rank] = tensor
        self.gathers += rank == 0
        _turn.release()
        try:
            self._barrier.wait()
            gathered = torch.stack(self._table)
            self._barrier.wait()
        finally:
            _turn.acquire()
        return gathered


class CudaShards:
    """`processors` stands in for a GPU of another size, which gets other tiles and splits."""

    def __init__(self, folder, shards=1, processors=None, **options):
        self.spec = spec = cuda_spec(folder, shards, **options)
        target = find_target(spec.dtype)
        target = replace(target, processors=processors or target.processors)
        self._peers = ThreadPeers(shards)

        def load(stage, rank, peer):
            model, source = open_model(spec, Split(rank, shards))
            layers = model.stage_layers(stage, spec.stages)
            backend = CudaBackend(spec, target, model, source, peer, layers)
            backend.allocate_cache()
            return backend

        self.stages = [self._peers.on_all(partial(load, stage)) for stage in range(spec.stages)]

    def logits(self, chunks, block_tables, adapters=None, window_tables=None):
        batch = flat_batch(chunks, block_tables, adapters)
        if window_tables is not None:
            batch = batch._replace(window_tables=np.array(window_tables, np.int32))

        def execute(stage, hidden, rank, _):
            return stage[rank].execute(batch, hidden[rank])

        results = [None] * self.spec.shards
        for stage in self.stages:
            results = self._peers.on_all(partial(execute, stage, results))
        return torch.hstack(results).cpu().numpy()

    def prefill(self, token_ids, adapter=0):
        tables = [range(1, 2 + len(token_ids) // 64)]
        return self.logits([(0, 0, token_ids)], tables, [adapter] if adapter else None)

    @property
    def backends(self):
        return [backend for stage in self.stages for backend in stage]
