"""What the interpreter cannot stand in for. These need a GPU."""

import pytest
import torch
import torch.distributed as dist
from local_shards import connect

from samplepool.cluster.checks.shard import check_shard, shard_spec
from samplepool.workers.cuda.graphs import CudaGraphs
from samplepool.workers.cuda.peers import TorchCollective
from samplepool.workers.cuda.target import INTERPRETED, find_target

pytestmark = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")


def test_a_whole_shard_starts_and_serves():
    assert [verdict.problem for verdict in check_shard(shard_spec("cuda", "native"))] == [None] * 4


def test_a_graph_replays_an_exchange_over_nccl():
    target, graphs = find_target("auto"), CudaGraphs()
    peers, values = TorchCollective(target, *connect(1)), target.zeros(3, 5)
    try:
        peers.all_gather(values)
        graphs.capture(3, lambda: peers.all_gather(values))
        values += 7
        assert torch.equal(graphs.replay(3), values[None])
    finally:
        del graphs  # NCCL waits for the graphs that use it.
        dist.destroy_process_group()
