import hashlib
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from families import FAMILIES
from hypothesis import given, settings
from hypothesis import strategies as st
from local_shards import LocalShards
from safetensors.torch import load_file, save_file

DEVICE_KIND = "cpu-float32-kernels1"
TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()
PINNED = {
    "cpu-float32-kernels1": {
        "mistral": "564746e579eb9060",
        "qwen3": "2e0bb697499833ff",
        "gpt2-scaled": "a79c19bf294613b2",
        "qwen3_moe": "317951fac362e0cd",
        "mixtral": "93dbddaea071fa1d",
        "granitemoe": "24e826073f74014a",
        "gemma3_text": "9ebe6c7984d0b20e",
        "gemma4_text": "3191f9c1d5f9c431",
        "gemma4_text-moe": "56dfc66209d4cccb",
        "phi3": "93887c484d07153a",
        "olmo2": "eb72cc32fbec63f9",
        "smollm3": "6fe52aea0766ef53",
        "gpt_neox": "8c7fb5bf9cd8c34d",
        "gpt_oss": "7a9786fb78195934",
        "qwen3_5_text": "9ea522048806ba95",
        "qwen3_5_moe_text": "4800d05e3e66dffa",
        "deepseek_v3": "275d3b95475a79df",
    }
}


@settings(max_examples=30)
@given(
    name=st.sampled_from(["llama", "mistral", "qwen2", "qwen3", "gpt2"]),
    shards=st.integers(1, 3),
    threads=st.integers(1, 3),
    over_tcp=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_logits_keep_their_bits_whatever_the_chunks_neighbours_threads_and_shards(
    tiny_model, name, shards, threads, over_tcp, seed
):
    rng, folder = np.random.default_rng(seed), tiny_model(name)
    texts = [rng.integers(211, size=rng.integers(1, 200)).tolist() for _ in range(6)]
    plain = LocalShards(folder)
    expected = [plain.prefill(text) for text in texts]

    model, done = LocalShards(folder, shards, threads, over_tcp), [0] * len(texts)
    tables = rng.permutation(48).reshape(6, 8) + 1
    while going := [slot for slot in rng.permutation(6) if done[slot] < len(texts[slot])]:
        sizes = rng.choice([1, 1, 2, 5, 13, 40], rng.integers(1, len(going) + 1))
        chunks = [
            (slot, done[slot], texts[slot][done[slot] : done[slot] + size])
            for slot, size in zip(going, sizes, strict=False)
        ]
        wanted = [expected[slot][start : start + len(ids)] for slot, start, ids in chunks]
        np.testing.assert_array_equal(model.logits(chunks, tables), np.vstack(wanted))
        for slot, _, ids in chunks:
            done[slot] += len(ids)


@pytest.mark.parametrize("first_chunk", range(1, 8))
def test_nan_reaches_exactly_the_tokens_that_attend_to_it(first_chunk, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = float("nan")
    save_file(weights, folder / "model.safetensors")
    text, model, table = [5] * 32 + [200] + [7] * 120, LocalShards(folder), [range(1, 9)]
    chunks = [(0, 0, text[:first_chunk]), (0, first_chunk, text[first_chunk:])]
    logits = np.vstack([model.logits([chunk], table) for chunk in chunks])
    # Each of two layers sees 40 tokens back.
    assert np.isnan(logits).any(1).nonzero()[0].tolist() == list(range(32, 32 + 81))


def digest(folder):
    return hashlib.sha256(LocalShards(folder).prefill(TOKENS).tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", PINNED[DEVICE_KIND] | FAMILIES)
def test_the_bits_change_only_with_the_device_kind(name, tiny_model):
    assert digest(tiny_model(name)) == PINNED[DEVICE_KIND][name]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 instruction set")
def test_avx2_gives_the_same_bits(tiny_model):
    script = f"""
import hashlib, sys
from local_shards import LocalShards
from samplepool.sampling.cpu.jit import has_avx512
assert not has_avx512()
for folder in sys.argv[1:]:
    print(hashlib.sha256(LocalShards(folder).prefill({TOKENS}).tobytes()).hexdigest()[:16])
"""
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *map(tiny_model, [*PINNED[DEVICE_KIND], "deep"])],
        env={**os.environ, **haswell, "PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
    )
    assert printed.split() == [*PINNED[DEVICE_KIND].values(), digest(tiny_model("deep"))]
