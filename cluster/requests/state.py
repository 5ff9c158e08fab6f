"""A request's state. Its front end holds it, and it is all that is needed to go on elsewhere."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from samplepool.cluster.answers.reader import AnswerReader
from samplepool.cluster.errors import PoolError, TenantBusyError
from samplepool.cluster.limits import expected_memory, values_in_bytes
from samplepool.cluster.messages import Admit, Flow, Progress
from samplepool.cluster.model.served import Provenance
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import (
    CompletionOutput,
    RequestError,
    RequestMetrics,
    RequestOutput,
    TokenLogprobs,
)
from samplepool.cluster.requests.details import DetailBuffer, token_logprobs
from samplepool.cluster.requests.given import GivenOutput
from samplepool.cluster.requests.repetition import RepetitionDetector
from samplepool.cluster.requests.routed_experts import ExpertBuffer, RoutingShape
from samplepool.cluster.requests.stops import StoppingDetokenizer, StopStrings
from samplepool.cluster.requests.text import Detokenizer, PromptEnd, prompt_end
from samplepool.cluster.tally import TenantUsage
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import RepetitionDetectionParams, SamplingParams
from samplepool.workers.messages import RoutedExperts

Delivery = RequestOutput | PoolError  # The error is a connected pool's refusal of the request.
Listener = Callable[[Delivery], object]  # It runs on a replica's thread, and must not block.
Kinds = frozenset[str] | None  # The device kinds that a request may run on, or None for any.


class ResumePoint(NamedTuple):
    """How far a choice has got. See `Admit`."""

    token_ids: list[int]
    score_from: int | None
    experts_from: int | None


class Tenant(NamedTuple):
    """Whose API key a request came with."""

    name: str
    max_calls: int | None = None  # The most that it may have under way in the whole pool.

    def refusal(self) -> TenantBusyError:
        limit = f"its max_concurrent_requests is {self.max_calls}"
        return TenantBusyError(f"the tenant {self.name!r} has too many requests under way: {limit}")


def new_call() -> int:
    """A number for the requests of one call, which differs from those of any other process."""
    return 1 + secrets.randbits(62)


@dataclass(eq=False, kw_only=True)
class RequestState:
    """An admitted request. `Admission` makes it, and the engine changes it under its lock."""

    request_id: str
    prompt: str | None = None
    prompt_token_ids: list[int]
    params: SamplingParams
    shard_params: SamplingParams | None = None  # `params` for shards, which do not tokenize.
    seed: int
    max_tokens: int
    asked_tokens: int = 0  # `max_tokens` before an output to score or verify set it to its length.
    end_token_ids: frozenset[int] = frozenset()
    given: GivenOutput | None = None
    routing_shape: RoutingShape | None = None  # Only if it returns its routed experts.
    expert_values: int = 0  # The memory that those are expected to take, as limits.py counts it.
    tokenizer: Tokenizer | None = None
    continues_prompt: bool = True  # False for a chat's new message, which is a text of its own.
    fingerprint: str = ""
    fingerprint_by_kind: Mapping[str, str] | None = None  # Only in a mixed pool.
    # The weights that it would get if it began now. Once it has results, the newest that made any.
    weights: Provenance | None = None
    required_digest: str | None = None  # It has named its weights, and fails without them.
    listener: Listener = field(init=False)
    streaming: bool = False  # Whether the listener gets each token, or only the end.
    error: RequestError | None = None
    # For fair turns. By default they are the client that submits it, and that call of `submit`.
    caller: str = ""
    call: int = 0
    tenant: Tenant | None = None  # It takes the caller's place, and has a prefix cache of its own.

    arrival_time: float = 0.0  # Unix time.
    arrived: float = 0.0  # This and the later moments are by time.perf_counter().
    first_token_at: float | None = None
    finished_at: float | None = None
    queue_time: float | None = None  # Seconds from its arrival to its first step.

    def __post_init__(self) -> None:
        # These two are made here, since the engine's lock is not held yet.
        is_scored = self.given and self.given.purpose == "score"
        self.stops = StopStrings(self.params.stop) if self.params.stop and not is_scored else None
        self.repetition_detection = None if is_scored else self.params.repetition_detection
        self.prompt_end = PromptEnd()
        if self.tokenizer:
            continued = self.prompt_token_ids if self.continues_prompt else ()
            self.prompt_end = prompt_end(self.tokenizer.pieces, continued, self.params)
        self.prompt_digest = b""  # For the ids of tool calls.
        if self.params.answer_format and self.params.answer_format.tools:
            self.prompt_digest = hashlib.sha256(repr(self.prompt_token_ids).encode()).digest()
        self.num_cached_tokens = 0
        self.replica: int | None = None  # Where a choice of it last started.
        self.migrations = 0  # Times that a choice has had to start again elsewhere.
        self.held_values = 0  # Logprobs and the like, which wait for the request's end.
        self.has_begun = False  # Whether a replica has been given any of its choices.
        self.digests: set[str] = set()  # Of the weights that have made its results.
        self.choices = self._make_choices()
        self.unfinished = len(self.choices)
        self.unstarted = len(self.choices)  # Those that have yet to join a batch.
        self.kinds: Kinds = frozenset(self.fingerprint_by_kind or ()) or None
        self.is_pinned = False
        # The first choice scores the prompt for all. This is None again once it has been reported.
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        if self.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
        self._metrics: RequestMetrics | None = None

    def _make_choices(self) -> list["Choice"]:
        if self.given and self.given.choice is not None:
            return [Choice(self, self.given.choice)]
        return [Choice(self, index) for index in range(self.params.n)]

    @cached_property
    def flow(self) -> Flow:
        caller = f"tenant {self.tenant.name}" if self.tenant else self.caller
        return Flow(self.params.priority, caller, self.call)

    @property
    def cache_salt(self) -> bytes:
        """Cached blocks are good for one adapter, and shared only within a tenant and a salt."""
        adapter = self.weights.digest if self.weights and self.params.lora else ""
        if self.params.cache_salt is None and self.tenant is None:
            return adapter.encode()
        parts = adapter, self.tenant and self.tenant.name, self.params.cache_salt
        return hashlib.sha256(ascii(parts).encode()).digest()

    @property
    def generated_tokens(self) -> int:
        return sum(choice.length for choice in self.choices)

    @property
    def expected_memory(self) -> int:
        """All that it is expected to hold when it ends, in values."""
        values = expected_memory(self.params, len(self.prompt_token_ids), self.max_tokens)
        return values + self.expert_values

    def refuse_output_past_its_end(self) -> None:
        """Raise InvalidParameterError if the output to go on from stops before its last token."""
        if not (self.given and self.given.purpose == "continue"):
            return
        trial = Choice(self, 0)
        trial.extend(self.given.token_ids[len(trial.token_ids) : -1])
        if trial.finish_reason:
            problem = f"goes on past a stop, which is at index {len(trial.token_ids) - 1}"
            raise InvalidParameterError("output_token_ids", problem)

    def pin(self, kind: str) -> None:
        """Logits differ between device kinds, so a request stays on the one where it began."""
        if self.fingerprint_by_kind and not self.is_pinned:
            self.is_pinned = True
            self.kinds = frozenset([kind])
            self.fingerprint = self.fingerprint_by_kind[kind]
            self.params = self.params._replace(device_kind=kind)

    def unpin_if_unstarted(self) -> None:
        """A request that has produced nothing yet may begin again on any kind."""
        has_no_output = len(self.choices) == 1 and not self.choices[0].token_ids
        if self.fingerprint_by_kind and has_no_output and self.params.prompt_logprobs is None:
            self.is_pinned = False
            self.kinds = frozenset(self.fingerprint_by_kind)

    def accept_prompt_logprobs(self, progress: Progress) -> None:
        known = self.prompt_logprobs
        for index, logprobs in enumerate(progress.prompt_logprobs, progress.prompt_index):
            if known is not None and index == len(known):
                known.append(token_logprobs(self.prompt_token_ids[index], logprobs, self.tokenizer))

    def usage(self) -> TenantUsage | None:
        """What it adds to its tenant's metrics, once it has ended."""
        if self.tenant is None:
            return None
        return TenantUsage(
            tenant=self.tenant.name,
            prompt_tokens=0 if self.queue_time is None else len(self.prompt_token_ids),
            cached_tokens=self.num_cached_tokens,
            generated_tokens=self.generated_tokens,
        )

    def deliver(self, changed: list["Choice"]) -> None:
        """A stream's listener hears of each change, and others only of the end."""
        if self.streaming:
            self.listener(self.take_output(changed))
        elif not self.unfinished:
            self.listener(self.take_output(self.choices))

    def take_output(self, choices: list["Choice"]) -> RequestOutput:
        """What these choices have produced since they were last reported."""
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=[choice.take_output() for choice in choices],
            finished=not self.unfinished,
            params=self.params,
            seed=self.seed,
            system_fingerprint=self._stamped_fingerprint(),
            metrics=self._current_metrics(),
            error=self.error,
            prompt_logprobs=self._take_prompt_logprobs(),
            num_cached_tokens=self.num_cached_tokens,
            weight_version=self.weights.weight_version if self.weights else None,
            lora_version=self.weights.lora_version if self.weights else None,
        )

    def _stamped_fingerprint(self) -> str:
        """One that several weights have made must not pass for a result of the last ones."""
        fingerprint = self.weights.stamp(self.fingerprint) if self.weights else self.fingerprint
        return f"{fingerprint}-mixed" if len(self.digests) > 1 else fingerprint

    def _current_metrics(self) -> RequestMetrics:
        # After the first token only a move or the end changes them, so a stream's chunks share.
        if self._metrics and self.unfinished:
            return self._metrics
        metrics = RequestMetrics(
            arrival_time=self.arrival_time,
            queue_time=self.queue_time,
            time_to_first_token=self._since_arrival(self.first_token_at),
            latency=self._since_arrival(self.finished_at),
            replica=self.replica,
            migrations=self.migrations,
        )
        if self.first_token_at:
            self._metrics = metrics
        return metrics

    def _since_arrival(self, moment: float | None) -> float | None:
        return None if moment is None else moment - self.arrived

    def _take_prompt_logprobs(self) -> list[TokenLogprobs | None] | None:
        """They are reported once, when they are complete."""
        logprobs = self.prompt_logprobs
        if logprobs is None or len(logprobs) < len(self.prompt_token_ids):
            return None
        self.prompt_logprobs = None
        return logprobs


