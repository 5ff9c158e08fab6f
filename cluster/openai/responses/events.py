"""A response as a stream of events.

Clients expect each item to end before the next begins. Text may follow a call, so calls wait for
the end of the output, and the items are then those of the whole response.
"""

from collections.abc import Iterator
from typing import Any

from samplepool.cluster.openai.responses.output import Item, ResponseShapes, has_message, status_of
from samplepool.cluster.outputs import CompletionOutput, RequestOutput

Event = dict[str, Any]

_CODE_BY_STATUS = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponseEvents:
    """Call `add` with each delta, and then `finish` or `fail`. No event changes once it is made."""

    def __init__(self, shapes: ResponseShapes) -> None:
        self._shapes = shapes
        self._sequence_number = 0
        self._items: list[Item] = []  # Those that have ended.
        self._open: Item | None = None  # As it began, with no text.
        self._texts: list[str] = []  # Of the open item.
        self._late_reasoning: list[str] = []  # What came once the message had begun.
        self._token_count = 0
        self._logprobs: list[Any] = []  # Of the tokens after the reasoning.
        self._sent_logprobs = 0

    def add(self, delta: CompletionOutput) -> Iterator[Event]:
        yield from self._begin()
        self._keep_logprobs(delta)
        if delta.reasoning and self._is_in_message:
            self._late_reasoning.append(delta.reasoning)
        elif delta.reasoning:
            yield from self._add_reasoning(delta.reasoning)
        if delta.text or (self._is_in_message and len(self._logprobs) > self._sent_logprobs):
            yield from self._add_text(delta.text)

    def finish(self, result: RequestOutput) -> Iterator[Event]:
        """`result` has the whole output. The last event has the whole response."""
        [output] = result.outputs
        status = status_of(output)
        if has_message(output) and not self._is_in_message:
            yield from self._add_text("")
        has_only_ended_reasoning = output.tool_calls and not self._is_in_message
        yield from self._end_item("completed" if has_only_ended_reasoning else status)
        if self._late_reasoning:
            yield from self._add_reasoning("".join(self._late_reasoning))
            yield from self._end_item("completed" if output.tool_calls else status)
        for call in output.tool_calls:
            yield from self._add_call(self._shapes.call(call))
        yield self._event(f"response.{status}", response=self._shapes.finished(result, self._items))

    def fail(self, status: int, error: dict[str, Any]) -> Iterator[Event]:
        """`status` and `error` are what the request would have got if it had not been a stream."""
        yield from self._begin()
        # The event's type has these at its top. OpenAI's client raises only if it finds `error`.
        details = {name: error[name] for name in ("code", "message", "param")}
        yield self._event("error", **details, error=error)
        response = self._shapes.unfinished("failed", self._items)
        code = _CODE_BY_STATUS.get(status, "server_error")
        response["error"] = {"code": code, "message": error["message"]}
        yield self._event("response.failed", response=response)

    @property
    def _is_in_message(self) -> bool:
        return self._open is not None and self._open["type"] == "message"

    def _begin(self) -> Iterator[Event]:
        if not self._sequence_number:
            response = self._shapes.unfinished("in_progress")
            yield self._event("response.created", response=response)
            yield self._event("response.in_progress", response=response)

    def _keep_logprobs(self, delta: CompletionOutput) -> None:
        """A token may turn out only later to have been reasoning, as a part of its closing tag."""
        self._logprobs += self._shapes.logprobs(delta, 0)
        self._token_count += len(delta.token_ids)
        if not self._is_in_message:
            after_reasoning = self._token_count - (delta.num_reasoning_tokens or 0)
            del self._logprobs[: max(len(self._logprobs) - after_reasoning, 0)]

    def _add_reasoning(self, text: str) -> Iterator[Event]:
        if self._open is None:
            yield from self._begin_item(self._shapes.reasoning(len(self._items), "", "in_progress"))
        self._texts.append(text)
        yield self._part_event("response.reasoning_text.delta", delta=text)

    def _add_text(self, text: str) -> Iterator[Event]:
        if not self._is_in_message:
            yield from self._end_item("completed")
            yield from self._begin_item(self._shapes.message("", [], "in_progress"))
        self._texts.append(text)
        logprobs = self._logprobs[self._sent_logprobs :]
        self._sent_logprobs = len(self._logprobs)
        yield self._part_event("response.output_text.delta", delta=text, logprobs=logprobs)

    def _add_call(self, item: Item) -> Iterator[Event]:
        place = {"item_id": item["id"], "output_index": len(self._items)}
        arguments = item["arguments"]
        yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
        yield self._event("response.function_call_arguments.delta", **place, delta=arguments)
        yield self._event("response.function_call_arguments.done", **place, arguments=arguments)
        yield self._item_event("done", item)
        self._items.append(item)

    def _begin_item(self, item: Item) -> Iterator[Event]:
        self._open = item
        yield self._item_event("added", item | {"content": []})
        yield self._part_event("response.content_part.added", part=item["content"][0])

    def _end_item(self, status: str) -> Iterator[Event]:
        if self._open is None:
            return
        text = "".join(self._texts)
        if self._is_in_message:
            item = self._shapes.message(text, self._logprobs, status)
            yield self._part_event("response.output_text.done", text=text, logprobs=self._logprobs)
        else:
            item = self._shapes.reasoning(len(self._items), text, status)
            yield self._part_event("response.reasoning_text.done", text=text)
        yield self._part_event("response.content_part.done", part=item["content"][0])
        yield self._item_event("done", item)
        self._items.append(item)
        self._open = None
        self._texts = []

    def _item_event(self, stage: str, item: Item) -> Event:
        kind = f"response.output_item.{stage}"
        return self._event(kind, output_index=len(self._items), item=item)

    def _part_event(self, kind: str, **fields: object) -> Event:
        """About the one part of the open item."""
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self._items), "content_index": 0}
        return self._event(kind, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Event:
        self._sequence_number += 1
        return {"type": kind, "sequence_number": self._sequence_number - 1, **fields}
