"""A lost worker costs time, never text: a real model on three Ray nodes."""

import pytest
from disturbance import FAULTS, disturb, undisturbed
from models import GPT2

from samplepool import Pool
from samplepool.testing import kill_shard

OPTIONS = {"heartbeat_timeout": 6, "max_num_batched_tokens": 1024}


@pytest.fixture(scope="module")
def expected(cluster):
    with Pool(GPT2) as plain:
        return undisturbed(plain)


class TestTwoReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, expected):
        with Pool(GPT2, data_parallel_size=2, tensor_parallel_size=2, **OPTIONS) as pool:
            nodes = [{shard.node_id for shard in x.shards} for x in pool.status().replicas]
            assert [len(nodes[0]), len(nodes[1]), len(nodes[0] | nodes[1])] == [1, 1, 2]
            yield pool

    @pytest.mark.parametrize("fault", FAULTS)
    def test_streams_survive_a_lost_worker(self, pool, expected, fault):
        disturb(pool, expected, FAULTS[fault])

    def test_streams_survive_a_lost_node(self, cluster, pool, expected):
        disturb(pool, expected, lambda _, replica: cluster.kill_node(replica.shards[0].node_id))
        cluster.add_node()


def test_a_pipeline_over_nodes_gives_the_same_bits_and_survives_its_first_stage(expected):
    sizes = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "speculative_config": {}}
    with Pool(GPT2, **sizes, max_num_batched_tokens=200) as pool:
        assert len({shard.node_id for shard in pool.status().shards}) == 2
        disturb(pool, expected, lambda pool, _: kill_shard(pool, 0, 0))


def test_a_stage_too_large_for_any_node_spans_two_and_survives_the_loss_of_one(cluster, expected):
    with Pool(GPT2, tensor_parallel_size=2, cpus_per_shard=2, **OPTIONS) as pool:
        assert len({shard.node_id for shard in pool.status().shards}) == 2
        disturb(pool, expected, lambda _, replica: cluster.kill_node(replica.shards[1].node_id))
