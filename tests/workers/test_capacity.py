import pytest
from local_shards import LocalShards

from samplepool import InvalidParameterError
from samplepool.workers import host_memory

BLOCK_BYTES = 2 * 2 * (20 + 32) * 128  # The tiny Llama's layers, heads, lines and bytes a line.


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
