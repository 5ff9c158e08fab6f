"""What `samplepool check` runs: a device's sampler and its model kernels."""
