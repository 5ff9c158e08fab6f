"""Continuous batching: which rows run how many tokens in the next step. No Ray and no tensors.

A step is planned before earlier ones have returned. That works because shards feed themselves
their own last token: the scheduler only needs to know how many are on their way.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from samplepool.cluster.blocks import BlockPool, chain_hash
from samplepool.cluster.messages import Admit, Load, Progress
from samplepool.workers.messages import Join, Step, StepResult


@dataclass(frozen=True)
class Limits:
    max_rows: int
    max_tokens: int
    block_size: int
    num_blocks: int
    prefix_caching: bool


@dataclass(eq=False)
class _Row:
    admit: Admit
    tokens: list[int]  # The prompt, and the output that has come back.
    prompt_length: int
    scheduled: int = 0  # Tokens whose keys and values are cached, or will be by a step in flight.
    awaited: int = 0  # Tokens that steps in flight will sample.
    steps_in_flight: int = 0
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    remembered: int = 0  # Leading blocks that the prefix cache has been told of.

    @property
    def id(self) -> int:
        return self.admit.row

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def final_length(self) -> int:
        return self.prompt_length + self.admit.max_tokens


class _Run(NamedTuple):
    row: _Row
    end: int
    samples: bool


class Scheduler:
    def __init__(self, limits: Limits, epoch: int = 0) -> None:
        self.epoch = epoch
        self._limits = limits
        self._blocks = BlockPool(limits.num_blocks)
        self._rows: dict[int, _Row] = {}  # All that are unfinished.
        self._waiting: OrderedDict[int, _Row] = OrderedDict()
        self._running: dict[int, _Row] = {}  # Oldest first.
        self._draining: set[_Row] = set()  # Gone from the batch, with blocks in a step in flight.
        self._left: list[int] = []
        self._in_flight: deque[tuple[int, list[_Run]]] = deque()
        self._steps = self._preemptions = self._prefix_queries = self._prefix_hits = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._in_flight)

    @property
    def load(self) -> Load:
        return Load(
            running=len(self._rows) - len(self._waiting),
            waiting=len(self._waiting),
            blocks_in_use=self._blocks.in_use,
            blocks=self._blocks.capacity,
            preemptions=self._preemptions,
            prefix_queries=self._prefix_queries,
            prefix_hits=self._prefix_hits,
        )

    def add(self, admit: Admit) -> None:
        prompt, output = admit.request.prompt_token_ids, admit.request.output_token_ids
        row = _Row(admit, [*prompt, *output], len(prompt))
        self._rows[row.id] = self._waiting[row.id] = row

    def remove(self, row_id: int) -> None:
        row = self._rows.pop(row_id, None)
        self._waiting.pop(row_id, None)
        if row is not None and row_id in self._running:
            self._leave(row)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before one in flight returns."""
        counts: dict[int, int] = {}
        new_blocks: dict[int, list[int]] = {}
        budget, starved = self._limits.max_tokens, False
        for row in list(self._running.values()):
            count = min(row.length - row.scheduled, budget)
            grown = self._grow(row, count) if row.id in self._running and count else None
            if grown is None:
                starved = True
                continue
            counts[row.id] = count
            budget -= count
            if grown:
                new_blocks[row.id] = grown

        joined = []
        while budget and not starved and (join := self._admit()):
            row = self._running[join.row]
            joined.append(join)
            new_blocks[row.id] = list(row.blocks)
            counts[row.id] = min(row.length - row.scheduled, budget)
            budget -= counts[row.id]
        if not counts:
            return None

        chunks = {row: counts.get(row, 0) for row in self._running if counts.get(row) != 1}
        step = Step(self.epoch, self._steps, self._left, joined, new_blocks, chunks)
        self._steps, self._left = self._steps + 1, []
        runs = [self._launch(self._running[row], count) for row, count in counts.items()]
        self._in_flight.append((step.number, runs))
        return step

    def update(self, result: StepResult) -> list[Progress]:
        """Take in the oldest step's result. Tokens of rows that have ended since are dropped."""
        if not self._in_flight or (result.epoch, result.number) != (
            self.epoch,
            self._in_flight[0][0],
        ):
            return []
        progress = []
        for row, end, samples in self._in_flight.popleft()[1]:
            if self._rows.get(row.id) is row:
                self._remember(row, end)
                if samples:
                    progress.append(self._advance(row, result))
            row.steps_in_flight -= 1
            if not row.steps_in_flight and row in self._draining:
                self._draining.remove(row)
                self._free(row)
        return progress

    def _grow(self, row: _Row, count: int) -> list[int] | None:
        """Blocks for `count` more tokens, preempting the newest rows. None if `row` has to wait."""
        missing = self._blocks_for(row.scheduled + count) - len(row.blocks)
        if missing <= 0:
            return []
        while (blocks := self._blocks.take(missing)) is None:
            if self._draining:
                return None
            newest = next(reversed(self._running.values()))
            self._leave(newest)
            self._waiting[newest.id] = newest
            self._waiting.move_to_end(newest.id, last=False)
            self._preemptions += 1
            if newest is row:
                return None
        row.blocks += blocks
        return blocks

    def _admit(self) -> Join | None:
        """Start the first waiting row, if its whole history fits."""
        row = next(iter(self._waiting.values()), None)
        if row is None or row in self._draining or len(self._running) >= self._limits.max_rows:
            return None
        # The last token always runs, since its logits are needed.
        cached = self._blocks.cached(self._hashes(row, len(row.tokens) - 1))
        blocks = self._blocks.take(self._blocks_for(len(row.tokens)) - len(cached), cached)
        if blocks is None:
            return None
        row.blocks, row.remembered = blocks, len(cached)
        row.scheduled = len(cached) * self._limits.block_size
        if self._limits.prefix_caching:
            self._prefix_queries += len(row.tokens)
            self._prefix_hits += row.scheduled
        self._running[row.id] = self._waiting.pop(row.id)
        request = replace(row.admit.request, output_token_ids=row.tokens[row.prompt_length :])
        return Join(row.id, request, row.scheduled)

    def _launch(self, row: _Row, count: int) -> _Run:
        row.scheduled += count
        run = _Run(row, row.scheduled, samples=row.scheduled == row.length)
        row.steps_in_flight += 1
        row.awaited += run.samples
        if row.length == row.final_length:
            self._leave(row)
        return run

    def _advance(self, row: _Row, result: StepResult) -> Progress:
        row.awaited -= 1
        index = len(row.tokens) - row.prompt_length
        if row.id in result.errors:
            for block in row.blocks:
                self._blocks.forget(block)
            self.remove(row.id)
            return Progress(row.id, index, error=result.errors[row.id])
        for token in result.tokens[row.id]:
            row.tokens.append(token)
            if token in row.admit.end_token_ids or len(row.tokens) == row.final_length:
                self.remove(row.id)
                break
        return Progress(row.id, index, row.tokens[row.prompt_length + index :])

    def _leave(self, row: _Row) -> None:
        del self._running[row.id]
        self._left.append(row.id)
        if row.steps_in_flight:
            self._draining.add(row)
        else:
            self._free(row)

    def _free(self, row: _Row) -> None:
        self._blocks.release(row.blocks)
        row.blocks = []

    def _remember(self, row: _Row, computed: int) -> None:
        """Offer the prefix cache the blocks that a returned step has filled."""
        if computed // self._limits.block_size > row.remembered:
            for digest in self._hashes(row, computed)[row.remembered :]:
                self._blocks.remember(row.blocks[row.remembered], digest)
                row.remembered += 1

    def _hashes(self, row: _Row, tokens: int) -> list[bytes]:
        size = self._limits.block_size
        full = tokens // size if self._limits.prefix_caching else 0
        for index in range(len(row.hashes), full):
            parent = row.hashes[-1] if row.hashes else b""
            row.hashes.append(chain_hash(parent, row.tokens[index * size : (index + 1) * size]))
        return row.hashes[:full]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._limits.block_size)
