"""A CPU shard that is refilled computes what one that was loaded with those weights does."""

import tracemalloc

import numpy as np
import pytest
from local_shards import LocalShards
from memory_source import MemorySource
from ml_dtypes import bfloat16

from samplepool.sampling.cpu.jit import compiled_kernels
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cpu import arena
from samplepool.workers.cpu.kernels.formats import BFLOAT16, COMPACT, FLOAT16, FLOAT32
from samplepool.workers.cpu.kernels.instructions import LINEAR

TOKENS = range(40)


def backends(shards):
    return [runner._backend for runner in shards.runners]


def refill(shards, source):
    for backend in backends(shards):
        backend.weights.fill(source)


def matrix_formats(shards):
    program = backends(shards)[0]._program
    return set(program["weight_type"][program["kind"] == LINEAR].tolist())


@pytest.mark.parametrize(
    ("name", "change", "before", "after", "options"),
    [
        ("deep", {}, COMPACT, COMPACT, {}),
        ("deep", {"zeros": 0.5}, COMPACT, BFLOAT16, {}),
        ("deep", {"dtype": np.float32}, COMPACT, FLOAT32, {"shards": 2}),
        ("llama-biased", {"dtype": np.float16}, FLOAT32, FLOAT16, {"shards": 2, "over_tcp": True}),
        ("deep-gpt2", {"dtype": bfloat16}, FLOAT16, COMPACT, {}),
    ],
)
def test_a_refill_gives_the_bits_of_a_fresh_load(
    name, change, before, after, options, tiny_model, tmp_path
):
    folder = tiny_model(name)
    first = MemorySource.of_folder(folder)
    second = first.retrained(**change)
    fresh = LocalShards(second.save(tmp_path / "second", folder), **options)
    shards = LocalShards(folder, **options)
    first_logits = shards.prefill(TOKENS)
    compilations = compiled_kernels()
    assert before in matrix_formats(shards)

    refill(shards, second)
    assert after in matrix_formats(shards)
    assert not np.array_equal(shards.prefill(TOKENS), first_logits)
    assert shards.prefill(TOKENS).tobytes() == fresh.prefill(TOKENS).tobytes()
    for refilled, loaded in zip(backends(shards), backends(fresh), strict=True):
        assert refilled.weights.names == second.names
        assert refilled.weights.nbytes == loaded.info.weight_bytes

    refill(shards, first)
    assert shards.prefill(TOKENS).tobytes() == first_logits.tobytes()
    assert compiled_kernels() == compilations


def test_weights_that_are_packed_alike_stay_at_their_addresses(tiny_model):
    shards = LocalShards(tiny_model("gpt2"))
    program = backends(shards)[0]._program
    addresses = program["weights"].tolist()
    refill(shards, MemorySource.of_folder(tiny_model("gpt2")).retrained())
    assert program["weights"].tolist() == addresses


def test_refills_hold_no_second_copy_and_memory_does_not_grow(tiny_model, monkeypatch):
    # As in a large model, some matrices share a chunk and others have one of their own.
    monkeypatch.setattr(arena, "_CHUNK_BYTES", 40_000)
    compact = MemorySource.of_folder(tiny_model("deep"))
    sources = [compact.retrained(zeros=0.5), compact.retrained(np.float32), compact]
    shards = LocalShards(tiny_model("deep"))
    expected = shards.prefill(TOKENS)
    store = backends(shards)[0].weights
    store.fill(sources[1])  # The largest of the three.

    def held():
        return sum(len(chunk) for chunk in store._arena._chunks + store._arena._spare_chunks)

    most = held()
    take_chunk = store._arena._take_chunk

    def take_and_check(size):
        chunk = take_chunk(size)
        assert held() + size < 1.2 * most
        return chunk

    monkeypatch.setattr(store._arena, "_take_chunk", take_and_check)
    tracemalloc.start()
    try:
        # Begin with a new arena, since tracemalloc does not see older chunks being freed.
        store._arena.rewind()
        store._arena.trim()
        after_each_round = []
        for _ in range(6):
            for source in sources:
                store.fill(source)
            after_each_round.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert after_each_round[-1] - after_each_round[0] < store.nbytes / 10
    assert held() < most / 2
    assert shards.prefill(TOKENS).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "lacks model.norm.weight"),
        (lambda tensors, name: tensors.update({name: np.ones(109, bfloat16)}), "has shape"),
        (lambda tensors, name: tensors.update({name: np.ones(108, np.int8)}), "stored as I8"),
        (lambda tensors, name: tensors.update(extra=tensors[name]), "no use for the tensor extra"),
    ],
)
def test_a_source_for_another_model_is_refused_and_changes_nothing(spoil, message, tiny_model):
    shards = LocalShards(tiny_model("deep"))
    expected = shards.prefill(TOKENS)
    tensors = MemorySource.of_folder(tiny_model("deep")).retrained().tensors
    spoil(tensors, "model.norm.weight")
    with pytest.raises(InvalidParameterError, match=message):
        refill(shards, MemorySource(tensors))
    assert shards.prefill(TOKENS).tobytes() == expected.tobytes()


def test_a_shard_refuses_to_run_between_a_failed_read_and_the_next_fill(tiny_model):
    class BrokenSource(MemorySource):
        def read(self, weight):
            if "layers.1" in weight.name:
                raise OSError("the disk has gone")
            return super().read(weight)

    shards = LocalShards(tiny_model("deep"))
    expected = shards.prefill(TOKENS)
    source = MemorySource.of_folder(tiny_model("deep"))
    with pytest.raises(OSError, match="the disk has gone"):
        refill(shards, BrokenSource(source.retrained(np.float32).tensors))
    with pytest.raises(RuntimeError, match="has no weights"):
        shards.prefill(TOKENS)
    refill(shards, source)
    assert shards.prefill(TOKENS).tobytes() == expected.tobytes()
