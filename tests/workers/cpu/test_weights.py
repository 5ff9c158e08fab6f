"""A CPU shard that is refilled computes what one that was loaded with those weights does."""

import numpy as np
import psutil
import pytest
from local_shards import LocalShards
from memory_source import MemorySource
from ml_dtypes import bfloat16

from samplepool.sampling.cpu.jit import compiled_kernels
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cpu.arena import Arena, Chunks
from samplepool.workers.cpu.kernels.instructions import LINEAR
from samplepool.workers.cpu.kernels.matrices.formats import BFLOAT16, COMPACT, FLOAT16, FLOAT32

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


def test_staged_weights_take_effect_only_at_the_update_which_then_reads_nothing(tiny_model):
    first = MemorySource.of_folder(tiny_model("deep"))
    name = "model.layers.1.self_attn.k_proj.weight"
    second = MemorySource(first.tensors | {name: first.retrained().tensors[name]})
    shards, fresh = LocalShards(tiny_model("deep")), LocalShards(tiny_model("deep"))
    refill(fresh, second)
    before = shards.prefill(TOKENS)
    [backend] = backends(shards)
    addresses = backend._program["weights"].copy()

    backend.weights.stage(second, {name})
    assert shards.prefill(TOKENS).tobytes() == before.tobytes()
    backend.weights.update(MemorySource({}), {name})
    assert shards.prefill(TOKENS).tobytes() == fresh.prefill(TOKENS).tobytes() != before.tobytes()
    assert (backend._program["weights"] != addresses).sum() == 1


def test_an_arena_gives_its_pages_back_though_another_keeps_its_chunk():
    chunks = Chunks()
    large, small = Arena(chunks), Arena(chunks)
    neighbours = [small.allocate(100)]
    piece = large.allocate(30 << 20)
    neighbours.append(small.allocate(100))
    for memory in (piece, *neighbours):
        memory[:] = 7
    resident = psutil.Process().memory_info().rss
    del large, piece, memory
    assert resident - psutil.Process().memory_info().rss > 28 << 20
    assert all((memory == 7).all() for memory in neighbours)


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
