"""JAX is imported late, so that a run without it can still collect the other tests."""

import pytest


@pytest.fixture
def tpu_kernel(monkeypatch):
    """Pallas interprets the kernel, in rounds of 64 keys so that short texts take several."""
    import jax.numpy as jnp
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pallas_tpu
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as ragged

    from samplepool.workers.xla import pallas

    def store(ref, value, mask):  # The interpreter fails on a masked store to part of a buffer.
        ref[...] = jnp.where(mask, value, ref[...])

    # The kernel keeps its place in a scalar operand, which the interpreter resets in every step of
    # the grid. Scratch memory lasts.
    def with_cursor(*, scratch_shapes, make=pallas_tpu.PrefetchScalarGridSpec, **options):
        return make(scratch_shapes=[*scratch_shapes, pallas_tpu.SMEM((2,), jnp.int32)], **options)

    def kernel(*refs, run=ragged.ragged_paged_attention_kernel, **options):
        is_first = (pl.program_id(0) == 0) & (pl.program_id(1) == 0)
        refs[-1][...] = jnp.where(is_first, refs[3][...], refs[-1][...])
        run(*refs[:3], refs[-1], *refs[4:-1], **options)

    monkeypatch.setattr(pallas_tpu, "PrefetchScalarGridSpec", with_cursor)
    monkeypatch.setattr(ragged, "ragged_paged_attention_kernel", kernel)
    monkeypatch.setattr(pallas_tpu, "store", store)
    monkeypatch.setattr(pallas, "_KEY_BYTES", 1)
    with pallas_tpu.force_tpu_interpret_mode(True):
        yield
