"""Continuous batching: which rows run how many tokens in the next step. No Ray and no tensors.

A step is planned before earlier ones have returned. That works because shards feed themselves
their own last token: the scheduler only needs to know how many are on their way. The first stage
of a pipeline cannot do that, so there a row waits for its token, and the rows take turns.
"""

from collections import deque
from collections.abc import Set
from dataclasses import replace

from samplepool._integers import ceil_div
from samplepool.cluster.driver.draft_policy import DraftModelLimits, DraftPolicy
from samplepool.cluster.driver.kv_cache import Allocation, KVCacheManager
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.plan import PendingChanges, RowInFlight, StepInFlight, StepPlan
from samplepool.cluster.driver.rows import Row
from samplepool.cluster.driver.speculation import Drafter, PromptLookup
from samplepool.cluster.fair_queue import FairQueue, FlowCounts
from samplepool.cluster.messages import Admit, Load, Progress
from samplepool.workers.messages import MASK_PENDING, DraftOrder, Join, Step, StepResult


class Scheduler:
    """Call `schedule` for each step, and `update` with each step's result, oldest first."""

    def __init__(self, limits: SchedulerLimits, epoch: int = 0) -> None:
        self.epoch = epoch
        self._limits = limits
        self._is_pipeline = limits.stages > 1
        self._kv_cache = KVCacheManager(limits)
        speculation = limits.speculation
        self._lookup = speculation if isinstance(speculation, PromptLookup) else None
        self._draft_policy = (
            DraftPolicy(speculation) if isinstance(speculation, DraftModelLimits) else None
        )
        self._rows: dict[int, Row] = {}  # All that are unfinished.
        self._compiling: dict[int, Row] = {}  # They start to wait once their grammar is ready.
        self._running: dict[int, Row] = {}  # Oldest first, but for those that have overtaken.
        self._running_flows = FlowCounts(limits.max_rows)
        self._waiting = FairQueue[Row](self._running_flows, run=self._running_flows.turn)
        self._lacks_blocks: Row | None = None  # The waiting row that the last plan stopped at.
        self._overtaking: Row | None = None  # Another row has been preempted for it.
        self._leaving: set[Row] = set()  # Out of the batch, with blocks that a step still uses.
        self._replaying: set[int] = set()  # The rows that `Row.replays` holds for.
        self._changes = PendingChanges()
        self._in_flight: deque[StepInFlight] = deque()
        self._next_step_number = 0
        self._preemptions = 0
        self._drafted = 0
        self._accepted = 0
        self._compilations = 0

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
            blocks_in_use=self._kv_cache.blocks.in_use,
            cache_usage=self._kv_cache.usage,
            preemptions=self._preemptions,
            prefix_queries=self._kv_cache.queries,
            prefix_hits=self._kv_cache.hits,
            drafted=self._drafted,
            accepted=self._accepted,
            compilations=self._compilations,
        )

    def has_row(self, row_id: int) -> bool:
        return row_id in self._rows

    def next_waiting(self) -> int | None:
        return self._waiting.first().id if self._waiting else None

    def add(self, admit: Admit) -> None:
        row = Row(admit, Drafter(self._lookup) if self._lookup else None)
        self._rows[row.id] = row
        if row.replays:
            self._replaying.add(row.id)
        if grammar := admit.request.params.structured_outputs:
            self._compiling[row.id] = row
            self._changes.new_grammars[row.id] = grammar
        else:
            self._waiting.append(row, row.flow)

    def remove(self, row_id: int) -> None:
        row = self._rows.pop(row_id, None)
        if row is None:
            return
        self._waiting.discard(row)
        self._compiling.pop(row_id, None)
        self._replaying.discard(row_id)
        if self._draft_policy:
            self._draft_policy.forget(row_id)
        if row_id in self._changes.new_grammars:  # The shards have not heard of it yet.
            del self._changes.new_grammars[row_id]
        elif row.admit.request.params.structured_outputs:
            self._changes.dropped_grammars.append(row_id)
        if row_id in self._running:
            self._leave_batch(row)

    def set_cache_salt(self, salt: bytes) -> None:
        self._kv_cache.set_salt(salt)

    def drop_kv_cache(self) -> None:
        """Every row computes its history again. No step may be in flight."""
        for row in reversed(list(self._running.values())):
            self._send_back(row)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before one in flight returns."""
        drafting = self._rows_for_draft_model()
        if self._must_wait_for_drafts(drafting):
            return None
        self._make_way()
        plan = self._plan_decodes(drafting)
        self._plan_other_running_rows(plan)
        self._plan_waiting_rows(plan)
        # With nothing else to do, an empty step still asks the shards which grammars are ready.
        polls_grammars = not self._in_flight and (
            self._compiling or any(row.is_stalled for row in plan.others)
        )
        if not (plan.decoding or plan.chunks or polls_grammars):
            return None
        self._plan_drafts(plan)
        self._order_model_drafts(plan, drafting)
        return self._launch(plan)

    def update(self, result: StepResult) -> list[Progress]:
        """Take in the oldest step's result. Tokens of rows that have ended since are dropped."""
        oldest = self._in_flight[0].number if self._in_flight else None
        if (result.epoch, result.number) != (self.epoch, oldest):
            return []
        step = self._in_flight.popleft()
        self._compilations += result.compilations
        progress, not_plain = self._update_decodes(step.decoding, result)
        progress += self._update_other_rows(step.others + not_plain, result)
        progress += self._update_grammars(result)
        for row_id, experts in result.routed_experts.items():
            if row := self._rows.get(row_id):
                row.note_experts(experts.position + len(experts.ids))
        return progress

    # Planning a step.

    @property
    def _has_drafts(self) -> bool:
        return bool(self._lookup or self._replaying)

    def _rows_for_draft_model(self) -> Set[int]:
        if not self._draft_policy:
            return frozenset()
        return self._draft_policy.choose_rows(self._running.values(), self._next_step_number)

    def _must_wait_for_drafts(self, drafting: Set[int]) -> bool:
        """Drafts continue a row's very last token, so steps that have them go one at a time."""
        if any(self._running[row_id].steps_in_flight for row_id in drafting):
            return True
        if self._in_flight and self._in_flight[-1].has_model_drafts:
            return True
        if not (self._has_drafts and self._in_flight) or self._is_pipeline:
            return False
        return any(
            row.drafts_in_flight or (row.tokens_in_flight and row.propose_drafts())
            for row in self._running.values()
        )

    def _make_way(self) -> None:
        """If the next row has no room, preempt one of a flow that holds more than its share."""
        is_full = len(self._running) >= min(self._limits.max_rows, self._limits.max_tokens)
        if not (self._waiting and (is_full or self._lacks_blocks)):
            return
        first = self._waiting.first()
        if not (is_full or first is self._lacks_blocks):
            return
        if flow := self._running_flows.yields_to(first.flow):
            self._preempt(next(row for row in reversed(self._running.values()) if row.flow == flow))
            self._overtaking = first

    def _plan_decodes(self, drafting: Set[int]) -> StepPlan:
        """Begin with the rows that need one more token and nothing else. See `StepPlan`."""
        limits = self._limits
        block_size = limits.block_size
        is_pipeline = self._is_pipeline
        # In a pipeline each stage works on another share of the rows.
        max_rows = ceil_div(min(len(self._rows), limits.max_rows), limits.stages)
        max_decodes = min(max_rows, limits.max_tokens)
        decoding: list[Row] = []
        others: list[Row] = []
        for row in self._running.values():
            length = len(row.tokens) + row.tokens_in_flight
            is_plain = (
                # It is past its prompt, one token behind, and not about to end.
                row.prompt_length <= row.scheduled == length - 1 < row.final_length - 2
                and length % block_size > 1  # It neither fills a block nor starts one.
                and not row.drafter
                and row.id not in drafting
                and len(row.tokens) >= row.given_length
                and not row.is_stalled
                and not (is_pipeline and row.tokens_in_flight)
            )
            if is_plain and len(decoding) < max_decodes:
                decoding.append(row)
            else:
                others.append(row)
        return StepPlan(
            decoding=decoding,
            others=others,
            rows_left=max_rows - len(decoding),
            tokens_left=limits.max_tokens - len(decoding),
            logits_left=limits.max_logits - len(decoding),
        )

    def _plan_other_running_rows(self, plan: StepPlan) -> None:
        """Oldest first, each gets a chunk of what is left, and the blocks for that."""
        preemptions_before = self._preemptions
        for row in plan.others:
            if row.has_grammar and row.sits_out:
                continue
            if self._is_pipeline and (row.tokens_in_flight or plan.rows_left <= 0):
                continue
            # An older row may have preempted this one just now.
            count = plan.chunk_for(row) if row.id in self._running else 0
            count = self._kv_cache.fit_chunk(row, count)
            gained = self._extend_or_preempt(plan, row, count) if count else None
            if gained is None:
                plan.is_starved = True
            else:
                plan.add_chunk(row, count, gained)
        if self._preemptions > preemptions_before:
            plan.decoding = [row for row in plan.decoding if row.id in self._running]

    def _plan_waiting_rows(self, plan: StepPlan) -> None:
        """Start waiting rows in order, for as long as there are blocks for a whole history."""
        self._lacks_blocks = None
        if plan.is_starved:
            return
        passed: list[Row] = []  # Later rows may pass these, but they keep their claim to a place.
        while self._waiting and plan.has_budget and plan.rows_left > 0:
            if len(self._running) + len(passed) >= self._limits.max_rows:
                break
            row = self._waiting.first()
            if self._kv_cache.is_prefix_pending(row):
                self._waiting.discard(row)
                passed.append(row)
            elif row not in self._leaving and (held := self._kv_cache.allocate(row)):
                self._waiting.take(row)
                self._start_row(plan, row, held)
            else:
                self._lacks_blocks = None if self._leaving else row  # Their blocks may be enough.
                break
            self._running_flows.add(row.flow)
        for row in reversed(passed):
            self._running_flows.remove(row.flow)
            self._waiting.put_first(row, row.flow)

    def _start_row(self, plan: StepPlan, row: Row, held: Allocation) -> None:
        if row is self._overtaking:  # As the newest, it would be the first to lose its blocks.
            self._running = {row.id: row, **self._running}
            self._overtaking = None
        else:
            self._running[row.id] = row
        plan.joined.append(_join_message(row))
        plan.add_allocation(row, held)
        count = self._kv_cache.fit_chunk(row, plan.chunk_for(row))
        gained = self._kv_cache.extend(row, row.scheduled + count)
        assert gained, "a row starts with a block for its next token"
        plan.add_chunk(row, count, gained)

    def _plan_drafts(self, plan: StepPlan) -> None:
        """Drafts for the rows that sample. They take only what is left, and preempt nobody."""
        if not self._has_drafts:
            return
        for row_id, count in plan.chunks.items():
            row = self._running[row_id]
            if row.steps_in_flight or not plan.has_budget or row.scheduled + count < row.length:
                continue
            drafts = row.propose_drafts()[: min(plan.tokens_left, plan.logits_left)]
            if drafts and (gained := self._kv_cache.extend_for_drafts(row, len(drafts))):
                row.drafts_in_flight = len(drafts)
                plan.add_drafts(row, drafts, gained)

    def _order_model_drafts(self, plan: StepPlan, drafting: Set[int]) -> None:
        """Make room for the drafts that the shards will propose. They too preempt nobody."""
        if not (drafting and self._draft_policy):
            return
        planned = [self._running[row_id] for row_id in plan.chunks if row_id in drafting]
        rows = [row for row in planned if row.scheduled + plan.chunks[row.id] == row.length]
        step_tokens = self._limits.max_tokens - plan.tokens_left
        budget = min(plan.tokens_left, plan.logits_left)
        most = {}
        for row in rows:
            count = min(self._draft_policy.share(row, len(rows), step_tokens), budget // len(rows))
            if count > 0 and (gained := self._kv_cache.extend_for_drafts(row, count)):
                most[row.id] = row.drafts_in_flight = count
                plan.reserve_drafts(row, count, gained)
        if most:
            plan.draft_order = DraftOrder(most, self._draft_policy.least_odds(len(most)))

    def _launch(self, plan: StepPlan) -> Step:
        """Write the plan as a message, and count its work as in flight."""
        # Shards run one token of any row that is not listed, so those that sit out get a 0.
        chunks = {row.id: 0 for row in plan.others if row.id in self._running} | plan.chunks
        step = Step(
            epoch=self.epoch,
            number=self._next_step_number,
            left=self._changes.left,
            joined=plan.joined,
            new_blocks=plan.new_blocks,
            new_window_blocks=plan.new_window_blocks,
            new_states=plan.new_states,
            chunks={row_id: count for row_id, count in chunks.items() if count != 1},
            drafts=plan.drafts,
            draft_order=plan.draft_order,
            new_grammars=self._changes.new_grammars,
            dropped_grammars=self._changes.dropped_grammars,
            retried=self._changes.retried,
            rewound=self._changes.rewound,
            drawn=self._changes.drawn,
        )
        self._next_step_number += 1
        self._changes = PendingChanges()

        for row in plan.decoding:
            row.scheduled += 1
            row.tokens_in_flight += 1
            row.steps_in_flight += 1
        others = [self._launch_row(row_id, count) for row_id, count in plan.chunks.items()]
        tokens = len(plan.decoding) + sum(plan.chunks.values())
        self._in_flight.append(
            StepInFlight(
                number=step.number,
                decoding=plan.decoding,
                others=others,
                tokens=tokens,
                has_model_drafts=plan.draft_order is not None,
            )
        )
        return step

    def _launch_row(self, row_id: int, count: int) -> RowInFlight:
        row = self._running[row_id]
        row.scheduled += count
        reaches_end = row.scheduled == row.length
        samples = reaches_end and row.length < row.final_length
        part = RowInFlight(row=row, end=row.scheduled, score_from=row.score_from, samples=samples)
        row.score_from = max(row.score_from, min(row.scheduled + 1, row.prompt_length))
        row.steps_in_flight += 1
        if samples:
            row.tokens_in_flight += 1
        may_stall = samples and row.has_grammar
        if reaches_end and row.length == row.final_length and not may_stall:  # Its last step.
            self._leave_batch(row)
        return part

    def _extend_or_preempt(self, plan: StepPlan, row: Row, count: int) -> Allocation | None:
        """Blocks for `count` more tokens, if need be from the newest rows. None if it must wait."""
        while (gained := self._kv_cache.extend(row, row.scheduled + count)) is None:
            if self._leaving:  # Blocks are about to come free.
                return None
            is_under_way = self._in_flight or plan.decoding or plan.chunks
            if is_under_way and self._kv_cache.frees_window_soon(row, self._running.values()):
                return None
            newest = next(reversed(self._running.values()))
            self._preempt(newest)
            if newest is row:
                return None
        return gained

    def _preempt(self, row: Row) -> None:
        self._send_back(row)
        self._preemptions += 1

    def _send_back(self, row: Row) -> None:
        self._leave_batch(row)
        self._waiting.put_first(row, row.flow)

    def _leave_batch(self, row: Row) -> None:
        del self._running[row.id]
        self._running_flows.remove(row.flow)
        row.is_stalled = False
        self._changes.left.append(row.id)
        if row.steps_in_flight:
            self._leaving.add(row)
        else:
            self._kv_cache.free(row)

    # Taking in a step's result.

    def _update_decodes(
        self, rows: list[Row], result: StepResult
    ) -> tuple[list[Progress], list[RowInFlight]]:
        """The progress of the rows that simply got a token, and the rows that did not."""
        progress = []
        not_plain = []
        running = self._running
        for row in rows:
            drawn = result.tokens.get(row.id)
            length = len(row.tokens)
            if not drawn or row.id not in running or drawn[0] in row.admit.end_token_ids:
                part = RowInFlight(row=row, end=length, score_from=row.score_from, samples=True)
                not_plain.append(part)
                continue
            details = result.details.get(row.id, ())
            progress.append(Progress(row.id, length - row.prompt_length, drawn, details=details))
            row.tokens += drawn
            row.tokens_in_flight -= 1
            row.steps_in_flight -= 1
            if self._is_pipeline:
                self._changes.drawn[row.id] = drawn
        return progress, not_plain

    def _update_other_rows(self, parts: list[RowInFlight], result: StepResult) -> list[Progress]:
        progress = []
        for part in parts:
            row = part.row
            is_unfinished = self._rows.get(row.id) is row
            if is_unfinished and (news := self._update_row(part, result)):
                progress.append(news)
            row.steps_in_flight -= 1
            if not row.steps_in_flight and row in self._leaving:
                self._leaving.remove(row)
                self._kv_cache.free(row)
        return progress

    def _update_row(self, part: RowInFlight, result: StepResult) -> Progress | None:
        row = part.row
        length_before = len(row.tokens)
        has_ended = row.append_until_end(result.tokens.get(row.id, ()))
        new_tokens = row.tokens[length_before:]
        # An error can only be about a later draft if the row has ended before it.
        error = None if has_ended else result.errors.get(row.id)
        if error == MASK_PENDING:
            error = None
            # If the mask was for a draft, the row goes on from the tokens before that.
            row.is_stalled = not new_tokens and row.id in self._running
        accepted = max(len(new_tokens) - 1, 0)  # All but the last new token were drafts.
        if self._draft_policy and (drafted := result.drafted.get(row.id)):
            self._draft_policy.learn(row.id, drafted, accepted, result.number)
            self._drafted += drafted
            self._accepted += accepted
        kept = 0
        if part.samples:
            row.tokens_in_flight -= 1
            kept = self._settle_drafts(row, accepted, were_given=length_before < row.given_length)
        if not row.replays:
            self._replaying.discard(row.id)
        # A row that drew nothing runs its last token again, and none of those planned after it.
        computed = len(row.tokens) - 1 if part.samples and not new_tokens else part.end + kept
        self._kv_cache.advance(row, computed)
        if error:  # Its keys and values may hold NaN.
            self._kv_cache.uncache(row)

        prompt_done = part.end >= row.prompt_length
        if prompt_done and not row.admit.max_tokens:  # It only scores its prompt.
            has_ended = True
        if error or has_ended:
            self.remove(row.id)
        prompt_logprobs = result.prompt_logprobs.get(row.id, ())
        if not (new_tokens or error or has_ended or prompt_logprobs):
            return None
        if new_tokens and self._is_pipeline and row.id in self._running:
            self._changes.drawn[row.id] = new_tokens
        return Progress(
            row=row.id,
            index=length_before - row.prompt_length,
            token_ids=new_tokens,
            error=error,
            details=result.details.get(row.id, ()),
            prompt_index=part.score_from,
            prompt_logprobs=prompt_logprobs,
            prompt_done=prompt_done,
        )

    def _settle_drafts(self, row: Row, accepted: int, were_given: bool) -> int:
        """Returns how many of the accepted drafts are in the cache, and need not run again."""
        if not row.drafts_in_flight:
            return 0
        if row.drafter and not were_given:
            row.drafter.learn(row.drafts_in_flight, accepted)
            self._drafted += row.drafts_in_flight
            self._accepted += accepted
        kept = accepted
        if self._kv_cache.states and accepted < row.drafts_in_flight:
            # There is only the state before all drafts, and the one after them.
            self._rewind_state(row, row.scheduled)
            kept = 0
        row.scheduled += kept
        row.drafts_in_flight = 0
        return kept

    def _rewind_state(self, row: Row, length: int) -> None:
        if not self._kv_cache.states:
            return
        self._kv_cache.states.rewind(row, length)
        if row.id in self._running:
            self._changes.rewound[row.id] = length

    def _update_grammars(self, result: StepResult) -> list[Progress]:
        """Rows whose grammar is ready start to wait. Returns the errors of unusable ones."""
        errors = []
        ready_masks = []
        for row_id, failure in result.compiled_grammars.items():
            if row_id not in self._compiling:
                ready_masks.append(row_id)
                continue
            if failure:
                self.remove(row_id)
                errors.append(Progress(row=row_id, index=0, error=failure))
            else:
                row = self._compiling.pop(row_id)
                self._waiting.append(row, row.flow)
        if ready_masks:
            self._retry_stalled(ready_masks)
        return errors

    def _retry_stalled(self, ready: list[int]) -> None:
        """Let rows whose late mask has been made run their last token again, the oldest first.

        A row with a slow grammar runs each token at least twice. So that such rows cannot make
        every step long, they take turns, and no more of them run than there are other rows.
        Shards go on reporting that a mask is ready, so its row can wait for a later call.
        """
        slow = [row for row in self._running.values() if row.has_slow_masks]
        others = len(self._running) - len(slow)
        turns = others - sum(not row.is_stalled for row in slow)
        for row_id in ready:
            row = self._running.get(row_id)
            if not (row and row.is_stalled and not row.steps_in_flight):
                continue
            if row.has_slow_masks and others:
                if turns <= 0:
                    continue
                turns -= 1
            row.is_stalled = False
            row.retried_at = len(row.tokens)
            row.scheduled = len(row.tokens) - 1
            self._changes.retried.append(row_id)
            self._rewind_state(row, len(row.tokens))  # The steps that were planned ahead ran none.


def _join_message(row: Row) -> Join:
    return Join(
        row=row.id,
        request=replace(row.admit.request, output_token_ids=row.tokens[row.prompt_length :]),
        computed=row.scheduled,
        score_from=row.score_from if row.is_scoring else None,
        samples=row.admit.max_tokens > 0,
        adapter=row.admit.adapter,
    )
