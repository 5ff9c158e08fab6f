"""A result in the shape of a response."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samplepool.cluster.openai import shapes
from samplepool.cluster.openai.responses.reasoning import pack_reasoning
from samplepool.cluster.openai.responses.request import ResponseOptions
from samplepool.cluster.outputs import CompletionOutput, RequestOutput, ToolCall
from samplepool.sampling.params import SamplingParams

Item = dict[str, Any]

_COMPLETE = ("stop", "tool_calls")


class ResponseShapes:
    """The shapes of one response and its items. A stream is made of the same ones."""

    def __init__(
        self,
        *,
        request_id: str,
        model: str,
        arrival_time: float,
        seed: int,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        options: ResponseOptions,
        names: shapes.TokenNames,
    ) -> None:
        self._params = params
        self._options = options
        self._names = names
        self._head = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(arrival_time),
            "model": model,
            "seed": seed,
        }
        # Clients tell a conversation's items apart by id, though its requests may share theirs.
        source = f"{seed}:".encode() + array("I", prompt_token_ids).tobytes()
        self._item_key = hashlib.sha256(source).hexdigest()[:32]

    def whole(self, result: RequestOutput) -> dict[str, Any]:
        [output] = result.outputs
        status = status_of(output)
        items: list[Item] = []
        if output.reasoning:
            is_last = not (has_message(output) or output.tool_calls)
            items.append(self.reasoning(0, output.reasoning, status if is_last else "completed"))
        if has_message(output):
            logprobs = self.logprobs(output, output.num_reasoning_tokens or 0)
            items.append(self.message(output.text, logprobs, status))
        items += map(self.call, output.tool_calls)
        return self.finished(result, items)

    def unfinished(self, status: str, items: Sequence[Item] = ()) -> dict[str, Any]:
        return self._response({"status": status, "output": list(items)})

    def finished(self, result: RequestOutput, items: list[Item]) -> dict[str, Any]:
        """What a chat completion says of its choice, such as `token_ids`, is at the top here."""
        [output] = result.outputs
        fields = {
            **shapes.provenance(result),
            "status": status_of(output),
            "output": items,
            "usage": _usage(result),
            **shapes.choice_of(output, None),
            **shapes.choice_versions(result, output),
        }
        del fields["index"], fields["logprobs"]
        if fields["status"] == "incomplete":  # OpenAI has no word for the other reasons.
            reason = "max_output_tokens" if output.finish_reason == "length" else None
            fields["incomplete_details"] = {"reason": reason}
        if output.logprobs is not None:
            drawn = zip(output.token_ids, output.logprobs, strict=False)
            logprobs = (position[token_id].logprob for token_id, position in drawn)
            fields["token_logprobs"] = [max(logprob, shapes.MIN_LOGPROB) for logprob in logprobs]
        if result.prompt_logprobs is not None:
            fields["prompt_logprobs"] = shapes.prompt_scores(result.prompt_logprobs)
        return self._response(fields)

    def reasoning(self, number: int, text: str, status: str) -> Item:
        item = {
            "id": f"rs_{self._item_key}{number}",
            "type": "reasoning",
            "status": status,
            "summary": [],
            "content": [{"type": "reasoning_text", "text": text}],
        }
        if self._options.packs_reasoning and text:
            item["encrypted_content"] = pack_reasoning(text)
        return item

    def message(self, text: str, logprobs: list[Any], status: str) -> Item:
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
        return {
            "id": f"msg_{self._item_key}",
            "type": "message",
            "status": status,
            "role": "assistant",
            "content": [part],
        }

    def call(self, call: ToolCall) -> Item:
        return {
            "id": f"fc_{self._item_key}{call.index}",
            "type": "function_call",
            "status": "completed",  # One that is cut off is text.
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments,
        }

    def logprobs(self, output: CompletionOutput, start: int) -> list[Any]:
        """For its tokens from `start` on."""
        if output.logprobs is None:
            return []
        rest = replace(output, token_ids=output.token_ids[start:], logprobs=output.logprobs[start:])
        described = shapes.chat_logprobs(rest, self._params.logprobs or 0, self._names)
        return described["content"] if described else []

    def _response(self, fields: dict[str, Any]) -> dict[str, Any]:
        usual = {
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": self._params.temperature,
            "top_p": self._params.top_p,
            "top_logprobs": self._params.logprobs or 0,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }
        # The client's own data comes last, since a job takes a line's first fingerprint as its own.
        return {**self._head, **usual, **fields, **self._options.repeated}


def status_of(output: CompletionOutput) -> str:
    return "completed" if output.finish_reason in _COMPLETE else "incomplete"


def has_message(output: CompletionOutput) -> bool:
    """An empty answer is still a message, unless the model made calls or was cut off reasoning."""
    is_cut_off = bool(output.reasoning) and status_of(output) == "incomplete"
    return bool(output.text) or not (output.tool_calls or is_cut_off)


def _usage(result: RequestOutput) -> dict[str, Any]:
    [output] = result.outputs
    input_tokens = len(result.prompt_token_ids)
    return {
        "input_tokens": input_tokens,
        # OpenAI counts the writes to its cache in order to bill them.
        "input_tokens_details": {
            "cached_tokens": result.num_cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": len(output.token_ids),
        "output_tokens_details": {"reasoning_tokens": output.num_reasoning_tokens or 0},
        "total_tokens": input_tokens + len(output.token_ids),
    }
