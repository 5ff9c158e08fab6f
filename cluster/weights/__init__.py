"""How new weights and adapters get from a trainer to the shards."""
