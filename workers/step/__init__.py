"""One step on one shard: apply the batch's changes, run the model and sample."""
