"""A JAX shard that is refilled computes what one that was loaded with those weights does."""

import gc
from functools import partial

import jax
import numpy as np
import pytest
from device_models import check_updates_and_sleep
from jax_models import JaxModel
from memory_source import MemorySource

from samplepool.sampling.xla.compiling import compilations

pytestmark = pytest.mark.slow

TOKENS = list(range(12))


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_a_refill_gives_the_bits_of_a_fresh_load(tiny_model, tmp_path):
    folder = tiny_model("llama")  # Its head is tied to its embedding.
    first = MemorySource.of_folder(folder)
    second = first.retrained()
    expected = JaxModel(second.save(tmp_path / "second", folder), devices=2).prefill(TOKENS)
    model = JaxModel(folder, devices=2)
    [backend] = model.stages
    first_logits = model.prefill(TOKENS)
    compiled = compilations()
    held = live_bytes()
    assert not np.array_equal(first_logits, expected)

    backend.weights.fill(second)
    assert model.prefill(TOKENS).tobytes() == expected.tobytes()
    backend.weights.fill(first)
    assert model.prefill(TOKENS).tobytes() == first_logits.tobytes()
    assert compilations() == compiled
    assert live_bytes() <= held
    assert backend.weights.names == first.names


@pytest.mark.long
@pytest.mark.parametrize("devices", [1, 2])
def test_updates_and_sleep_give_the_bits_of_a_fresh_load_and_free_the_memory(
    devices, tiny_model, tmp_path
):
    load = partial(JaxModel, devices=devices, max_loras=1)
    measures = {"held_bytes": live_bytes, "compilations": compilations}
    model, freed = check_updates_and_sleep(load, tiny_model("llama"), tmp_path, **measures)
    [backend] = model.stages
    plan = backend._plan
    cache_bytes = backend.info.num_blocks * plan.cache_costs.block_bytes
    assert freed > devices * (plan.weight_bytes + plan.adapter_bytes + cache_bytes)
