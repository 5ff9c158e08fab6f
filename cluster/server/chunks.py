"""Results as server-sent events, whose chunks join to the whole answer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai import shapes
from samplepool.cluster.outputs import CompletionOutput, RequestOutput
from samplepool.cluster.server.bodies import encode
from samplepool.cluster.server.calls import Call
from samplepool.cluster.server.deltas import joined, split
from samplepool.cluster.server.result_queue import Numbered

DONE = b"data: [DONE]\n\n"


class Chunks:
    def __init__(self, name: str, model: str, call: Call, tokenizer: Tokenizer | None) -> None:
        self.written = 0
        self._call, self._request, self._tokenizer = call, call.request, tokenizer
        self._params, first, is_chat = call.params, call.records[0], call.request.is_chat
        self._is_chat, self._prompt_tokens = is_chat, call.prompt_tokens
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{name}",
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(first.arrival_time),
            "model": model,
            **({"seed": first.seed} if len(call.records) == 1 else {}),
        }
        self._head_fields = head
        self._heads: dict[str, bytes] = {}  # By fingerprint: written once, not for every token.
        self._head = self._head_for(first.fingerprint)
        self._prompts: dict[int, RequestOutput] = {}  # A result that tells all about each prompt.
        self._pending: dict[int, list[CompletionOutput]] = defaultdict(list)  # by choice
        self._offsets: dict[int, shapes.Offsets] = {}  # by choice, once it has begun
        self._unplaced: dict[int, CompletionOutput] = {}  # Tokens that wait for their offsets.

    @property
    def all_begun(self) -> bool:
        return len(self._offsets) == self._params.n * len(self._call.records)

    def events(self, results: Sequence[Numbered], is_large: bool) -> bytes:
        """A reader that has fallen behind gets several tokens in a chunk."""
        params, pending = self._params, self._pending
        for number, result in results:
            if params.prompt_logprobs is None or result.prompt_logprobs is not None:
                self._prompts.setdefault(number, result)
            for output in result.outputs:
                # Clients' types have no such reason. The error follows as an event of its own.
                if output.finish_reason == "error":
                    output = replace(output, finish_reason=None)
                pending[number * params.n + output.index].append(output)
        events = []
        # The first choice scores the prompt, and the others may be ahead of it.
        for index in [index for index in pending if index // params.n in self._prompts]:
            self._head = self._head_for(self._prompts[index // params.n].system_fingerprint)
            for chunk in self._chunks(index, joined(pending.pop(index))):
                if self._call.include_usage:
                    chunk["usage"] = self._usage() if self._call.continuous_usage else None
                events.append(self._event(chunk, is_large))
        return b"".join(events)

    def ending(self) -> bytes:
        usage = {"choices": [], "usage": self._usage()}
        return self._event(usage, False) + DONE if self._call.include_usage else DONE

    def _head_for(self, fingerprint: str) -> bytes:
        """In a mixed pool, a prompt's fingerprint is known only once it has begun."""
        if fingerprint not in self._heads:
            head = {**self._head_fields, "system_fingerprint": fingerprint}
            self._heads[fingerprint] = encode(head)[:-1]
        return self._heads[fingerprint]

    def _chunks(self, index: int, output: CompletionOutput) -> Iterator[dict[str, Any]]:
        opening: dict[str, Any] = {}
        if index not in self._offsets:
            opening = self._opening(index)
            if self._is_chat or self._request.echo:
                yield opening
                opening = {}
        self.written += len(output.token_ids)
        choice = self._choice(index, output)
        if opening:
            choice = opening["choices"][0] | choice
        yield {"choices": [choice]}

    def _opening(self, index: int) -> dict[str, Any]:
        """It waits for the choice's first token, since clients take its time for the TTFT."""
        result, tokenizer = self._prompts[index // self._params.n], self._tokenizer
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        about: dict[str, Any] = {}
        if not (self._is_chat and self._offsets):  # A chat tells of its prompt only once.
            if result.prompt_logprobs is not None:
                about["prompt_logprobs"] = shapes.prompt_scores(result.prompt_logprobs)
            if self._request.return_token_ids:
                about["prompt_token_ids"] = result.prompt_token_ids
        prompt = shapes.prompt_text(result, tokenizer) if self._request.echo else ""
        self._offsets[index] = shapes.Offsets(tokenizer, len(prompt))
        if self._is_chat:
            return {"choices": [choice | {"delta": {"role": "assistant", "content": ""}}], **about}
        if self._request.echo and self._params.logprobs is not None:
            choice["logprobs"] = shapes.prompt_table(result, tokenizer)
        if len(self._call.records) > 1:
            choice["seed"] = result.seed
        return {"choices": [choice | {"text": prompt} | about]}

    def _choice(self, index: int, output: CompletionOutput) -> dict[str, Any]:
        if self._is_chat:
            logprobs = shapes.chat_logprobs(output, self._params.logprobs or 0, self._tokenizer)
            choice = shapes.choice_of(output, logprobs, delta={"content": output.text})
        elif output.logprobs is None:
            choice = shapes.choice_of(output, None, text=output.text)
        else:
            output, offsets = self._place(index, output)
            positions = output.logprobs or ()
            table = shapes.logprob_table(output.token_ids, positions, offsets, self._tokenizer)
            choice = shapes.choice_of(output, table, text=output.text)
        choice["index"] = index
        if not self._request.return_token_ids:
            del choice["token_ids"]
        return choice

    def _place(self, index: int, output: CompletionOutput) -> tuple[CompletionOutput, list[int]]:
        """Tokens whose offset depends on text that is held back are held back with it."""
        is_last = output.finish_reason is not None
        offsets = self._offsets[index].add(output.text, output.token_ids, is_last)
        if earlier := self._unplaced.pop(index, None):
            output = joined([earlier, output])
        if len(offsets) < len(output.token_ids):
            output, self._unplaced[index] = split(output, len(offsets))
        return output, offsets

    def _usage(self) -> dict[str, int]:
        return shapes.usage(self._prompt_tokens, self.written)

    def _event(self, chunk: dict[str, Any], is_large: bool) -> bytes:
        return b"data: %b,%b\n\n" % (self._head, encode(chunk, is_large)[1:])
