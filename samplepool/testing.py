"""For cluster integration tests: a tiny model, local Ray nodes, and ways to break them."""

from samplepool.cluster.faults import freeze_shard, kill_driver, kill_shard
from samplepool.cluster.local_cluster import LocalCluster
from samplepool.cluster.tiny_model import make_tiny_model

__all__ = ["LocalCluster", "freeze_shard", "kill_driver", "kill_shard", "make_tiny_model"]
