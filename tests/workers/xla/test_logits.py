"""The JAX back end against transformers, and against itself in other batches and meshes."""

import functools
import shutil

import numpy as np
import pytest
from jax_models import JaxModel
from models import SMOL, TINY, oracle_logits
from safetensors.torch import load_file, save_file

from samplepool.workers.backend import FlatBatch
from samplepool.workers.weights.checkpoint import locate_weights
from samplepool.workers.xla import pallas

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(200, size=150).tolist()
TEXTS = [TOKENS, TOKENS[3:140], TOKENS[9:50], TOKENS[20:22], TOKENS[7:8]]
QUICK = ("llama", "qwen2", "qwen3", "gpt2")
POISON = 200
long = functools.partial(pytest.param, marks=pytest.mark.long)
loaded = functools.cache(JaxModel)


def assert_same_bits_when_jumbled(model, expected, seed):
    found = model.jumbled(TEXTS, np.random.default_rng(seed))
    for logits, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(logits, wanted)


@pytest.mark.parametrize("name", [name if name in QUICK else long(name) for name in TINY])
def test_logits_match_transformers(name, tiny_model):
    folder = tiny_model(name)
    logits = loaded(folder).prefill(TOKENS)
    np.testing.assert_allclose(logits, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        # Two devices share a KV head. With four, or GPT-2's five heads, one has no head at all.
        ("llama", {"devices": 3, "max_num_batched_tokens": 32}),
        ("gpt2", {"devices": 4, "stages": 2}),
        *(
            long(name, {"devices": devices, "max_num_batched_tokens": 128})
            for name in ("mistral", "qwen3", "llama-biased")
            for devices in (2, 4)
        ),
    ],
)
def test_logits_keep_their_bits_whatever_the_batch_chunks_and_mesh(name, options, tiny_model):
    expected = [loaded(tiny_model(name)).prefill(text) for text in TEXTS]
    model = JaxModel(tiny_model(name), **options)
    for seed in range(3):
        assert_same_bits_when_jumbled(model, expected, seed)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_real_models_logits_keep_their_bits(dtype):
    folder = locate_weights(SMOL, None)
    plain = JaxModel(folder, dtype=dtype, threads=1)
    expected = [plain.prefill(text) for text in TEXTS]
    for devices in (1, 2, 3, 4):
        model = JaxModel(folder, dtype=dtype, devices=devices, max_num_batched_tokens=128)
        assert_same_bits_when_jumbled(model, expected, devices)


@pytest.mark.parametrize("device", ["cpu", long("tpu")])
def test_bfloat16_stays_close_to_transformers(device, tiny_model, tpu_kernel):
    folder = tiny_model("llama")
    logits = JaxModel(folder, device=device, dtype="bfloat16").prefill(TOKENS)
    expected = oracle_logits(folder, TOKENS).numpy()
    assert 1e-4 < np.std(logits - expected) / np.std(expected) < 0.03


@pytest.mark.parametrize(("name", "devices"), [("mistral", 3), long("gpt2", 1), long("qwen2", 4)])
def test_the_tpu_kernel_matches_transformers_with_the_same_bits_in_any_chunks(
    name, devices, tiny_model, tpu_kernel
):
    options = {"dtype": "float32", "devices": devices, "max_num_batched_tokens": 32}
    model = JaxModel(tiny_model(name), device="tpu", **options)
    expected = [model.prefill(text) for text in TEXTS]
    oracle = oracle_logits(tiny_model(name), TOKENS)
    np.testing.assert_allclose(expected[0], oracle, atol=1e-4, rtol=0)
    for seed in range(3):
        assert_same_bits_when_jumbled(model, expected, seed)


def poisoned(original, scratch):
    folder = shutil.copytree(original, scratch / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][[0, POISON]] = float("nan")  # Padding has token 0.
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_nan_stays_in_its_row_and_does_not_outlive_it(device, tiny_model, tmp_path, tpu_kernel):
    folder = poisoned(tiny_model("llama3"), tmp_path)
    model, text = JaxModel(folder, device=device, dtype="float32"), [5, 6, 7, 8, 9]
    clean = model.prefill(text)
    assert np.isfinite(clean).all()

    logits = model.logits([(0, 0, [5, 6, POISON, 7, 8, 9, 4]), (1, 0, text)], [[1], [2]])
    assert np.isnan(logits[2:7]).all()
    np.testing.assert_array_equal(logits[7:], clean)
    if device == "cpu":  # The TPU's kernel adds its mask, so a NaN reaches all of a row's chunk.
        np.testing.assert_array_equal(logits[:2], clean[:2])
    np.testing.assert_array_equal(model.prefill(text, chunk=1), clean)


@pytest.mark.parametrize("device", [long("cpu"), "tpu"])
def test_a_block_behind_the_window_may_go_to_a_row_with_nan(
    device, tiny_model, tmp_path, tpu_kernel, monkeypatch
):
    monkeypatch.setattr(pallas, "_KEY_BYTES", 64 << 10)  # A round has two blocks.
    model = JaxModel(poisoned(tiny_model("mistral"), tmp_path), device=device, dtype="float32")
    text = [token or 1 for token in TOKENS + TOKENS[:100]]
    clean = model.prefill(text, chunk=15)
    assert np.isfinite(clean).all()

    width = 256 // model.stages[0].info.block_size
    tables = [[1] * width, range(2, 2 + width)]
    assert np.isnan(model.logits([(0, 0, [POISON] * 5)], tables)).all()
    chunks = [(1, at, text[at : at + 13]) for at in range(0, len(text), 13)]
    np.testing.assert_array_equal(np.vstack([model.logits([one], tables) for one in chunks]), clean)


def test_a_mesh_of_cpu_devices_has_no_calls_left_in_flight(tiny_model):
    """A deep model would otherwise queue enough of them to deadlock XLA."""
    [stage] = JaxModel(tiny_model("llama"), devices=2).stages
    zero = np.zeros(1, np.int32)
    batch = FlatBatch(zero, zero, zero, zero, zero[None])
    assert all(stage.execute(batch).array.is_ready() for _ in range(50))


def test_a_step_updates_the_cache_in_place(tiny_model):
    model = loaded(tiny_model("llama"))

    def addresses():
        return [cache.unsafe_buffer_pointer() for cache in model.stages[0]._caches.values()]

    before = addresses()
    model.prefill(TOKENS[:5])
    assert addresses() == before
