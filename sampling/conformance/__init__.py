"""One set of cases, with golden vectors, that every sampler on every device has to pass."""
