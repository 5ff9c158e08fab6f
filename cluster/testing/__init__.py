"""What `samplepool.testing` offers: a tiny model, local Ray nodes and faults."""
