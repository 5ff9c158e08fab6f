"""The XLA sampler's graphs: what they hold, and that none is compiled late."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec
from sampling_cases import batch_of, batch_over, described, random_logits, random_request

from samplepool import InvalidParameterError
from samplepool.sampling import create_sampler, noise
from samplepool.sampling.conformance.cases import bytes_and_pairs
from samplepool.sampling.conformance.suite import first_difference
from samplepool.sampling.xla import graphs, maths
from samplepool.sampling.xla.compiling import compilations
from samplepool.sampling.xla.padded import PaddedLogits, padded_width, row_bucket, row_buckets
from samplepool.sampling.xla.sampler import XlaSampler

pytestmark = pytest.mark.slow

CHIP = AbstractDevice("TPU v6 lite", num_cores=1, platform="tpu")
LLAMA_VOCAB = 128_256


def padded(logits, mesh):
    """As a model leaves them, with rubbish around."""
    rows, vocab = logits.shape
    whole = np.full((row_bucket(rows + 1), padded_width(vocab, mesh.size)), np.nan, np.float32)
    whole[1 : 1 + rows, :vocab] = logits
    sharding = NamedSharding(mesh, PartitionSpec(None, "model"))
    array = jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
    return PaddedLogits(array, 1, 1 + rows)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("tpu", marks=pytest.mark.long)])
def test_after_warm_up_no_mix_of_requests_compiles_anything(platform, monkeypatch):
    monkeypatch.setattr(graphs, "tile_rows", lambda _, n, own=graphs.tile_rows: own(platform, n))
    graphs.graphs_on.cache_clear()
    mesh = Mesh(np.array(jax.devices()[:2]), ("model",))
    vocabulary = bytes_and_pairs()
    sampler = XlaSampler(mesh)
    cpu = create_sampler("cpu")
    rng = np.random.default_rng(0)
    cold = compilations()
    sampler.warm_up(vocabulary.size, row_buckets(128), 40)
    warm = compilations()
    for _ in range(25):
        count = rng.integers(1, 41)
        requests = [random_request(rng, vocabulary.size, True, True) for _ in range(count)]
        drafts = [[5] * rng.integers(3) for _ in requests]
        step = batch_over(vocabulary, requests).snapshot(drafts=drafts)
        logits = random_logits(rng, len(step), vocabulary.size)
        ours = sampler.sample(padded(logits, mesh), step)
        expected = cpu.sample(logits, step)
        assert first_difference(described(ours), described(expected)) is None
        assert all(sampler.score(padded(logits, mesh), [0] * len(step), int(rng.integers(257))))
    assert cold < warm == compilations()
    graphs.graphs_on.cache_clear()


@pytest.mark.parametrize("devices", [4, pytest.param(1, marks=pytest.mark.long)])
def test_every_graph_lowers_for_a_tpu_with_nothing_that_it_does_badly(devices):
    mesh = AbstractMesh((devices,), ("model",), abstract_device=CHIP)
    built = graphs.SamplerGraphs(mesh, padded_width(LLAMA_VOCAB, devices), "tpu")
    for name, rows in [*built.needed(row_buckets(512), 512), ("broadcast", 1)]:
        _, function, arguments = built.graph(name, rows)
        text = jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()
        assert not re.search(r"tensor<(\d+x)*(f64|u?i64)>", re.sub(r"dense<.*", "", text)), name
        # A TPU's own exp and log are approximations.
        assert not re.search(r"\.(sort|top_k|exponential|log|dot_general)\b", text), name
        assert ("stablehlo.scatter" in text) == (name == "add"), name


def test_a_mesh_of_cpu_devices_takes_any_number_of_calls_in_a_row():
    built = graphs.SamplerGraphs(Mesh(np.array(jax.devices()), ("model",)), 102_400, "cpu")
    tile = built.zeros(built.tile)
    assert all(built.run("gather", tile).is_ready() for _ in range(100))


def test_an_all_greedy_batch_takes_the_cheap_graph(monkeypatch):
    ran = []
    run = graphs.SamplerGraphs.run
    monkeypatch.setattr(graphs.SamplerGraphs, "run", lambda g, *a: ran.append(a[0]) or run(g, *a))
    sampler = XlaSampler()
    logits = np.eye(2, 9)
    sampler.sample(logits, batch_of(9, {"temperature": 0}, {"top_k": 1}))
    sampler.sample(logits, batch_of(9, {"temperature": 0}, {"top_k": 5, "top_p": 0.5}))
    assert ran == ["greedy", "draw"]


def test_our_exp_and_noise_are_as_precise_as_float32_allows():
    rng = np.random.default_rng(0)
    scores = np.float32([0, *-rng.uniform(0, 80, 100_000)])
    np.testing.assert_allclose(jax.jit(maths.exp)(scores), np.exp(np.float64(scores)), rtol=3e-7)
    bits = np.uint32([0, 2**32 - 1, *2 ** rng.uniform(0, 32, 100_000)])
    bits = np.concatenate([bits, ~bits])
    np.testing.assert_allclose(jax.jit(maths.gumbel)(bits), noise.gumbel(bits), atol=2e-6, rtol=0)


def test_padded_logits_of_another_shape_and_other_meshes_are_refused():
    mesh = Mesh(np.array(jax.devices()[:1]), ("model",))
    with pytest.raises(InvalidParameterError, match=r"padded shape \(2, 1024\), got \(1, 1024\)"):
        XlaSampler().sample(padded(np.zeros((1, 9)), mesh), batch_of(9, {}, {}))
    with pytest.raises(InvalidParameterError, match="mesh: should have the one axis 'model'"):
        XlaSampler(Mesh(mesh.devices, ("data",)))
