import hashlib
import json
import os
import pickle
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
from arithmetics import ARITHMETICS, DEFAULT_KIND, FASTEST, NARROW
from families import FAMILIES
from hypothesis import given, settings
from hypothesis import strategies as st
from local_shards import LocalShards
from newer_cpus import CPUS
from safetensors.torch import load_file, save_file

from samplepool.workers.cpu.kernels.interpreter import run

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
    },
    "cpu-float32-kv16-kernels1": {
        "mistral": "28ce397369271ed4",
        "gpt_oss": "ee42f0f016b95d14",
        "deepseek_v3": "35c4aef0ef0e00b0",
    },
    "cpu-bfloat16-kernels1": {
        "mistral": "5c48a5c15a15b600",
        "gpt_oss": "b6a5d5a5e9632348",
        "deepseek_v3": "5e0956bd9420b48c",
    },
    "cpu-bfloat16-kv16-kernels1": {
        "mistral": "b4ed70beb10c5309",
        "gpt_oss": "be94f8936095c8cc",
        "deepseek_v3": "d71bb3b5a23ea95f",
    },
    "cpu-float32-int8-kernels1": {
        "mistral": "eca1bf47c379b3b8",
        "gpt_oss": "8788e0df33fa07af",
        "deepseek_v3": "cfee056abeb617db",
    },
    "cpu-bfloat16-int8-kv16-kernels1": {
        "mistral": "a55d3294e185c743",
        "gpt_oss": "e3344c607c7db15f",
        "deepseek_v3": "37afaf7034be714b",
    },
    "cpu-float32-int4-kernels2": {
        "mistral": "7caabdca3c3c5747",
        "gpt_oss": "a874b3ccd746c6bb",
        "deepseek_v3": "893b30026d58d6fc",
    },
    "cpu-bfloat16-int4-kv16-kernels2": {
        "mistral": "5c7202f69abc953e",
        "gpt_oss": "a5d495cd0cbaac85",
        "deepseek_v3": "ba9431de2e3c0e1c",
    },
}


