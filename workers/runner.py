"""A shard's bookkeeping: apply a step's changes, run the model, sample, feed the tokens back."""

import time
from dataclasses import dataclass

import numpy as np

from samplepool.sampling.batch import History, SamplingBatch
from samplepool.sampling.sampler import Sampler
from samplepool.workers.backend import Backend, FlatBatch
from samplepool.workers.messages import ShardSpec, Step, StepResult


@dataclass
class _Row:
    slot: int
    history: History
    computed: int
    blocks: int = 0

    @property
    def length(self) -> int:
        return len(self.history.prompt) + len(self.history.output)

    def take(self, count: int) -> list[int]:
        """Up to `count` tokens that are not cached yet. A row that has failed has none."""
        prompt, output = self.history.prompt, self.history.output
        start, stop = self.computed, self.computed + count
        past_prompt = slice(max(start - len(prompt), 0), max(stop - len(prompt), 0))
        tokens = prompt[start:stop] + output[past_prompt]
        self.computed += len(tokens)
        return tokens


class Runner:
    def __init__(
        self, spec: ShardSpec, vocab_size: int, backend: Backend, sampler: Sampler
    ) -> None:
        self.info = backend.info
        self._backend = backend
        self._sampler = sampler
        self._batch = SamplingBatch(vocab_size, token_limit=spec.token_limit)
        self._rows: dict[int, _Row] = {}  # in the batch's order
        table_width = -(-spec.max_model_len // self.info.block_size)
        self._block_tables = np.zeros((spec.max_num_seqs, table_width), np.int32)

    def step(self, step: Step) -> StepResult:
        started = time.perf_counter()
        self._apply(step)
        flat, sampled = self._flatten(step)
        logits = self._backend.execute(flat)
        forwarded = time.perf_counter()
        tokens, errors = self._sample(logits, sampled) if sampled else ({}, {})
        seconds = {"forward": forwarded - started, "sample": time.perf_counter() - forwarded}
        return StepResult(step.epoch, step.number, tokens, errors, seconds)

    def _apply(self, step: Step) -> None:
        if step.left:
            left = set(step.left)
            self._batch.filter([index for index, row in enumerate(self._rows) if row not in left])
            for row in left:
                self._block_tables[self._rows.pop(row).slot] = 0
        for join in step.joined:
            self._batch.add(join.request)
            last = len(self._batch) - 1
            slot, history = self._batch.slots[last], self._batch.history(last)
            self._rows[join.row] = _Row(slot, history, join.computed)
        for row, blocks in step.new_blocks.items():
            state = self._rows[row]
            self._block_tables[state.slot, state.blocks : state.blocks + len(blocks)] = blocks
            state.blocks += len(blocks)

    def _flatten(self, step: Step) -> tuple[FlatBatch, dict[int, int]]:
        """The step's tokens, and the batch index of each row that gets a new one."""
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        last_tokens, sampled = [], {}
        for index, (row, state) in enumerate(self._rows.items()):
            tokens = state.take(step.chunks.get(row, 1))
            token_ids += tokens
            positions += range(state.computed - len(tokens), state.computed)
            slots += [state.slot] * len(tokens)
            if tokens and state.computed == state.length:
                last_tokens.append(len(token_ids) - 1)
                sampled[row] = index
        columns = (token_ids, positions, slots, last_tokens)
        arrays = [np.array(column, np.int32) for column in columns]
        return FlatBatch._make([*arrays, self._block_tables]), sampled

    def _sample(
        self, logits: object, sampled: dict[int, int]
    ) -> tuple[dict[int, tuple[int, ...]], dict[int, str]]:
        result = self._sampler.sample(logits, self._batch.snapshot(sampled.values()))
        rows = list(sampled)
        errors = {rows[index]: message for index, message in result.errors.items()}
        drawn = zip(rows, result.token_ids.tolist(), strict=True)
        tokens = {row: token for row, token in drawn if row not in errors}
        self._batch.append(tokens.values(), [sampled[row] for row in tokens])
        return {row: (token,) for row, token in tokens.items()}, errors
