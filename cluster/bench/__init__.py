"""Throughput and latency, as `samplepool bench` measures them."""
