"""A shard's check, as it starts, that a token's bits do not depend on the step that it is in.

That different tiles give the same bits depends on the tensor cores and on Triton's compiler,
neither of which promises it.
"""

from collections.abc import Callable

import numpy as np
import torch

from samplepool._integers import ceil_div
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.schedule import BLOCK_SIZE, SEGMENT_BLOCKS
from samplepool.workers.messages import ShardSpec

# The text's last token attends to two segments of keys. A small step splits that work.
_LENGTH = (SEGMENT_BLOCKS + 1) * BLOCK_SIZE - 7
PROBE_BLOCKS = 1 + ceil_div(_LENGTH, BLOCK_SIZE)  # What the cache needs for it, with block 0.


class BitsProbe:
    """Runs the end of one text in steps of different sizes, and compares its last token's result.

    `run` takes a batch and the size to pad it to, and gives a result for each sampled token, or in
    an early stage of a pipeline for each token.
    """

    def __init__(
        self, spec: ShardSpec, vocab_size: int, run: Callable[[FlatBatch, int], torch.Tensor]
    ) -> None:
        self._spec = spec
        self._run = run
        length = min(_LENGTH, spec.max_model_len)
        self._text = np.random.default_rng(0).integers(vocab_size, size=length, dtype=np.int32)
        self._expected: torch.Tensor | None = None

    def prefill(self) -> None:
        """Put the text in the cache. Call it first, and again for a new cache."""
        most = self._spec.max_num_batched_tokens
        for start in range(0, len(self._text), most):
            stop = min(start + most, len(self._text))
            self._run(self._batch(start, stop, sampled=0), stop - start)

    def forget(self) -> None:
        """The next result is the one that the later ones are compared with."""
        self._expected = None

    def batch(self, tokens: int, adapted: bool) -> FlatBatch:
        """As much of the text's end as fits a step, with as many logits as such a step may have.

        If `adapted`, it runs on the kernels of a step with adapters, though no token has one.
        """
        stop = len(self._text)
        batch = self._batch(max(stop - tokens, 0), stop, min(tokens, self._spec.max_logits))
        return batch._replace(adapters=np.zeros_like(batch.slots)) if adapted else batch

    def keeps_bits(self, tokens: int, adapted: bool) -> bool:
        """Whether such a step gives what the first one that was tried gave."""
        results = self._run(self.batch(tokens, adapted), tokens)
        result = results[-1].view(torch.uint8).cpu().clone()
        if self._expected is None:
            self._expected = result
        return torch.equal(result, self._expected)

    def _batch(self, start: int, stop: int, sampled: int) -> FlatBatch:
        return FlatBatch(
            token_ids=self._text[start:stop],
            positions=np.arange(start, stop, dtype=np.int32),
            slots=np.zeros(stop - start, np.int32),
            sampled=np.full(sampled, stop - start - 1, np.int32),
            block_tables=np.arange(1, PROBE_BLOCKS, dtype=np.int32)[None],
        )
