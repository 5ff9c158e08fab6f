"""A request's record. It lives in the pool and is all that is needed to go on somewhere else."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from samplepool.cluster.errors import PoolError
from samplepool.cluster.messages import Admit, Progress
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import (
    CompletionOutput,
    RequestError,
    RequestMetrics,
    RequestOutput,
    TokenLogprobs,
)
from samplepool.cluster.requests.details import DetailLog, by_token
from samplepool.cluster.requests.text import Detokenizer, StopMatcher
from samplepool.sampling.batch import SamplingRequest
from samplepool.sampling.params import SamplingParams

Listener = Callable[[RequestOutput | PoolError], object]  # The error is a remote pool's refusal.
Kinds = frozenset[str] | None  # The device kinds that will do, or None for any.


@dataclass(eq=False)
class Record:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int
    end_token_ids: frozenset[int]
    tokenizer: Tokenizer | None
    fingerprint: str
    arrived: float  # This and the other times are time.perf_counter()'s.
    worker_params: SamplingParams | None = None  # `params` for shards, which do not tokenize.
    offers: Mapping[str, str] | None = None  # In a mixed pool, each allowed kind's fingerprint.
    listener: Listener = field(init=False)
    streaming: bool = False
    queue_time: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None
    error: RequestError | None = None

    def __post_init__(self) -> None:
        self.arrival_time = time.time() - (time.perf_counter() - self.arrived)
        self.kinds: Kinds = frozenset(self.offers) if self.offers else None
        self.bound = False
        self._metrics: RequestMetrics | None = None
        self.choices = [Choice(self, index) for index in range(self.params.n)]
        self.unfinished = len(self.choices)
        # The first choice scores the prompt for all. This is None once it has been reported.
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        if self.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]

    def bind(self, kind: str) -> None:
        """Logits differ between kinds, so all of a request runs on the one where it begins."""
        if self.offers and not self.bound:
            self.bound, self.kinds, self.fingerprint = True, frozenset([kind]), self.offers[kind]
            self.params = self.params._replace(device_kind=kind)

    def unbind(self) -> None:
        """A request that has produced nothing yet may begin again on any kind."""
        silent = len(self.choices) == 1 and not self.choices[0].token_ids
        if self.offers and silent and self.params.prompt_logprobs is None:
            self.bound, self.kinds = False, frozenset(self.offers)

    def accept_scores(self, progress: Progress) -> None:
        scores, prompt = self.prompt_logprobs, self.prompt_token_ids
        for index, logprobs in enumerate(progress.prompt_logprobs, progress.prompt_index):
            if scores is not None and index == len(scores):
                scores.append(by_token(prompt[index], logprobs, self.tokenizer))

    def output(self, choices: list["Choice"]) -> RequestOutput:
        """What these choices have produced since they were last reported."""
        if self._metrics is None or not self.unfinished:  # In between, they stay the same.
            to_first_token, latency = (
                None if moment is None else moment - self.arrived
                for moment in (self.first_token_at, self.finished_at)
            )
            metrics = RequestMetrics(self.arrival_time, self.queue_time, to_first_token, latency)
            self._metrics = metrics if self.first_token_at else None
        else:
            metrics = self._metrics
        scores = None
        if len(self.prompt_logprobs or ()) == len(self.prompt_token_ids):
            scores, self.prompt_logprobs = self.prompt_logprobs, None
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            outputs=[choice.take_output() for choice in choices],
            finished=not self.unfinished,
            params=self.params,
            seed=self.seed,
            system_fingerprint=self.fingerprint,
            metrics=metrics,
            error=self.error,
            prompt_logprobs=scores,
        )


class Choice:
    def __init__(self, record: Record, index: int) -> None:
        self.record = record
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.row = -1
        self.epoch: int | None = None
        self.sent_at = self.first_token_at = self.last_token_at = 0.0
        self._reported = 0
        self._details = DetailLog(record.params, record.tokenizer)
        self._new_text: list[str] = []
        self._detokenizer: Detokenizer | None = None
        self._stops = StopMatcher(record.params.stop, record.params.include_stop_str_in_output)

    def admit(self, row: int, epoch: int) -> Admit:
        """Hand the choice to a driver. From now on only tokens of this epoch count."""
        record, self.row, self.epoch = self.record, row, epoch
        if record.tokenizer and not self._detokenizer:
            skip = record.params.skip_special_tokens
            decode = partial(record.tokenizer.decode, skip_special_tokens=skip)
            self._detokenizer = Detokenizer(
                decode, record.prompt_token_ids, record.tokenizer.text_alone
            )
        history = record.prompt_token_ids, list(self.token_ids)
        request = SamplingRequest(record.worker_params or record.params, *history, self.index)
        scored = len(record.prompt_logprobs) if record.prompt_logprobs and not self.index else None
        return Admit(row, request, record.max_tokens, record.end_token_ids, scored)

    def accept(self, epoch: int, progress: Progress) -> int:
        """Take the tokens that come next, and count them. A stale or repeated one does nothing."""
        if epoch != self.epoch or self.finish_reason:
            return 0
        before = len(self.token_ids)
        if progress.prompt_logprobs:
            self.record.accept_scores(progress)
        for offset, token_id in enumerate(progress.token_ids):
            if progress.index + offset == len(self.token_ids) and not self.finish_reason:
                if progress.details:
                    self._details.add(token_id, progress.details[offset])
                self._append(token_id)
        if not self.record.max_tokens and progress.prompt_done and not progress.error:
            self.finish("length")
        return len(self.token_ids) - before

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self._detokenizer and not self._stops.matched:
            self._new_text += self._visible(self._detokenizer.flush()), self._stops.flush()
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self._stops.matched and reason != "error":
            self.finish_reason, self.stop_reason = "stop", self._stops.matched

    def fail(self, error: RequestError) -> None:
        """The other choices go on, since where they had got to would depend on the schedule."""
        if not any(other.finish_reason == "error" for other in self.record.choices[: self.index]):
            self.record.error = error
        self.finish("error")

    def take_output(self) -> CompletionOutput:
        text, token_ids = "".join(self._new_text), self.token_ids[self._reported :]
        self._new_text, self._reported = [], len(self.token_ids)
        return CompletionOutput(
            self.index, text, token_ids, self.finish_reason, self.stop_reason, *self._details.take()
        )

    def _visible(self, text: str) -> str:
        return self._stops.add(text, may_stop=len(self.token_ids) > self.record.params.min_tokens)

    def _append(self, token_id: int) -> None:
        record, params = self.record, self.record.params
        self.token_ids.append(token_id)
        ends = token_id in record.end_token_ids
        if self._detokenizer and (params.include_stop_str_in_output or not ends):
            text = self._detokenizer.add(token_id)
            self._new_text.append(self._visible(text) if params.stop else text)
        if ends or self._stops.matched:
            self.finish("stop", token_id if token_id in params.stop_token_ids else None)
        elif len(self.token_ids) == record.max_tokens:
            self.finish("length")
