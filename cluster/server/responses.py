"""Send a chat's answer as a response of OpenAI's Responses API, whole or as a stream."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from samplepool.cluster.openai.responses.events import Event, ResponseEvents
from samplepool.cluster.openai.responses.output import ResponseShapes
from samplepool.cluster.openai.shapes import TokenNames
from samplepool.cluster.outputs import CompletionOutput, RequestOutput
from samplepool.cluster.server.bodies import encode
from samplepool.cluster.server.calls import CompletionCall
from samplepool.cluster.server.completions import CompletionResponse
from samplepool.cluster.server.deltas import join_deltas
from samplepool.cluster.server.errors import ApiError
from samplepool.cluster.server.result_queue import NumberedResult

_DELTAS_KEPT_APART = 256  # A delta takes far more memory than its token does.
_COPIES_AT_THE_END = 4  # The text, its part, its item and the response each end with an event.


class ResponsesReply(CompletionResponse):
    """For a call that has `response_options`."""

    @cached_property
    def _shapes(self) -> ResponseShapes:
        call = self._call
        [state] = call.states
        assert call.response_options
        return ResponseShapes(
            request_id=self._context.request_id,
            model=self._model,
            arrival_time=state.arrival_time,
            seed=state.seed,
            prompt_token_ids=state.prompt_token_ids,
            params=call.params,
            options=call.response_options,
            names=TokenNames(self._tokenizer, call.request.return_tokens_as_token_ids),
        )

    def _whole_body(self, results: Sequence[RequestOutput]) -> dict[str, Any]:
        return _with_asked_ids(self._shapes.whole(results[0]), self._call)

    def _start_stream(self) -> "ResponseEncoder":
        encoder = ResponseEncoder(self._shapes, self._call)
        self._context.error_events = encoder.error_events
        return encoder

    def _count_values(self, results: Sequence[NumberedResult]) -> int:
        values = super()._count_values(results)
        if self._call.stream and any(result.finished for _, result in results):
            generated = sum(state.generated_tokens for state in self._call.states)
            whole = generated * self._values_per_token
            values += self._call.prompt_values + _COPIES_AT_THE_END * whole
        return values


class ResponseEncoder:
    """Encodes one response's stream. It keeps the output, which the last events repeat."""

    def __init__(self, shapes: ResponseShapes, call: CompletionCall) -> None:
        self._call = call
        self._events = ResponseEvents(shapes)
        self._deltas: list[CompletionOutput] = []
        self._about_prompt: RequestOutput | None = None

    @property
    def all_begun(self) -> bool:
        return bool(self._deltas)

    def events(self, results: Sequence[NumberedResult], is_large: bool) -> bytes:
        """A client that has fallen behind gets several tokens in a delta."""
        for _, result in results:
            if self._about_prompt is None or result.prompt_logprobs is not None:
                self._about_prompt = result
        events: list[Event] = []
        if deltas := [output for _, result in results for output in result.outputs]:
            delta = join_deltas(deltas)
            events += self._events.add(delta)
            self._deltas.append(delta)
        if len(self._deltas) > _DELTAS_KEPT_APART:
            self._deltas = [join_deltas(self._deltas)]
        for _, result in results:
            if result.finished and not result.error:
                events += self._events.finish(self._whole(result))
                _with_asked_ids(events[-1]["response"], self._call)
        return _encode_events(events, is_large)

    def ending(self) -> bytes:
        return b""  # These streams have no [DONE].

    def error_events(self, error: ApiError) -> bytes:
        return _encode_events(self._events.fail(error.status, error.body()["error"]), False)

    def _whole(self, last: RequestOutput) -> RequestOutput:
        assert self._about_prompt
        return replace(
            last,
            outputs=[join_deltas(self._deltas)],
            prompt_logprobs=self._about_prompt.prompt_logprobs,
            num_cached_tokens=self._about_prompt.num_cached_tokens,
        )


def _with_asked_ids(response: dict[str, Any], call: CompletionCall) -> dict[str, Any]:
    """It changes `response`, which like a job's has only the output's token ids."""
    if call.request.return_token_ids:
        response["prompt_token_ids"] = call.states[0].prompt_token_ids
    else:
        del response["token_ids"]
    return response


def _encode_events(events: Iterable[Event], is_large: bool) -> bytes:
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event, is_large))
        for event in events
    )
