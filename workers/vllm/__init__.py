"""vLLM's models, run by its own worker under our runner and sampler."""
