import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.random import threefry_2x32
from scipy import stats

from samplepool.sampling import noise
from samplepool.sampling.cpu.jit import kernel
from samplepool.sampling.cpu.kernels import noise as numba_noise
from samplepool.sampling.cpu.simd import lane, splat

LEVEL = 0.001 / 20  # Family-wide, over the comparisons in this file.
TOP = 2**32 - 1

# (seed, choice, position, token id) -> bits. Stored seeds depend on these for ever.
GOLDEN = {
    (0, 0, 0, 0): 1682084930,
    (1, 0, 0, 0): 3376904086,
    (1, 0, 0, 1): 2793691886,
    (1, 0, 1, 0): 3105178714,
    (1, 1, 0, 0): 3491197352,
    (4294967296, 0, 0, 0): 3394869714,
    (42, 3, 1000, 128255): 3579856049,
    (18446744073709551615, 1023, 1048576, 4194303): 3296198837,
}


def bits_of(seed_low, seed_high, choice, position, token_id):
    return noise.token_bits(noise.stream_key(seed_low, seed_high, choice, position), token_id)


def words(*values):
    return [np.atleast_1d(value).astype(np.uint32) for value in values]


@pytest.fixture(scope="module")
def inputs():
    columns = np.random.default_rng(0).integers(2**32, size=(5, 4096), dtype=np.uint32)
    columns[:, :32] = [[TOP * (case >> bit & 1) for case in range(32)] for bit in range(5)]
    return columns


def test_golden_vectors():
    for (seed, *rest), expected in GOLDEN.items():
        assert bits_of(*words(seed % 2**32, seed >> 32, *rest)) == expected


def test_the_stream_key_is_jaxs_threefry(inputs):
    for low, high, choice, position, _ in inputs.T[:64]:
        expected = threefry_2x32((low, high), jnp.array([choice, position]))
        assert (
            np.hstack(noise.stream_key(*words(low, high, choice, position))).tolist()
            == expected.tolist()
        )


def test_numba_gives_the_same_bits(inputs):
    @kernel
    def fill(columns, bits, gumbels):
        for at in range(len(bits)):
            low, high, choice, position, token_id = columns[:, at]
            key = numba_noise.stream_key(low, high, choice, position)
            bits[at] = lane(numba_noise.token_bits(key, splat(token_id)), 0)
            gumbels[at] = numba_noise.gumbel(bits[at])

    bits = np.zeros(4096, np.uint32)
    gumbels = np.zeros(4096)
    fill(inputs, bits, gumbels)
    np.testing.assert_array_equal(bits, bits_of(*inputs))
    np.testing.assert_allclose(gumbels, noise.gumbel(bits), rtol=0, atol=1e-14)


def test_jax_gives_the_same_bits(inputs):
    bits = jax.jit(bits_of)(*jnp.asarray(inputs))
    np.testing.assert_array_equal(bits, bits_of(*inputs))
    uniforms = jax.jit(noise.uniform32)(bits)
    np.testing.assert_array_equal(uniforms, noise.uniform32(bits_of(*inputs)))


def test_tritons_interpreter_gives_the_same_bits(inputs):
    import triton_noise

    bits = torch.zeros(4096, dtype=torch.uint32)
    uniforms = torch.zeros(4096)
    triton_noise.fill[(1,)](torch.from_numpy(inputs), bits, uniforms, 4096)
    np.testing.assert_array_equal(bits.numpy(), bits_of(*inputs))
    np.testing.assert_array_equal(uniforms.numpy(), noise.uniform32(bits.numpy()))


def test_the_extremes_stay_inside_the_interval_and_the_winning_end_resolves_every_bit():
    extremes = np.array([0, 1, 2, TOP - 1, TOP], np.uint32)
    uniforms = noise.uniform32(extremes)
    assert uniforms.dtype == np.float32
    assert 0 < uniforms[0] < uniforms[1] < uniforms[2] < uniforms[-1] < 1
    assert np.isfinite(noise.gumbel(extremes)).all()
    assert (np.diff(noise.gumbel(extremes)) < 0).all()


@pytest.mark.parametrize(
    "shift",
    [(1, 0, 0, 0, 0), (0, 1, 0, 0, 0), (1, 0, -1, 0, 0), (0, 0, 0, 1, 0), (0, 0, 0, -1, 1)]
    + [(0, 0, 0, 0, step) for step in (1, 2, 16, 256, 2**16)],
)
def test_neighbouring_streams_positions_and_ids_are_independent(shift):
    here = [7, 0, 1, np.arange(1, 9)[:, None], np.arange(2**17)]
    there = [value + step for value, step in zip(here, shift, strict=True)]
    first, second = (bits_of(*words(*point)).ravel() >> 27 for point in (here, there))
    assert stats.chisquare(np.bincount(first * 32 + second, minlength=1024)).pvalue > LEVEL


def test_the_noises_own_tail_has_its_share():
    ids = np.arange(2**18, dtype=np.uint32)
    edges = 2 ** np.arange(9, 25)
    counts = sum(
        np.histogram(bits_of(*words(seed, 0, 0, 0), ids), [0, *edges, 2**32])[0]
        for seed in range(400)
    )
    expected = np.diff([0, *edges, 2**32]) / 2**32 * counts.sum()
    assert expected.min() >= 5
    assert stats.chisquare(counts, expected).pvalue > LEVEL
