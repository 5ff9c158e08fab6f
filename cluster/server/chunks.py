"""Results as server-sent events, whose chunks join to the whole answer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai import shapes
from samplepool.cluster.openai.layout import CompletionLayout, Echo
from samplepool.cluster.openai.offsets import TextOffsets
from samplepool.cluster.outputs import CompletionOutput, RequestOutput
from samplepool.cluster.server.bodies import encode
from samplepool.cluster.server.calls import CompletionCall
from samplepool.cluster.server.deltas import join_deltas, split_delta
from samplepool.cluster.server.result_queue import NumberedResult

DONE = b"data: [DONE]\n\n"


class ChunkEncoder:
    """Encodes one call's stream. An `index` counts the choices of all its prompts, in order."""

    def __init__(
        self, request_id: str, model: str, call: CompletionCall, tokenizer: Tokenizer | None
    ) -> None:
        self._call = call
        self._request = call.request
        self._params = call.params
        self._is_chat = call.request.is_chat
        self._tokenizer = tokenizer
        self._names = shapes.TokenNames(tokenizer, call.request.return_tokens_as_token_ids)
        self._prompt_tokens = call.prompt_tokens
        self._completion_tokens = 0
        self._cached_tokens = 0

        # The head is the fields with which every chunk starts. It is seldom encoded anew.
        first = call.states[0]
        self._head_fields: dict[str, Any] = {
            "id": shapes.completion_id(request_id, self._is_chat),
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "created": int(first.arrival_time),
            "model": model,
        }
        if len(call.states) == 1:
            self._head_fields["seed"] = first.seed
        self._provenance: dict[str, str] = {}
        self._head = b""

        # By the prompt's number: a result that has all that is reported about that prompt.
        self._prompts: dict[int, RequestOutput] = {}
        self._layouts: dict[int, CompletionLayout] = {}
        self._newest: dict[int, RequestOutput] = {}  # Also by number. It names the weights.
        # These four are by index.
        self._reasoning_tokens: dict[int, int | None] = {}
        self._pending: dict[int, list[CompletionOutput]] = defaultdict(list)
        self._offsets: dict[int, TextOffsets | None] = {}  # A choice is here once it has begun.
        self._awaiting_offsets: dict[int, CompletionOutput] = {}

    @property
    def all_begun(self) -> bool:
        return len(self._offsets) == self._params.n * len(self._call.states)

    def events(self, results: Sequence[NumberedResult], is_large: bool) -> bytes:
        """A client that has fallen behind gets several tokens in a chunk."""
        params = self._params
        pending = self._pending
        for number, result in results:
            self._newest[number] = result
            is_scored = params.prompt_logprobs is None or result.prompt_logprobs is not None
            if number not in self._prompts and is_scored:
                self._prompts[number] = result
                self._layouts[number] = CompletionLayout(result, self._tokenizer)
                self._cached_tokens += result.num_cached_tokens
            for output in result.outputs:
                # Clients' types have no such reason. The error follows as an event of its own.
                if output.finish_reason == "error":
                    output = replace(output, finish_reason=None)
                pending[number * params.n + output.index].append(output)
        events = []
        # The first choice brings the prompt's logprobs, so any that is ahead of it stays pending.
        for index in [index for index in pending if index // params.n in self._prompts]:
            self._name_in_head(self._newest[index // params.n])
            for chunk in self._chunks(index, join_deltas(pending.pop(index))):
                if self._call.include_usage:
                    chunk["usage"] = self._usage() if self._call.continuous_usage else None
                events.append(self._event(chunk, is_large))
        return b"".join(events)

    def ending(self) -> bytes:
        if not self._call.include_usage:
            return DONE
        if not self._head:  # Every prompt was aborted before it had been scored.
            self._name_in_head(self._newest[0])
        return self._event({"choices": [], "usage": self._usage()}, is_large=False) + DONE

    def _name_in_head(self, result: RequestOutput) -> None:
        """A prompt's device kind is known only once it has begun, and its weights may change."""
        provenance = shapes.provenance(result)
        if provenance != self._provenance:
            self._provenance = provenance
            self._head = encode(self._head_fields | provenance).removesuffix(b"}")

    def _chunks(self, index: int, output: CompletionOutput) -> Iterator[dict[str, Any]]:
        """A chat's role and an echoed prompt get a chunk of their own, before the first token's."""
        opening: dict[str, Any] = {}
        if index not in self._offsets:
            layout = self._layouts[index // self._params.n]
            echo = layout.echo(output) if self._request.echo else None
            if self._request.echo and echo is None:  # Later tokens decide how the prompt ends.
                self._pending[index].append(output)
                return
            opening = self._opening(index, echo)
            if self._is_chat or self._request.echo:
                yield opening
                opening = {}
        self._completion_tokens += len(output.token_ids)
        choice = self._choice(index, output)
        if opening:
            choice = opening["choices"][0] | choice
        yield {"choices": [choice]}

    def _opening(self, index: int, echo: Echo | None) -> dict[str, Any]:
        """It is sent only with the choice's first token, since clients time that token by it."""
        result = self._prompts[index // self._params.n]
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        # A chat reports its prompt only once, and a completion with each choice.
        about_prompt = {} if self._is_chat and self._offsets else self._about_prompt(result)
        prompt = echo.text if echo else ""
        self._offsets[index] = None
        if self._is_chat:
            choice["delta"] = {"role": "assistant", "content": ""}
            return {"choices": [choice], **about_prompt}
        if self._params.logprobs is not None:
            self._offsets[index] = self._layouts[index // self._params.n].start_offsets(len(prompt))
            if echo:
                choice["logprobs"] = shapes.prompt_table(result, echo, self._names)
        if len(self._call.states) > 1:
            choice["seed"] = result.seed
        return {"choices": [choice | {"text": prompt} | about_prompt]}

    def _about_prompt(self, result: RequestOutput) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if result.prompt_logprobs is not None:
            fields["prompt_logprobs"] = shapes.prompt_scores(result.prompt_logprobs)
        if self._request.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        return fields

    def _choice(self, index: int, output: CompletionOutput) -> dict[str, Any]:
        if self._is_chat:
            logprobs = shapes.chat_logprobs(output, self._params.logprobs or 0, self._names)
            choice = shapes.choice_of(output, logprobs, delta=shapes.chat_delta(output))
            self._reasoning_tokens[index] = output.num_reasoning_tokens
        elif output.logprobs is None:
            choice = shapes.choice_of(output, None, text=output.text)
        else:
            output, offsets = self._with_offsets(index, output)
            positions = output.logprobs or ()
            table = shapes.logprob_table(output.token_ids, positions, offsets, self._names)
            choice = shapes.choice_of(output, table, text=output.text)
        choice["index"] = index
        choice.update(shapes.choice_versions(self._newest[index // self._params.n], output))
        if not self._request.return_token_ids:
            del choice["token_ids"]
        return choice

    def _with_offsets(
        self, index: int, output: CompletionOutput
    ) -> tuple[CompletionOutput, list[int]]:
        """Tokens whose offset depends on text that is held back are held back with it."""
        layout = self._layouts[index // self._params.n]
        offsets = layout.next_offsets(self._offsets[index], output)
        if earlier := self._awaiting_offsets.pop(index, None):
            output = join_deltas([earlier, output])
        if len(offsets) < len(output.token_ids):
            output, self._awaiting_offsets[index] = split_delta(output, len(offsets))
        return output, offsets

    def _usage(self) -> dict[str, Any]:
        usage = shapes.served_usage(
            self._prompt_tokens, self._completion_tokens, self._cached_tokens
        )
        return usage | shapes.reasoning_usage(self._reasoning_tokens.values())

    def _event(self, chunk: dict[str, Any], is_large: bool) -> bytes:
        # The head lacks its closing brace, and the chunk loses its opening one.
        return b"data: %b,%b\n\n" % (self._head, encode(chunk, is_large)[1:])