class Choice:
    """One of a request's `n` outputs. On a replica it is a row of the batch."""

    lacks_history = False  # Only a choice whose tokens go to another process can.

    def __init__(self, request: RequestState, index: int) -> None:
        self.request = request
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.row = -1
        self.epoch: int | None = None
        self._has_started = False
        self.sent_at = 0.0
        self.first_token_at = 0.0
        self.last_token_at = 0.0
        self._reported_tokens = 0
        self._unreported_text: list[str] = []
        self._details = DetailBuffer(request.params, request.tokenizer)
        self._experts: ExpertBuffer | None = None
        if shape := request.routing_shape:
            self._experts = ExpertBuffer(shape, request.params.routed_experts_prompt_start)
        # Once it has started, and if the model has a tokenizer, it has one of these two.
        self._detokenizer: Detokenizer | None = None
        self._stopper: StoppingDetokenizer | None = None
        self._reader: AnswerReader | None = None  # It takes the text, if the answer has parts.
        self._repetitions: RepetitionDetector | None = None  # Only from its first token to its end.
        self.made_by: Provenance | None = None  # The weights of its latest progress.
        self._weight_versions: list[tuple[int, str | None]] = []
        given = request.given
        self._is_scored = bool(given and given.purpose == "score")
        self._expected = given.token_ids if given and given.purpose == "verify" else ()
        if given:
            self.extend(given.token_ids[: given.in_history])

    @property
    def length(self) -> int:
        """Of its output."""
        return len(self.token_ids)

    def recall(self) -> None:
        """Ask for the history that it lacks."""

    def resume_point(self) -> ResumePoint:
        score_from = None
        if self is self.request.choices[0] and self.request.prompt_logprobs:
            score_from = len(self.request.prompt_logprobs)
        experts_from = self._experts.end if self._experts else None
        return ResumePoint(list(self.token_ids), score_from, experts_from)

    def extend(self, token_ids: Iterable[int]) -> None:
        """Add tokens that came with the request, up to one that ends the choice."""
        self._start_text()
        for token_id in token_ids:
            if not self.finish_reason:
                self._append(token_id)

    def note_start(self, replica: int) -> None:
        """It has joined that replica's batch, for the first time since it was sent there."""
        self.request.replica = replica
        self.request.migrations += self._has_started
        self.request.unstarted -= not self._has_started
        self.request._metrics = None
        self._has_started = True

    def note_weights(self, weights: Provenance, is_current: bool) -> None:
        """These have made its next progress. Another replica may have switched from them."""
        request = self.request
        self._start_text()
        before = self.made_by
        self.made_by = weights
        if weights == before:
            return
        if is_current or not request.digests:
            request.weights = weights
        request.digests.add(weights.digest)
        first = len(self.token_ids)
        if request.given and request.given.purpose == "continue":
            first = max(first, len(request.given.token_ids))
        # A new list, since a stream's earlier chunks have the old one.
        earlier = [entry for entry in self._weight_versions if entry[0] < first]
        self._weight_versions = [*earlier, (first, weights.weight_version)]

    def start_on(self, row: int, epoch: int) -> Admit:
        """The command that hands it to a driver. From here on only tokens of this epoch count."""
        request = self.request
        self.row = row
        self.epoch = epoch
        request.has_begun = True
        self._start_text()
        point = self.resume_point()
        given = request.given.token_ids if request.given else ()
        adapter = request.weights if request.params.lora else None
        return Admit(
            row=row,
            request=SamplingRequest(
                params=request.shard_params or request.params,
                prompt_token_ids=request.prompt_token_ids,
                output_token_ids=point.token_ids,
                choice=self.index,
                forced_token_ids=() if self._expected else given,
            ),
            max_tokens=request.max_tokens,
            end_token_ids=request.end_token_ids,
            score_from=point.score_from,
            experts_from=point.experts_from,
            given_token_ids=given,
            adapter=adapter.adapter_slot if adapter else 0,
            cache_salt=request.cache_salt,
            flow=request.flow,
        )

    def accept(self, epoch: int, progress: Progress) -> int:
        """Take the tokens that come next, and count them. A stale or repeated one does nothing."""
        if epoch != self.epoch or self.finish_reason:
            return 0
        length_before = len(self.token_ids)
        if progress.prompt_logprobs:
            self.request.accept_prompt_logprobs(progress)
        for offset, token_id in enumerate(progress.token_ids):
            if progress.index + offset == len(self.token_ids) and not self.finish_reason:
                if progress.details:
                    self._details.add(token_id, progress.details[offset])
                self._append(token_id)
        if not self.request.max_tokens and progress.prompt_done and not progress.error:
            self.finish("length")
        return len(self.token_ids) - length_before

    def accept_experts(self, reported: RoutedExperts) -> None:
        """Call it after `accept`, since only a token that has led to the next one counts."""
        request = self.request
        settled = len(request.prompt_token_ids) + len(self.token_ids)
        if request.max_tokens:
            settled -= 1
        if self._experts:
            request.held_values += values_in_bytes(self._experts.add(reported, settled))

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self._detokenizer:
            self._add_text(self._detokenizer.flush(), tokens=0)
        elif self._stopper:
            self._add_text(self._stopper.flush(self._may_stop()), tokens=0)
            # The flushed text may have completed a stop string.
            if self._stopper.matched and reason != "error":
                reason = "stop"
                stop_reason = self._stopper.matched
        if self._reader:
            self._reader.finish()
        self.finish_reason = reason
        self.stop_reason = stop_reason
        self._repetitions = None

    def fail(self, error: RequestError) -> None:
        """The other choices go on, since where they had got to would depend on the schedule."""
        # The request shows the error of its lowest choice, whichever of them failed first.
        lower_choices = [other for other in self.request.choices if other.index < self.index]
        if not any(other.finish_reason == "error" for other in lower_choices):
            self.request.error = error
        self.finish("error")

    def take_output(self) -> CompletionOutput:
        output = CompletionOutput(
            index=self.index,
            text="".join(self._unreported_text),
            token_ids=self.token_ids[self._reported_tokens :],
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            weight_versions=self._weight_versions,
            routed_experts=self._experts.take() if self._experts and self.finish_reason else None,
            **self._details.take(),
        )
        self._unreported_text = []
        self._reported_tokens = len(self.token_ids)
        return self._with_parts(output, self._reader) if self._reader else output

    def _with_parts(self, output: CompletionOutput, reader: AnswerReader) -> CompletionOutput:
        has_called = self.finish_reason == "stop" and reader.call_count
        return replace(
            output,
            **reader.take()._asdict(),
            num_reasoning_tokens=reader.reasoning_tokens,
            finish_reason="tool_calls" if has_called else self.finish_reason,
        )

    def _add_text(self, text: str, tokens: int = 1) -> None:
        if self._reader:
            self._reader.add(text, tokens)
        else:
            self._unreported_text.append(text)

    def _start_text(self) -> None:
        request = self.request
        tokenizer = request.tokenizer
        if tokenizer is None or self._detokenizer or self._stopper:
            return
        params = request.params
        after = request.prompt_end
        pieces = tokenizer.pieces
        if params.answer_format:
            identity = b"%b %d %d" % (request.prompt_digest, request.seed % 2**64, self.index)
            self._reader = AnswerReader(tokenizer.formats, params.answer_format, identity)
            pieces = tokenizer.pieces_with_markers
        if request.stops:
            self._stopper = StoppingDetokenizer(pieces, params, request.stops, after)
        else:
            self._detokenizer = Detokenizer(pieces, params.skip_special_tokens, after)

    def _may_stop(self) -> bool:
        return len(self.token_ids) > self.request.params.min_tokens

    def _append(self, token_id: int) -> None:
        request = self.request
        params = request.params
        self.token_ids.append(token_id)
        is_end_token = token_id in request.end_token_ids
        has_stopped = is_end_token
        reader = self._reader
        shows_end = params.include_stop_str_in_output and not (reader and reader.is_in_call)
        if not is_end_token or shows_end:
            if self._detokenizer:
                self._add_text(self._detokenizer.add(token_id))
            elif self._stopper:
                self._add_text(self._stopper.add(token_id, self._may_stop()))
                has_stopped = is_end_token or self._stopper.matched is not None
        if has_stopped or (reader and reader.has_one_call_too_many and not self._is_scored):
            self.finish("stop", token_id if token_id in params.stop_token_ids else None)
        elif request.repetition_detection and self._repeats(request.repetition_detection, token_id):
            self.finish("repetition", "repetition_detected")
        elif len(self.token_ids) == request.max_tokens:
            self.finish("length")
        elif self._expected and token_id != self._expected[len(self.token_ids) - 1]:
            self.finish("abort")

    def _repeats(self, detection: RepetitionDetectionParams, token_id: int) -> bool:
        """As in vLLM, a loop counts from `min_tokens` on, but not at the request's limit."""
        request = self.request
        self._repetitions = self._repetitions or RepetitionDetector(detection)
        is_loop = self._repetitions.add(token_id)
        limit = request.asked_tokens or request.max_tokens
        return is_loop and request.params.min_tokens <= len(self.token_ids) < limit
