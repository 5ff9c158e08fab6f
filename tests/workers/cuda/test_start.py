"""What a shard does as it starts: size its cache, check its bits and capture its graphs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from cuda_shards import CudaShards, cuda_spec, held_bytes, long_without_gpu, run_in_random_chunks
from device_models import Spooler, check_updates_and_sleep, controller, random_adapter
from local_shards import connect
from memory_source import MemorySource
from triton.runtime.interpreter import InterpretedFunction

from samplepool.cluster.testing.tiny_model import write_llama
from samplepool.sampling.cuda.compiling import compilations
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.capacity import CacheCosts
from samplepool.workers.cuda import peers
from samplepool.workers.cuda.capacity import GpuMemory, count_blocks
from samplepool.workers.cuda.kernels.attention import PagedAttention
from samplepool.workers.cuda.kernels.linear import Matrix
from samplepool.workers.cuda.probe import PROBE_BLOCKS
from samplepool.workers.cuda.schedule import FIELDS, WorkItem
from samplepool.workers.cuda.target import INTERPRETED, Target, find_target, other_ptxas
from samplepool.workers.transport import process_group

pytestmark = pytest.mark.slow

GIB, BLOCK_BYTES = 2**30, 2**23  # A block of Llama-3.1-8B.
H100 = GpuMemory(free=63 * GIB, total=80 * GIB, step=GIB // 2)


def blocks(memory=H100, **options):
    spec = cuda_spec("", **{"max_model_len": 8192, "kv_cache_tokens": None} | options)
    return count_blocks(spec, memory, CacheCosts(64, BLOCK_BYTES)).num_blocks


def test_the_cache_fills_the_gpu_up_to_the_share_asked_for():
    for share in (0.5, 0.9, 1):
        used = H100.total - H100.free + blocks(gpu_memory_utilization=share) * BLOCK_BYTES
        assert share * H100.total - 2 * GIB < used <= share * H100.total - 2 * H100.step
    assert blocks(kv_cache_tokens=6400, gpu_memory_utilization=0.1) == 101
    assert blocks(max_num_seqs=2, max_model_len=640) == 21


def test_a_successor_with_a_little_less_memory_holds_what_the_first_replica_did():
    first = blocks()
    promise = {"min_cache_tokens": (first - 1) * 64}
    assert blocks(H100._replace(free=62 * GIB)) < first
    assert blocks(H100._replace(free=62 * GIB), **promise) == first
    assert blocks(H100._replace(free=50 * GIB), **promise) < first


def test_a_cache_that_cannot_fit_is_refused_with_the_figures():
    with pytest.raises(InvalidParameterError, match=r"gpu_memory_utilization.*5\.0 of.*raise it"):
        blocks(H100._replace(free=5 * GIB))
    with pytest.raises(InvalidParameterError, match=r"kv_cache_tokens.*the 505792 that fit"):
        blocks(kv_cache_tokens=10**6)


@pytest.mark.parametrize(
    ("refused", "advice"),
    [
        (lambda shape: shape == (211, 108), "model.*weights do not fit.*tensor_parallel_size"),
        (lambda shape: shape[0] == 16, "max_num_batched_tokens.*lower it"),
        (
            lambda shape: len(shape) == 6 and shape[2] > PROBE_BLOCKS,
            "gpu_memory_utilization.*kv_cache_tokens",
        ),
    ],
    ids=["weights", "step", "cache"],
)
def test_running_out_of_memory_says_what_to_change(refused, advice, tiny_model, monkeypatch):
    def empty(target, *shape, allocate=Target.empty, **options):
        if refused(shape):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return allocate(target, *shape, **options)

    monkeypatch.setattr(Target, "empty", empty)
    with pytest.raises(InvalidParameterError, match=advice):
        CudaShards(tiny_model("llama"), max_num_batched_tokens=16).stages[0][0].compile()


class Replayed(list):
    """Like a CUDA graph, it keeps the kernels' arguments, and runs nothing while it captures."""

    def replay(self):
        for kernel, arguments, options in self:
            kernel.run(*arguments, **options)

    def pool(self):
        return None


@pytest.fixture
def graphs(monkeypatch):
    @contextmanager
    def capture(graph, pool, capture_error_mode):
        with monkeypatch.context() as patch:
            patch.setattr(InterpretedFunction, "run", lambda f, *a, **k: graph.append((f, a, k)))
            yield

    if INTERPRETED:
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Replayed)
        monkeypatch.setattr(torch.cuda, "graph", capture)


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma4_text-moe", marks=long_without_gpu)])
def test_a_graph_replays_other_batches_with_the_same_bits(name, tiny_model, graphs, monkeypatch):
    options = {"dtype": "float32", "max_num_batched_tokens": 4, "max_model_len": 8}
    rng, model = np.random.default_rng(0), CudaShards(tiny_model(name), **options)
    texts, plain = [[3, 1, 4, 1], [5, 9, 2]], CudaShards(tiny_model(name), **options)
    [[backend]] = model.stages
    monkeypatch.setattr(backend, "_buckets", (1, 4))
    backend.capture()
    monkeypatch.setattr(backend, "_run_body", None)
    run_in_random_chunks(model, texts, list(map(plain.prefill, texts)), rng, [1, 2])
    assert not backend.info.warnings


