"""What a JAX shard works out, and refuses, before it loads anything."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax_models import LLAMA_8B, jax_spec
from ray._private.accelerators.tpu import TPU_CHIPS_PER_HOST_BOUNDS_MAP

from samplepool import InvalidParameterError
from samplepool.workers.backend import FlatBatch
from samplepool.workers.xla import devices
from samplepool.workers.xla.capacity import count_blocks
from samplepool.workers.xla.plan import XlaPlan

pytestmark = pytest.mark.slow

GIB = 2**30
SHALLOW = LLAMA_8B | {"num_hidden_layers": 1}


def blocks_on_chips(*gibs, **options):
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 512, "max_model_len": 8192}
    spec = jax_spec(device="tpu", devices=len(gibs), **limits | options)
    stats = [{"bytes_limit": size * GIB, "bytes_in_use": 0} for size in gibs]
    chips = [SimpleNamespace(memory_stats=own.copy) for own in stats]
    return count_blocks(spec, XlaPlan(spec, LLAMA_8B, set()), chips, sampler_bytes=0).num_blocks


def test_the_cache_takes_what_the_weights_leave_of_the_smallest_device():
    weights, block = 8.03e9 * 2, 64 * 32 * 2 * 8 * 128 * 2
    left = 0.9 * 32 * GIB - weights
    assert left - 2 * GIB < blocks_on_chips(32) * block < left
    assert 0.9 * 32 * GIB - weights - 2 * GIB < blocks_on_chips(16, 32) * block < left
    assert blocks_on_chips(32, gpu_memory_utilization=0.65) == blocks_on_chips(32) - 1024
    assert blocks_on_chips(32, kv_cache_tokens=640) == 11


@pytest.mark.parametrize(
    ("gib", "options", "message"),
    [
        (16, {}, r"15\.0 of them for weights, and 14\.4 GiB are free.*raise tensor_parallel_size"),
        (32, {"kv_cache_tokens": 10**6}, "kv_cache_tokens: 1000000 is more than the"),
        (32, {"dtype": "float16"}, "dtype: the jax back end has no float16"),
        (32, {"max_model_len": 2**18}, "max_model_len: 262144 is more than the 131072"),
        (32, {"shards": 33}, "33 is more than the model's 32 attention heads"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(gib, options, message):
    with pytest.raises(InvalidParameterError, match=message):
        blocks_on_chips(gib, **options)


def test_more_devices_than_there_are_is_refused():
    jax.devices()  # Until JAX has started, a mesh makes as many CPU devices as it needs.
    with pytest.raises(InvalidParameterError, match="JAX finds 4 cpu devices"):
        devices.open_mesh(jax_spec(devices=5), None)


def test_asking_for_a_tpu_does_not_fall_back_to_the_cpu():
    script = """
import sys
sys.modules["libtpu"] = None
from jax_models import jax_spec
from samplepool.workers.xla.devices import open_mesh, platform_for
open_mesh(jax_spec(device=platform_for("tpu")), None)
"""
    env = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "TPU_"))}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "InvalidParameterError: device: JAX finds no tpu here" in done.stderr


def test_only_a_node_with_no_tpu_stands_in_for_one(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_TPU_FILES", [str(tmp_path / "accel*")])
    assert devices.platform_for("tpu") == "cpu"
    (tmp_path / "accel0").touch()
    assert devices.platform_for("tpu") == "tpu"


def test_a_single_shard_does_not_wait_for_the_rest_of_its_slice():
    member = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", "TPU_HOST_BOUNDS": "1,2,1"}
    whole_host = member | devices.standing_alone(member)
    assert [whole_host[name] for name in member] == ["localhost", "0", "1,1,1"]
    assert "TPU_CHIPS_PER_HOST_BOUNDS" not in whole_host
    half = devices.standing_alone({"TPU_VISIBLE_CHIPS": "4,5,6,7"})
    assert half["TPU_CHIPS_PER_HOST_BOUNDS"] == TPU_CHIPS_PER_HOST_BOUNDS_MAP[4]
    assert half.keys() - whole_host.keys() >= {"ALLOW_MULTIPLE_LIBTPU_LOAD"}


@given(
    device=st.sampled_from(["cpu", "tpu"]),
    rows=st.lists(st.tuples(st.integers(0, 2), st.sampled_from([1, 2, 3, 700])), min_size=1),
)
def test_the_fullest_step_fits_its_bucket_and_comes_out_whole(device, rows):
    """Each row begins with the last token of a round of the TPU's kernel."""
    positions = [np.arange(count) + 512 * rounds + 511 for rounds, count in rows]
    slots = np.repeat(np.arange(len(rows)), [count for _, count in rows])
    limits = {"max_num_seqs": len(rows), "max_num_batched_tokens": len(slots)}
    plan = XlaPlan(jax_spec(device=device, max_model_len=2560, **limits), SHALLOW, set())
    bucket, size = plan.buckets[-1], plan.block_size
    tables = 1 + np.arange(len(rows) * bucket.blocks).reshape(len(rows), -1)
    flat = FlatBatch(slots, np.concatenate(positions), slots, slots[:0], tables)

    batch = bucket.unpack(bucket.pack(flat, size, plan.span))
    places = []
    for row in range(batch.row_count[0]):
        count, length = batch.row_starts[row + 1] - batch.row_starts[row], batch.row_lengths[row]
        assert (length - count) // plan.span == (length - 1) // plan.span
        at = np.arange(length - count, length)
        places += [*batch.block_tables[row, at // size] * size + at % size]
    assert places == [*tables[slots, flat.positions // size] * size + flat.positions % size]
    assert batch.places.tolist() == places + [0] * (bucket.tokens - len(places))


@pytest.mark.parametrize(("per_chip", "shards", "chips"), [(1, 2, 4), (2, 2, 4), (2, 1, 2)])
def test_a_shard_takes_every_device_of_its_chips(per_chip, shards, chips, monkeypatch):
    places = [(chip, 0, 0) for chip in range(4 * shards) for _ in range(per_chip)]
    found = [SimpleNamespace(platform="tpu", coords=place) for place in places]
    monkeypatch.setattr(jax, "devices", lambda _: found)
    monkeypatch.setattr(jax, "local_devices", lambda backend: found[: 4 * per_chip])
    monkeypatch.setattr(devices.mesh_utils, "create_device_mesh", lambda _, listed: listed)
    spec = jax_spec("", device="tpu", shards=shards, devices=chips)
    assert devices._devices(spec) == found[: shards * chips * per_chip]
