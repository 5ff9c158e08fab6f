from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from local_shards import LocalShards

from samplepool import InvalidParameterError
from samplepool.workers import host_memory
from samplepool.workers.capacity import CacheCosts, size_cache, window_blocks
from samplepool.workers.messages import ShardSpec

BLOCK_BYTES = 2 * 2 * (20 + 32) * 128  # The tiny Llama's layers, heads, lines and bytes a line.
SPEC = ShardSpec(
    model="", folder="", max_model_len=32_768, max_num_seqs=256, max_num_batched_tokens=512
)
GEMMA = CacheCosts(block_size=32, block_bytes=1000, window=512, window_block_bytes=5000)
HYBRID = CacheCosts(block_size=32, block_bytes=1000, state_bytes=24_000)


@pytest.fixture
def container(tiny_model, tmp_path, monkeypatch):
    """A cgroup that has room for the model's weights and 400 blocks."""
    weights = (tiny_model("llama") / "model.safetensors").stat().st_size
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 9999999\n")
    (tmp_path / "memory.max").write_text(f"{1_000_000 + weights + 400 * BLOCK_BYTES}\n")
    monkeypatch.setattr(host_memory, "_CGROUP_FILES", [(tmp_path / "memory.max", "anon")])
    return tiny_model("llama")


def test_the_default_cache_is_a_quarter_of_what_a_container_has_left(container):
    assert LocalShards(container, kv_cache_tokens=None).runners[0].info.num_blocks == 101


def test_a_cache_that_does_not_fit_beside_the_weights_is_refused(container):
    LocalShards(container, kv_cache_tokens=400 * 32)
    with pytest.raises(InvalidParameterError, match="12801 is more than the 12800 that fit"):
        LocalShards(container, kv_cache_tokens=400 * 32 + 1)


def test_weights_on_other_nodes_and_of_running_replicas_are_not_counted(container):
    beside_others = LocalShards(container, kv_cache_tokens=None, stages_per_node=4)
    assert beside_others.runners[0].info.num_blocks == 26
    # Each has one of the two KV heads and half of the node's share, and loads half the weights.
    across_nodes = LocalShards(container, 2, over_tcp=True, kv_cache_tokens=None)
    assert across_nodes.runners[0].info.num_blocks > 101


def test_five_sliding_layers_in_six_leave_room_for_several_times_the_tokens():
    size = size_cache(SPEC, GEMMA, room=6000 * 1000)
    assert (size.num_blocks - 1, size.num_window_blocks - 1) == (3500, 500)
    few_rows = size_cache(replace(SPEC, max_num_seqs=4, kv_cache_tokens=5000 * 32), GEMMA, 6000_000)
    assert (few_rows.num_blocks - 1, few_rows.num_window_blocks - 1) == (5000, 168)


def test_states_take_half_of_the_cache_or_what_the_rows_can_use():
    size = size_cache(SPEC, HYBRID, room=4 * 4800 * 1000, share=0.25)
    assert (size.num_blocks - 1, size.num_states - 1) == (2400, 100)
    size = size_cache(replace(SPEC, max_num_seqs=8), HYBRID, room=4800 * 1000)
    assert (size.num_blocks - 1, size.num_states - 1) == (4200, 25)


def test_windows_and_states_count_when_a_cache_is_refused():
    spec = replace(SPEC, kv_cache_tokens=10**6)
    with pytest.raises(InvalidParameterError, match="more than the 3200 that fit"):
        size_cache(spec, GEMMA, room=6000 * 100)
    with pytest.raises(InvalidParameterError, match="more than the 128 that fit"):
        size_cache(spec, HYBRID, room=100_000)
    with pytest.raises(InvalidParameterError, match="model: its recurrent states need at least"):
        size_cache(SPEC, HYBRID, room=95_000)


@settings(max_examples=300)
@given(
    block_bytes=st.sampled_from([0, 10, 700]),
    window=st.sampled_from([None, 1, 33, 128, 4096]),
    state_bytes=st.sampled_from([0, 9000]),
    room=st.integers(50_000, 10**8),
    share=st.sampled_from([0.25, 1]),
    rows=st.sampled_from([1, 7, 256]),
    length=st.sampled_from([4100, 100_000]),
)
def test_the_default_pools_fit_and_hold_the_longest_request(room, share, rows, length, **costs):
    spec = replace(SPEC, max_num_seqs=rows, max_model_len=length)
    costs = CacheCosts(block_size=32, window_block_bytes=500 if costs["window"] else 0, **costs)
    size = size_cache(spec, costs, room, share)
    blocks = size.num_blocks - 1
    windowed = max(size.num_window_blocks - 1, 0)
    used = blocks * costs.block_bytes + windowed * costs.window_block_bytes
    assert used <= room * share
    assert used + max(size.num_states - 1, 0) * costs.state_bytes <= room
    if costs.window:
        assert windowed >= min(blocks, window_blocks(costs.window, 32))
    # A replica that finds a little less memory keeps the first one's promise.
    promised = min(blocks * 32, length)
    if not costs.state_bytes:
        later = size_cache(replace(spec, min_cache_tokens=promised), costs, room * 98 // 100, share)
        assert (later.num_blocks - 1) * 32 >= promised
