"""For cluster integration tests: a tiny model, local Ray nodes, and ways to break them."""

from samplepool.cluster.testing.faults import freeze_shard, kill_driver, kill_shard
from samplepool.cluster.testing.local_cluster import LocalCluster
from samplepool.cluster.testing.tiny_model import make_tiny_model

__all__ = ["LocalCluster", "freeze_shard", "kill_driver", "kill_shard", "make_tiny_model"]
