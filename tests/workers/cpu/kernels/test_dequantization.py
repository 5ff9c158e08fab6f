"""The kernels widen a quantized weight to the bits that dequantizing it in float32 gives."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from samplepool._integers import ceil_div
from samplepool.sampling.cpu.team import Team
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.backend import replay
from samplepool.workers.cpu.kernels.instructions import EMBED, INSTRUCTION
from samplepool.workers.cpu.kernels.linear import LINEAR_SCRATCH
from samplepool.workers.cpu.quantized_packing import pack_parts
from samplepool.workers.weights.quantized import CODE_BITS, Quantized, as_floats

SCALES = {
    "float32": lambda rng, shape: rng.normal(size=shape) * 2.0 ** rng.integers(-149, 97, shape),
    "bfloat16": lambda rng, shape: rng.normal(size=shape).astype(bfloat16),
    "float16": lambda rng, shape: (rng.normal(size=shape) / 1000).astype(np.float16),
    "exponent": lambda rng, shape: 2.0 ** rng.integers(-126, 100, shape),
}


def random_matrix(rng, rows, inputs, code_type, group, scales, has_zero_points=False):
    codes = rng.integers(256, size=(rows, ceil_div(inputs * CODE_BITS[code_type], 8)), dtype="u1")
    if code_type == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # A checkpoint with a NaN is refused.
    grid = rows, ceil_div(inputs, group)
    zero_points = np.zeros(grid, np.int8)
    if has_zero_points and code_type.startswith("int"):
        zero_points = rng.integers(-128, 128, grid, np.int8)
    return Quantized(
        code_type=code_type,
        inputs=inputs,
        group=min(group, inputs),
        codes=codes,
        scales=SCALES[scales](rng, grid).astype(np.float32),
        zero_points=zero_points,
    )


def through_the_kernel(parts, width):
    """The packed parts, read back as an embedding table."""
    arena = Arena()
    out = np.zeros((sum(map(len, parts)), width), np.float32)
    fields = {"kind": EMBED, "out": out.ctypes.data, "stop_id": len(out), "scalar": 1}
    fields |= pack_parts(parts, False, arena)._asdict()
    program = np.zeros((1, 1), INSTRUCTION)
    for name, value in (fields | dict.fromkeys(("out_stride", "width", "depth"), width)).items():
        program[name] = value
    ids = np.arange(len(out), dtype=np.int32)
    batch = FlatBatch(ids, ids, ids, ids, np.zeros((1, 1), np.int32))
    replay(program, batch, Team(1), np.zeros((1, LINEAR_SCRATCH), np.float32), np.zeros(0, int), 0)
    return out


FORMATS = st.tuples(
    st.sampled_from(sorted(CODE_BITS)),
    st.sampled_from([4, 6, 32, 100, 128, 384, 1000]),
    st.sampled_from(sorted(SCALES)),
    st.booleans(),
)


@given(
    layers=st.lists(st.tuples(st.integers(1, 100), FORMATS | st.none()), min_size=1, max_size=4),
    inputs=st.integers(1, 175).map(lambda quads: 4 * quads) | st.just(261),
    seed=st.integers(0, 2**32),
)
def test_any_mix_of_formats_comes_back_dequantized(layers, inputs, seed):
    rng = np.random.default_rng(seed)
    parts = [
        random_matrix(rng, rows, inputs, *options)
        if options
        else rng.normal(size=(rows, inputs)).astype(bfloat16)
        for rows, options in layers
    ]
    expected = np.concatenate([as_floats(part).astype(np.float32) for part in parts])
    assert through_the_kernel(parts, inputs).tobytes() == expected.tobytes()


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("code_type", CODE_BITS)
def test_every_code_is_widened_exactly_and_stays_packed(code_type, scales):
    matrix = random_matrix(np.random.default_rng(0), 256, 1024, code_type, 32, scales, True)
    assert through_the_kernel([matrix], 1024).tobytes() == matrix.dequantize().tobytes()
    arena = Arena()
    pack_parts([replace(matrix, zero_points=0 * matrix.zero_points)], False, arena)
    scale_bytes = {"float32": 4, "exponent": 1}.get(scales, 2)
    assert arena.used < matrix.codes.nbytes + scale_bytes * matrix.scales.size + 1000


def test_a_plain_layer_costs_its_quantized_neighbours_one_panel_at_most():
    rng = np.random.default_rng(0)
    quantized = random_matrix(rng, 1000, 512, "fp8", 128, "float32")
    plain = rng.normal(size=(40, 512)).astype(bfloat16)
    arena = Arena()
    pack_parts([quantized, quantized, plain], False, arena)
    assert arena.used < 2 * 1.04 * quantized.codes.nbytes + plain.nbytes + 32 * 512 * 4
