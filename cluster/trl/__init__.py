"""What `samplepool.trl` does for a GRPOTrainer."""
