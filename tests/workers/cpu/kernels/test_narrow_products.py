"""The narrow products, against plain versions in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_source import MemorySource
from ml_dtypes import bfloat16

from samplepool._integers import round_up
from samplepool.sampling.cpu.team import Team
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.arithmetic import EXACT_PRODUCT, Product
from samplepool.workers.cpu.backend import replay
from samplepool.workers.cpu.kernels import instructions as code
from samplepool.workers.cpu.kernels.linear import LINEAR_SCRATCH
from samplepool.workers.cpu.kernels.matrices.bfloat16 import SMALLEST
from samplepool.workers.cpu.kernels.matrices.integer_format import _NEGATED, GROUP, LEVELS
from samplepool.workers.cpu.weights import PackedMatrix
from samplepool.workers.models.weight import whole

SHAPES = st.tuples(st.integers(1, 30), st.integers(1, 70), st.integers(1, 700))
SEEDS = st.integers(0, 2**32)
SPARE_ROWS = 12  # A tile may read past the last.


def multiply(x, weights, product):
    """x @ weights.T, by the kernels."""
    (rows, depth), width = x.shape, len(weights)
    arena = Arena()
    matrix = PackedMatrix((whole("w", width, depth),), product=product)
    fields = matrix.place(MemorySource({"w": weights}), arena) | product._asdict()
    padded = np.pad(x, [(0, SPARE_ROWS), (0, round_up(depth, 16) - depth)])
    narrowed = np.zeros((len(padded), product.input_words(depth)), np.float32)
    out = np.zeros((rows, width), np.float32)

    def at(name, array):
        return {name: array.ctypes.data, f"{name}_stride": array.shape[1]}

    inputs = padded if product == EXACT_PRODUCT else narrowed
    steps = [
        {"kind": code.NARROW, "top_k": 1, **at("x", padded), **at("out", narrowed)},
        {"kind": code.LINEAR, "width": width, **at("inputs", inputs), **at("out", out)},
    ]
    program = np.zeros((2, 1), code.INSTRUCTION)
    for instruction, own in zip(program, steps, strict=True):
        for name, value in (fields | own | {"depth": depth}).items():
            instruction[name] = value
    ids = np.arange(rows, dtype=np.int32)
    batch = FlatBatch(ids, ids, ids, ids, np.zeros((1, 1), np.int32))
    replay(program, batch, Team(1), np.zeros((1, LINEAR_SCRATCH), np.float32), np.zeros(0, int), 0)
    return out


def operands(shape, seed):
    rows, width, depth = shape
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((count, depth), np.float32) for count in (rows, width))


def rounded(values):
    return np.where(abs(values) < SMALLEST, 0, values.astype(bfloat16).astype(np.float32))


@settings(max_examples=40)
@given(shape=SHAPES, seed=SEEDS, exponent=st.sampled_from([0, 0, -49, -70, 40]))
def test_bfloat16_is_the_float32_product_of_rounded_factors(shape, seed, exponent):
    x, weights = (values * np.float32(2.0**exponent) for values in operands(shape, seed))
    expected = multiply(rounded(x), rounded(weights), EXACT_PRODUCT)
    np.testing.assert_array_equal(multiply(x, weights, Product(code.ROUNDED)), expected)


def rotated(values):
    """[rows, groups, 64], by an orthogonal matrix."""
    hadamard = np.ones((1, 1))
    while len(hadamard) < GROUP:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    signs = [-1 if _NEGATED >> at & 1 else 1 for at in range(GROUP)]
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % GROUP)])
    return padded.reshape(len(values), -1, GROUP) * signs @ hadamard / 8


def in_8_bits(groups, round_scales=lambda scales: scales):
    scales = round_scales(abs(groups).max(2, keepdims=True) / 127)
    return np.rint(groups / scales) * scales


def in_4_bits(groups):
    """Each group takes the best of eight trials."""
    levels = np.array(LEVELS, float)

    def nearest(values):
        return levels[abs(values[..., None] - levels).argmin(-1)]

    largest = np.take_along_axis(groups, abs(groups).argmax(2)[..., None], 2)
    places = np.outer(levels[[0, -1]], [0.9, 0.97, 1.04, 1.12]).reshape(-1, 1, 1, 1)
    tried = nearest(groups * places / largest)
    fitted = (tried * groups).sum(3, keepdims=True) / (tried**2).sum(3, keepdims=True)
    best = ((tried * fitted - groups) ** 2).sum(3, keepdims=True).argmin(0)
    scales = rounded(np.take_along_axis(fitted, best[None], 0)[0])
    return nearest(groups / scales) * scales


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("shape", [(1, 33, 64), (5, 70, 108), (13, 31, 700), (30, 64, 140)])
def test_integer_products_are_those_of_the_plain_quantizer(bits, shape):
    x, weights = operands(shape, seed=0)
    stored = in_4_bits(rotated(weights))
    if bits == 8:
        stored = in_8_bits(rotated(weights), lambda scales: rounded(scales * (1 + 2.0**-8)))
    expected = np.einsum("rgi,ogi->ro", in_8_bits(rotated(x)), stored)
    found = multiply(x, weights, Product(code.INTEGERS, bits))
    # In float32, a rare value falls on the other side of a tie.
    assert np.isclose(found, expected, rtol=0, atol=1e-4).mean() > 0.9
    np.testing.assert_allclose(found, expected, rtol=0, atol=0.1)


@pytest.mark.parametrize(("bits", "most_error"), [(8, 0.01), (4, 0.09)])
def test_an_outlier_among_the_inputs_costs_no_precision(bits, most_error):
    x, weights = operands((16, 256, 512), seed=0)
    x[:, 77] *= 1000
    exact = x.astype(float) @ weights.T
    error = multiply(x, weights, Product(code.INTEGERS, bits)) - exact
    assert np.linalg.norm(error) < most_error * np.linalg.norm(exact)


@pytest.mark.parametrize("bits", [8, 4])
def test_zeros_give_zeros_and_what_is_not_finite_stays_in_its_row_and_column(bits):
    x, weights = operands((4, 40, 130), seed=0)
    x[0] = weights[0] = 0
    x[1, 129] = np.inf
    weights[33, 5] = np.nan
    found = multiply(x, weights, Product(code.INTEGERS, bits))
    spoiled = np.zeros(found.shape, bool)
    spoiled[1] = spoiled[:, 33] = True
    assert (np.isnan(found) == spoiled).all()
    assert not found[0, :33].any()
    assert not found[2:, 0].any()
