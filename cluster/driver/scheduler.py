"""Continuous batching: which rows run how many tokens in the next step. No Ray and no tensors.

A step is planned before earlier ones have returned. That works because shards feed themselves
their own last token: the scheduler only needs to know how many are on their way. The first stage
of a pipeline cannot do that, so there a row waits for its token, and the rows take turns.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from samplepool.cluster.driver.kv_cache import Holdings
from samplepool.cluster.driver.rows import Budget, Row
from samplepool.cluster.driver.speculation import Drafter, Lookup
from samplepool.cluster.messages import Admit, Load, Progress
from samplepool.workers.messages import Join, Step, StepResult

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams


@dataclass(frozen=True)
class Limits:
    max_rows: int
    max_tokens: int
    block_size: int
    num_blocks: int
    prefix_caching: bool
    max_logits: int
    lookup: Lookup | None = None
    stages: int = 1


class _Run(NamedTuple):
    row: Row
    end: int
    scored: int
    samples: bool


class _Flight(NamedTuple):
    """A step in flight. Most rows only decode a token inside a block, and take a shorter path."""

    number: int
    runs: list[_Run]
    decoding: list[Row]
    tokens: int


class Scheduler:
    def __init__(self, limits: Limits, epoch: int = 0) -> None:
        self.epoch = epoch
        self._limits = limits
        self._holdings = Holdings(limits.num_blocks, limits.block_size, limits.prefix_caching)
        self._rows: dict[int, Row] = {}  # All that are unfinished.
        self._waiting: OrderedDict[int, Row] = OrderedDict()
        self._compiling: dict[int, Row] = {}  # They start to wait once their grammar is ready.
        self._running: dict[int, Row] = {}  # Oldest first.
        self._draining: set[Row] = set()  # Gone from the batch, with blocks in a step in flight.
        self._left: list[int] = []
        self._to_compile: dict[int, StructuredOutputsParams] = {}
        self._to_discard: list[int] = []
        self._drawn: dict[int, Sequence[int]] = {}
        self._in_flight: deque[_Flight] = deque()
        self._steps = self._preemptions = 0
        self._drafted = self._accepted = self._compilations = 0

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def oldest_step_tokens(self) -> int:
        return self._in_flight[0].tokens if self._in_flight else 0

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._in_flight)

    @property
    def load(self) -> Load:
        waiting = len(self._waiting) + len(self._compiling)
        return Load(
            running=len(self._rows) - waiting,
            waiting=waiting,
            blocks_in_use=self._holdings.pool.in_use,
            blocks=self._holdings.pool.capacity,
            preemptions=self._preemptions,
            prefix_queries=self._holdings.queries,
            prefix_hits=self._holdings.hits,
            drafted=self._drafted,
            accepted=self._accepted,
            compilations=self._compilations,
        )

    def add(self, admit: Admit) -> None:
        prompt, output = admit.request.prompt_token_ids, admit.request.output_token_ids
        drafter = Drafter(self._limits.lookup) if self._limits.lookup else None
        row = Row(admit, [*prompt, *output], len(prompt), admit.scored or len(prompt), drafter)
        self._rows[row.id] = row
        if spec := admit.request.params.structured_outputs:
            self._compiling[row.id], self._to_compile[row.id] = row, spec
        else:
            self._waiting[row.id] = row

    def remove(self, row_id: int) -> None:
        row = self._rows.pop(row_id, None)
        if row is None:
            return
        for queue in (self._waiting, self._compiling):
            queue.pop(row_id, None)
        if row.admit.request.params.structured_outputs and not self._to_compile.pop(row_id, None):
            self._to_discard.append(row_id)
        if row_id in self._running:
            self._leave(row)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before one in flight returns."""
        limits = self._limits
        if self._in_flight and limits.stages == 1 and self._speculating():
            return None
        most_rows = -(-min(len(self._rows), limits.max_rows) // limits.stages)
        decoding, others = self._sort_out(min(most_rows, limits.max_tokens))
        most_rows -= len(decoding)
        counts: dict[int, int] = {}
        new_blocks: dict[int, list[int]] = {}
        budget = Budget(limits.max_tokens - len(decoding), limits.max_logits - len(decoding))
        starved, preemptions = False, self._preemptions
        for row in others:
            if limits.stages > 1 and (row.awaited or len(counts) >= most_rows):
                continue
            count = budget.chunk_for(row)
            grown = self._grow(row, count) if row.id in self._running and count else None
            if grown is None:
                starved = True
                continue
            counts[row.id] = count
            budget.spend(row, count)
            if grown:
                new_blocks[row.id] = grown
        if self._preemptions > preemptions:
            decoding = [row for row in decoding if row.id in self._running]

        joined, admissions = [], self._admit()
        while (
            budget and not starved and len(counts) < most_rows and (join := next(admissions, None))
        ):
            row = self._running[join.row]
            joined.append(join)
            new_blocks[row.id] = list(row.blocks)
            counts[row.id] = budget.chunk_for(row)
            budget.spend(row, counts[row.id])
        # An empty step still asks the shards which grammars are ready.
        if not (counts or decoding) and (self._in_flight or not self._compiling):
            return None

        drafts = self._draft(counts, budget, new_blocks) if self._limits.lookup else {}
        chunks = {row.id: 0 for row in others if row.id in self._running} | counts
        chunks = {row: count for row, count in chunks.items() if count != 1}
        notes = self._to_compile, self._to_discard, self._drawn
        step = Step(self.epoch, self._steps, self._left, joined, new_blocks, chunks, drafts, *notes)
        self._steps, self._left = self._steps + 1, []
        self._to_compile, self._to_discard, self._drawn = {}, [], {}
        runs = [self._launch(self._running[row], count) for row, count in counts.items()]
        for row in decoding:
            row.scheduled += 1
            row.awaited += 1
            row.steps_in_flight += 1
        tokens = len(decoding) + sum(counts.values())
        self._in_flight.append(_Flight(step.number, runs, decoding, tokens))
        return step

    def update(self, result: StepResult) -> list[Progress]:
        """Take in the oldest step's result. Tokens of rows that have ended since are dropped."""
        oldest = self._in_flight[0].number if self._in_flight else None
        if (result.epoch, result.number) != (self.epoch, oldest):
            return []
        _, runs, decoding, _ = self._in_flight.popleft()
        self._compilations += result.compilations
        progress = self._take_plain_tokens(decoding, result, runs)
        for run in runs:
            row = run.row
            if self._rows.get(row.id) is row and (news := self._advance(run, result)):
                progress.append(news)
            row.steps_in_flight -= 1
            if not row.steps_in_flight and row in self._draining:
                self._draining.remove(row)
                self._holdings.release(row)
        for row_id, failure in result.compiled.items():
            if row_id in self._compiling and failure:
                self.remove(row_id)
                progress.append(Progress(row_id, 0, error=failure))
            elif row_id in self._compiling:
                self._waiting[row_id] = self._compiling.pop(row_id)
        return progress

    def _sort_out(self, most: int) -> tuple[list[Row], list[Row]]:
        """Up to `most` rows that only need one more token in the same block; and the rest."""
        size, piped = self._limits.block_size, self._limits.stages > 1
        decoding: list[Row] = []
        others: list[Row] = []
        for row in self._running.values():
            length = len(row.tokens) + row.awaited
            is_plain = (
                row.prompt_length <= row.scheduled == length - 1 < row.final_length - 2
                and length % size > 1
                and not (row.drafter or (piped and row.awaited))
            )
            (decoding if is_plain and len(decoding) < most else others).append(row)
        return decoding, others

    def _take_plain_tokens(
        self, decoding: list[Row], result: StepResult, runs: list[_Run]
    ) -> list[Progress]:
        """Rows for which anything else has happened are added to `runs`."""
        progress, running, piped = [], self._running, self._limits.stages > 1
        for row in decoding:
            drawn, tokens = result.tokens.get(row.id), row.tokens
            if not drawn or row.id not in running or drawn[0] in row.admit.end_token_ids:
                runs.append(_Run(row, len(tokens), row.scored, samples=True))
                continue
            details = result.details.get(row.id, ())
            progress.append(Progress(row.id, len(tokens) - row.prompt_length, drawn, None, details))
            tokens += drawn
            row.awaited -= 1
            row.steps_in_flight -= 1
            if piped:
                self._drawn[row.id] = drawn
        return progress

    def _speculating(self) -> bool:
        """Drafts continue a row's very last token, so steps with them go one at a time."""
        rows = self._running.values() if self._limits.lookup else ()
        return any(row.drafted or (row.awaited and row.guesses()) for row in rows)

    def _draft(
        self, counts: dict[int, int], budget: Budget, new_blocks: dict[int, list[int]]
    ) -> dict[int, list[int]]:
        """Guesses for the rows that sample. They take only what is left over."""
        drafts = {}
        for row_id, count in counts.items():
            row = self._running[row_id]
            if row.steps_in_flight or not budget or row.scheduled + count < row.length:
                continue
            guesses = row.guesses()[: min(budget.tokens, budget.logits)]
            blocks = self._holdings.extend(row, row.length + len(guesses))
            if guesses and blocks is not None:
                if blocks:
                    new_blocks[row_id] = new_blocks.get(row_id, []) + blocks
                drafts[row_id], row.drafted = guesses, len(guesses)
                budget.tokens -= len(guesses)
                budget.logits -= len(guesses)
        return drafts

    def _grow(self, row: Row, count: int) -> list[int] | None:
        """Blocks for `count` more tokens, preempting the newest rows. None if `row` has to wait."""
        while (blocks := self._holdings.extend(row, row.scheduled + count)) is None:
            if self._draining:
                return None
            newest = next(reversed(self._running.values()))
            self._leave(newest)
            self._waiting[newest.id] = newest
            self._waiting.move_to_end(newest.id, last=False)
            self._preemptions += 1
            if newest is row:
                return None
        return blocks

    def _admit(self) -> Iterator[Join]:
        """Start waiting rows in order, for as long as a whole history fits.

        A row that waits for another's prefill is passed over, and keeps its claim to a place.
        """
        room = self._limits.max_rows - len(self._running)
        for row in list(islice(self._waiting.values(), room)):
            if self._holdings.awaits_another(row):
                continue
            if row in self._draining or not self._holdings.seat(row):
                return
            self._running[row.id] = self._waiting.pop(row.id)
            request = replace(row.admit.request, output_token_ids=row.tokens[row.prompt_length :])
            scored = row.scored if row.is_scoring else None
            yield Join(row.id, request, row.scheduled, scored, samples=row.admit.max_tokens > 0)

    def _launch(self, row: Row, count: int) -> _Run:
        row.scheduled += count
        at_end = row.scheduled == row.length
        run = _Run(row, row.scheduled, row.scored, at_end and row.length < row.final_length)
        row.scored = max(row.scored, min(row.scheduled + 1, row.prompt_length))
        row.steps_in_flight += 1
        row.awaited += run.samples
        if at_end and row.length == row.final_length:
            self._leave(row)
        return run

    def _advance(self, run: _Run, result: StepResult) -> Progress | None:
        row, drawn = run.row, result.tokens.get(run.row.id, ())
        error, before, ended = result.errors.get(row.id), len(row.tokens), False
        for token in drawn:
            row.tokens.append(token)
            if ended := token in row.admit.end_token_ids or len(row.tokens) == row.final_length:
                error = None
                break
        row.awaited -= run.samples
        accepted = max(len(row.tokens) - before - 1, 0)
        if row.drafter and row.drafted and run.samples:
            row.drafter.learn(row.drafted, accepted)
            self._drafted, self._accepted = self._drafted + row.drafted, self._accepted + accepted
            row.scheduled, row.drafted = row.scheduled + accepted, 0
        self._holdings.remember(row, run.end + accepted)
        if error:
            self._holdings.forget(row)

        prompt_done = run.end >= row.prompt_length
        ended = ended or (prompt_done and not row.admit.max_tokens)
        if error or ended:
            self.remove(row.id)
        scores = result.prompt_logprobs.get(row.id, ())
        if not (drawn or error or ended or scores):
            return None
        index, details = before - row.prompt_length, result.details.get(row.id, ())
        output = row.tokens[before:]
        if output and self._limits.stages > 1 and row.id in self._running:
            self._drawn[row.id] = output
        return Progress(row.id, index, output, error, details, run.scored, scores, prompt_done)

    def _leave(self, row: Row) -> None:
        del self._running[row.id]
        self._left.append(row.id)
        if row.steps_in_flight:
            self._draining.add(row)
        else:
            self._holdings.release(row)