@pytest.mark.parametrize(
    "kind",
    [
        DEFAULT_KIND,
        *(
            pytest.param(x, marks=pytest.mark.slow if x in FASTEST else pytest.mark.long)
            for x in NARROW
        ),
    ],
)
@settings(max_examples=30)
@given(
    name=st.sampled_from(["llama", "mistral", "qwen2", "qwen3", "gpt2"]),
    shards=st.integers(1, 3),
    threads=st.integers(1, 3),
    over_tcp=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_logits_keep_their_bits_whatever_the_chunks_neighbours_threads_and_shards(
    tiny_model, kind, name, shards, threads, over_tcp, seed
):
    rng, folder = np.random.default_rng(seed), tiny_model(name)
    texts = [rng.integers(211, size=rng.integers(1, 200)).tolist() for _ in range(6)]
    plain = LocalShards(folder, **ARITHMETICS[kind])
    expected = [plain.prefill(text) for text in texts]

    model = LocalShards(folder, shards, threads, over_tcp, **ARITHMETICS[kind])
    done = [0] * len(texts)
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


@pytest.mark.parametrize("kind", ARITHMETICS)
@pytest.mark.parametrize(
    ("name", "shards", "threads"),
    [("llama-biased", 1, 2), ("qwen3", 2, 3), ("deepseek_v3", 1, 4), ("gemma3_text", 1, 5)],
)
def test_one_long_row_has_the_same_bits_when_threads_share_its_heads(
    tiny_model, kind, name, shards, threads
):
    expected = LocalShards(tiny_model(name), **ARITHMETICS[kind]).prefill(TOKENS)
    model = LocalShards(tiny_model(name), shards, threads, **ARITHMETICS[kind])
    model.prefill(TOKENS[:126])
    for position in (126, 127, 128, 129):  # Attention is split from 128 on.
        logits = model.logits([(0, position, [TOKENS[position]])], [range(1, 9)])
        np.testing.assert_array_equal(logits[0], expected[position])


@pytest.mark.parametrize("kind", ARITHMETICS)
@pytest.mark.parametrize("first_chunk", range(1, 8))
def test_nan_reaches_exactly_the_tokens_that_attend_to_it(kind, first_chunk, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mistral"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = float("nan")
    save_file(weights, folder / "model.safetensors")
    text = [5] * 32 + [200] + [7] * 120
    model = LocalShards(folder, **ARITHMETICS[kind])
    table = [range(1, 9)]
    chunks = [(0, 0, text[:first_chunk]), (0, first_chunk, text[first_chunk:])]
    logits = np.vstack([model.logits([chunk], table) for chunk in chunks])
    # Each of two layers sees 40 tokens back.
    assert np.isnan(logits).any(1).nonzero()[0].tolist() == list(range(32, 32 + 81))


def digest(folder, kind):
    model = LocalShards(folder, **ARITHMETICS[kind])
    assert model.runners[0].info.device_kind == kind
    return hashlib.sha256(model.prefill(TOKENS).tobytes()).hexdigest()[:16]


CASES = [(DEFAULT_KIND, name) for name in PINNED[DEFAULT_KIND] | FAMILIES]
CASES += [(kind, name) for kind in NARROW for name in ("mistral", "gpt_oss", "deepseek_v3")]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_the_bits_change_only_with_the_device_kind(kind, name, tiny_model):
    assert digest(tiny_model(name), kind) == PINNED[kind][name]


PRINT_DIGESTS = f"""
import hashlib, json, sys
from local_shards import LocalShards
for folder, options in json.loads(sys.argv[1]):
    logits = LocalShards(folder, **options).prefill({TOKENS})
    print(hashlib.sha256(logits.tobytes()).hexdigest()[:16])
"""
only_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instructions")


def run_python(code, argument, **variables):
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output(
        [sys.executable, "-c", code, argument], env=environment, text=True
    )


def assert_same_digests(tiny_model, first_line, **variables):
    cases = [*CASES, *((kind, "deep") for kind in ARITHMETICS)]
    models = [(str(tiny_model(name)), ARITHMETICS[kind]) for kind, name in cases]
    printed = run_python(first_line + PRINT_DIGESTS, json.dumps(models), **variables)
    assert printed.split() == [digest(tiny_model(name), kind) for kind, name in cases]


@pytest.mark.slow
@only_x86
@pytest.mark.parametrize(
    "features",
    [
        pytest.param("+avx2,+fma,+f16c", id="AVX2"),
        # With no AVX2, the products of bytes are plain arithmetic, as on other architectures.
        pytest.param("+avx,-avx2,+fma,+f16c", id="plain", marks=pytest.mark.long),
    ],
)
def test_older_instructions_give_the_same_bits(features, tiny_model):
    check = "from samplepool.sampling.cpu.jit import has_avx512; assert not has_avx512()"
    assert_same_digests(tiny_model, check, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)


@pytest.mark.long
@only_x86
@pytest.mark.parametrize("cpu", CPUS)
def test_the_code_for_newer_cpus_gives_the_same_bits(cpu, tiny_model, tmp_path):
    pretend = f"from newer_cpus import pretend; pretend({cpu!r})"
    assert_same_digests(tiny_model, pretend, SAMPLEPOOL_CACHE_DIR=str(tmp_path))


PRINT_ASSEMBLY = """
import pickle, sys
from samplepool.workers.cpu.kernels.interpreter import run
signature = pickle.loads(bytes.fromhex(sys.argv[1]))
run.compile(signature)
print(run.inspect_asm(signature))
"""


@pytest.mark.long
@only_x86
@pytest.mark.parametrize(
    ("cpu", "features", "instructions"),
    [
        ("znver4", "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+sse4a", ["vdpbf16ps", "vpdpbusd"]),
        ("alderlake", "+avx2,+avxvnni", ["vpdpbusd"]),
    ],
)
def test_the_kernels_compile_for_newer_cpus(cpu, features, instructions, tiny_model, tmp_path):
    digest(tiny_model("mistral"), DEFAULT_KIND)
    signature = pickle.dumps(run.signatures[0]).hex()
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assembly = run_python(PRINT_ASSEMBLY, signature, SAMPLEPOOL_CACHE_DIR=str(tmp_path), **target)
    assert [name for name in ("vdpbf16ps", "vpdpbusd") if name in assembly] == instructions
