"""Requests of fixed lengths, so that every engine does the same work."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    """Prompts of random token ids. `sampling` has the fields that all its requests share."""

    num_prompts: int
    input_len: int
    output_len: int
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def prompts(self, vocab_size: int, run: int) -> list[list[int]]:
        """Each run has prompts of its own, which no cache has seen."""
        rng = random.Random(run)
        return [rng.choices(range(vocab_size), k=self.input_len) for _ in range(self.num_prompts)]

    def fields(self) -> list[dict[str, Any]]:
        """Each request's sampling fields."""
        fixed = {"ignore_eos": True, **self.sampling, "max_tokens": self.output_len}
        return [{"seed": seed, **fixed} for seed in range(self.num_prompts)]


WORKLOADS = {
    "single": Workload(num_prompts=1, input_len=32, output_len=64, sampling={"temperature": 0}),
    "mixed-32": Workload(
        num_prompts=32,
        input_len=32,
        output_len=64,
        sampling={"top_p": 0.95, "repetition_penalty": 1.1},
    ),
    "long-prompt": Workload(
        num_prompts=4, input_len=1720, output_len=128, sampling={"top_k": 8, "top_p": 0.5}
    ),
}
