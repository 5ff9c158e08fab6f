"""Packing changes no weight's value, and so no bit of a result."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from local_shards import LocalShards
from ml_dtypes import bfloat16
from safetensors.torch import load_file, save_file

from samplepool.sampling.cpu.team import Team
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.backend import replay
from samplepool.workers.cpu.kernels.instructions import EMBED, INSTRUCTION
from samplepool.workers.cpu.kernels.linear import LINEAR_SCRATCH
from samplepool.workers.cpu.kernels.matrices import formats
from samplepool.workers.cpu.packing import pack


def through_the_kernel(matrix):
    """The packed matrix, read back as an embedding table; and its format."""
    (rows, width), arena = matrix.shape, Arena()
    packed, out = pack(matrix, arena), np.zeros(matrix.shape, np.float32)
    fields = {"kind": EMBED, "out": out.ctypes.data, "stop_id": rows, **packed._asdict()}
    program, ids = np.zeros((1, 1), INSTRUCTION), np.arange(rows, dtype=np.int32)
    for name, value in (fields | dict.fromkeys(("out_stride", "width", "depth"), width)).items():
        program[name] = value
    batch = FlatBatch(ids, ids, ids, ids, np.zeros((1, 1), np.int32))
    replay(program, batch, Team(1), np.zeros((1, LINEAR_SCRATCH), np.float32), np.zeros(0, int), 0)
    return out, packed.weight_type


def same_bits(out, matrix):
    return np.array_equal(out.view(np.uint32) >> 16, matrix.view(np.uint16))


@given(
    shape=st.tuples(st.integers(1, 130), st.integers(1, 700)),
    scale=st.integers(-120, 120),
    odd_share=st.sampled_from([0, 1e-4, 1e-3, 0.1]),
    seed=st.integers(0, 2**32),
)
def test_any_bfloat16_comes_back_as_it_was(shape, scale, odd_share, seed):
    rng = np.random.default_rng(seed)
    matrix = (rng.normal(size=shape) * 2.0**scale).astype(bfloat16)
    odd = rng.random(shape) < odd_share
    matrix.view(np.uint16)[odd] = rng.integers(2**16, size=odd.sum())
    assert same_bits(through_the_kernel(matrix)[0], matrix)


def test_every_bit_pattern_survives_in_each_line_of_a_compact_quad():
    matrix = np.random.default_rng(0).normal(size=(2048, 4160)).astype(bfloat16)
    for line in range(4):
        changed = matrix.copy()
        # The bases are chosen from other quads than these.
        columns = (np.arange(1, 1040, 13)[:32] * 4) + line
        changed.view(np.uint16)[:, columns] = np.arange(2**16).reshape(2048, 32)
        out, weight_type = through_the_kernel(changed)
        assert weight_type == formats.COMPACT
        assert same_bits(out, changed)


def test_weights_that_look_like_the_escape_are_kept():
    matrix = np.ones((32, 400), bfloat16)  # Their exponent is 127, so the base is 117.
    bits = matrix.view(np.uint16)
    bits[[0, 16], 4], bits[[0, 16], 7] = 0x8000 | 132 << 7 | 0x7F, 0x8000 | 117 << 7 | 7
    out, weight_type = through_the_kernel(matrix)
    assert weight_type == formats.COMPACT
    assert same_bits(out, matrix)


@pytest.mark.parametrize(("zeros", "expected"), [(0, formats.COMPACT), (0.5, formats.BFLOAT16)])
def test_only_weights_that_shrink_are_compacted(zeros, expected):
    rng, arena = np.random.default_rng(0), Arena()
    matrix = (rng.normal(size=(512, 512)) * (rng.random((512, 512)) >= zeros)).astype(bfloat16)
    assert pack(matrix, arena).weight_type == expected
    assert arena.used < matrix.nbytes * (1.01 if zeros else 0.8)


def test_compact_weights_give_the_logits_of_their_float32_copy(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model("deep"), tmp_path / "copy")
    weights = {
        name: x.to(torch.float32) for name, x in load_file(copy / "model.safetensors").items()
    }
    save_file(weights, copy / "model.safetensors")
    compact, wide = LocalShards(tiny_model("deep")), LocalShards(copy)
    assert formats.COMPACT in compact.runners[0]._backend._program["weight_type"]
    for length in (1, 3, 8, 9, 21, 150):
        np.testing.assert_array_equal(compact.prefill(range(length)), wide.prefill(range(length)))