@pytest.mark.parametrize("name", ["llama", "gpt2", pytest.param("gpt_oss", marks=long_without_gpu)])
def test_captured_graphs_serve_refilled_weights_with_the_bits_of_a_fresh_load(
    name, tiny_model, tmp_path, graphs, monkeypatch
):
    folder = tiny_model(name)
    first = MemorySource.of_folder(folder)
    second = first.retrained()
    options = {"dtype": "float32", "max_num_batched_tokens": 4, "max_model_len": 8}
    text = [3, 1, 4, 1]
    expected = CudaShards(second.save(tmp_path / "second", folder), **options).prefill(text)
    model = CudaShards(folder, **options)
    [[backend]] = model.stages
    monkeypatch.setattr(backend, "_buckets", (4,))
    backend.capture()
    monkeypatch.setattr(backend, "_run_body", None)  # Only the graph can run the layers.
    first_logits = model.prefill(text)
    compiled = compilations()
    assert not np.array_equal(first_logits, expected)

    backend.weights.fill(second)
    assert model.prefill(text).tobytes() == expected.tobytes()
    backend.weights.fill(first)
    assert model.prefill(text).tobytes() == first_logits.tobytes()
    assert compilations() == compiled
    assert backend.weights.nbytes == backend.info.weight_bytes


def test_graphs_serve_an_adapter_that_is_loaded_after_their_capture_or_before_a_sleep(
    tiny_model, graphs, monkeypatch
):
    folder = tiny_model("llama")
    options = {"dtype": "float32", "max_num_batched_tokens": 4, "max_model_len": 4, "max_loras": 1}
    eager = CudaShards(folder, **options)
    model = CudaShards(folder, **options)
    [[backend]] = model.stages
    monkeypatch.setattr(backend, "_buckets", (4,))
    backend.capture()
    control = controller(model)
    factors, config, _ = random_adapter(MemorySource.of_folder(folder).tensors, ("v_proj",))
    with Spooler(folder) as spooler:
        adapters = {1: spooler.adapter(factors, config)}
        controller(eager)(adapters=adapters)
        expected = eager.prefill([3, 1, 4], adapter=1)
        for sleep_level in (0, 1):
            control(adapters=adapters, sleep_level=sleep_level)
            control(adapters=adapters)
            with mock.patch.object(backend, "_run_body", None):
                assert model.prefill([3, 1, 4], adapter=1).tobytes() == expected.tobytes()
    assert not np.array_equal(model.prefill([3, 1, 4]), expected)
    assert not backend.info.warnings


@long_without_gpu
@pytest.mark.parametrize("shards", [1, 2])
def test_updates_and_sleep_give_the_bits_of_a_fresh_load_and_free_the_memory(
    shards, tiny_model, tmp_path
):
    load = partial(CudaShards, shards=shards, max_loras=1)
    measures = {"held_bytes": held_bytes, "compilations": compilations}
    model, freed = check_updates_and_sleep(load, tiny_model("llama"), tmp_path, **measures)
    sizes = [
        x.weights.nbytes + x.info.num_blocks * x._cache.costs.block_bytes for x in model.backends
    ]
    assert freed > sum(sizes)


def test_a_start_warns_if_bits_follow_the_batch(tiny_model, monkeypatch):
    def multiply(matrix, x, *residual, exact=Matrix.__call__):
        result = exact(matrix, x, *residual)
        return result.nextafter(result + 1) if len(x) > 16 else result

    monkeypatch.setattr(Matrix, "__call__", multiply)
    limits = {"max_num_batched_tokens": 17, "max_model_len": 17}
    [[backend]] = CudaShards(tiny_model("llama"), dtype="float32", **limits).stages
    backend.compile()
    [warning] = backend.info.warnings
    assert "tokens gives other bits than the smallest step" in warning


@pytest.mark.parametrize("is_faulty", [True, pytest.param(False, marks=long_without_gpu)])
def test_a_start_warns_if_attention_has_other_bits_when_it_is_split(
    is_faulty, tmp_path, monkeypatch
):
    def attend(attention, queries, work, exact=PagedAttention.__call__):
        result = exact(attention, queries, work)
        is_split = WorkItem(*work[FIELDS : 2 * FIELDS].tolist()).parts > 1
        return result * 1.00001 if is_split and is_faulty else result

    monkeypatch.setattr(PagedAttention, "__call__", attend)
    folder = write_llama(tmp_path, seed=0, hidden=64, layers=1)
    limits = {"max_num_batched_tokens": 64, "max_model_len": 512}
    [[backend]] = CudaShards(folder, processors=132, dtype="float32", **limits).stages
    backend.compile()
    assert len(backend.info.warnings) == is_faulty


def test_another_assembler_makes_another_kind(tmp_path, monkeypatch):
    assert other_ptxas(90) is None
    ptxas = tmp_path / "ptxas"
    ptxas.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.7, V13.7.1'\n")
    ptxas.chmod(0o700)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    target = replace(find_target("auto"), ptxas=other_ptxas(90))
    assert target.kind.endswith("-ptxas13.7-kernels1")


def test_a_link_that_garbles_data_is_named(monkeypatch):
    def garble(gathered, own, group):
        gathered.copy_(own)
        gathered[-1] ^= len(own) > 1000

    monkeypatch.setattr(peers, "start_process_group", lambda *_: None)
    monkeypatch.setattr(peers, "dist", mock.Mock(all_gather_into_tensor=garble))
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(RuntimeError, match=r"garbled data from shard 0.*NCCL_P2P_DISABLE"):
        peers.TorchCollective(find_target("auto"), *connect(1))


def test_a_shard_sees_its_own_gpu_first_and_then_its_neighbours(monkeypatch):
    class Environment(threading.local):
        def __init__(self):
            self.environ = {}

    own = Environment()
    monkeypatch.setattr(peers, "os", own)
    monkeypatch.setattr(process_group, "os", own)

    def reveal(collective, gpu):
        own.environ["CUDA_VISIBLE_DEVICES"] = gpu
        peers.reveal_neighbours(collective)
        return own.environ["CUDA_VISIBLE_DEVICES"]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(reveal, connect(3), "527")) == ["5,2,7", "2,5,7", "7,5,2"]
