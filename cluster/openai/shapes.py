"""OpenAI's shapes for a result."""

import codecs
import dataclasses
import json
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.outputs import CompletionOutput, RequestOutput, TokenLogprobs

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks.


def response_body(
    name: str,
    model: str,
    result: RequestOutput,
    tokenizer: Tokenizer | None,
    is_chat: bool,
    echo: bool,
) -> dict[str, Any]:
    """A whole completion, whose id ends in `name`."""
    choices = [
        chat_choice(result, output, tokenizer)
        if is_chat
        else completion_choice(result, output, tokenizer, echo)
        for output in result.outputs
    ]
    read, written = len(result.prompt_token_ids), sum(len(o.token_ids) for o in result.outputs)
    body: dict[str, Any] = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{name}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(result.metrics.arrival_time),
        "model": model,
        "system_fingerprint": result.system_fingerprint,
        "seed": result.seed,
        "choices": choices,
        "usage": usage(read, written),
    }
    if result.prompt_logprobs is not None:
        scores = prompt_scores(result.prompt_logprobs)
        for holder in [body] if is_chat else choices:  # As in vLLM's server.
            holder["prompt_logprobs"] = scores
    return body


def usage(read: int, written: int) -> dict[str, int]:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def prompt_scores(positions: Sequence[TokenLogprobs | None]) -> list[Any]:
    # One call for all of a long prompt would hold the GIL for seconds.
    return [as_json_data(position) for position in positions]


def chat_choice(
    result: RequestOutput, output: CompletionOutput, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    logprobs = chat_logprobs(output, result.params.logprobs or 0, tokenizer)
    return choice_of(output, logprobs, message={"role": "assistant", "content": output.text})


def chat_logprobs(
    output: CompletionOutput, alternatives: int, tokenizer: Tokenizer | None
) -> dict[str, Any] | None:
    def entry(position: TokenLogprobs, token_id: int) -> dict[str, Any]:
        return {
            "token": _spell(token_id, tokenizer),
            "logprob": max(position[token_id].logprob, LEAST_LOGPROB),
            "bytes": list(_bytes_of(token_id, tokenizer)),
        }

    if output.logprobs is None:
        return None
    content = []
    for token_id, position in zip(output.token_ids, output.logprobs, strict=False):
        # The token itself comes first, and is one more than was asked for unless it is a best one.
        best = list(position)[len(position) > alternatives :]
        best.sort(key=lambda token: (position[token].rank, token))
        top = [entry(position, token) for token in best]
        content.append({**entry(position, token_id), "top_logprobs": top})
    return {"content": content}


def completion_choice(
    result: RequestOutput, output: CompletionOutput, tokenizer: Tokenizer | None, echo: bool
) -> dict[str, Any]:
    prompt, table = prompt_text(result, tokenizer) if echo else "", None
    if output.logprobs is not None:
        offsets = _offsets(output.text, output.token_ids, tokenizer, len(prompt))
        table = logprob_table(output.token_ids, output.logprobs, offsets, tokenizer)
        if echo:
            table = {name: x + table[name] for name, x in prompt_table(result, tokenizer).items()}
    return choice_of(output, table, text=prompt + output.text)


def prompt_text(result: RequestOutput, tokenizer: Tokenizer | None) -> str:
    return result.prompt or (tokenizer.decode(result.prompt_token_ids, False) if tokenizer else "")


def prompt_table(result: RequestOutput, tokenizer: Tokenizer | None) -> dict[str, list[Any]]:
    token_ids = result.prompt_token_ids
    offsets = _offsets(prompt_text(result, tokenizer), token_ids, tokenizer)
    return logprob_table(token_ids, result.prompt_logprobs or (), offsets, tokenizer)


def logprob_table(
    token_ids: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offsets: list[int],
    tokenizer: Tokenizer | None,
) -> dict[str, list[Any]]:
    values = [
        {token: max(entry.logprob, LEAST_LOGPROB) for token, entry in (position or {}).items()}
        for position in positions
    ]
    return {
        "tokens": [_spell(token, tokenizer) for token in token_ids],
        "token_logprobs": [x.get(token) for token, x in zip(token_ids, values, strict=True)],
        "top_logprobs": [{_spell(t, tokenizer): x[t] for t in x} or None for x in values],
        "text_offset": offsets,
    }


class Offsets:
    """Where each token starts. The text may lack a special token, or the first one's space."""

    def __init__(self, tokenizer: Tokenizer | None, start: int) -> None:
        self._tokenizer, self._offset = tokenizer, start
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._raw = bytearray()  # The text from the start of the last token that has an offset.
        self._unfinished = b""  # The start of a character that a later token may finish.
        self._last: int | None = None
        self._unplaced: deque[int] = deque()

    def add(self, text: str, token_ids: Iterable[int], is_last: bool) -> list[int]:
        """The offsets that are now certain. A stream's text may lag behind its tokens."""
        self._raw += text.encode()
        self._unplaced.extend(token_ids)
        offsets = []
        while self._unplaced and (self._last is None or self._pass(self._last, is_last)):
            self._last = self._unplaced.popleft()
            offsets.append(self._offset)
        return offsets

    def _pass(self, token_id: int, is_last: bool) -> bool:
        """Move over a token's text, if all of that has come."""
        raw, tokenizer = self._raw, self._tokenizer
        # As in the text, bytes that are no character count as the replacement for one.
        held = self._unfinished + _bytes_of(token_id, tokenizer)
        characters, used = codecs.utf_8_decode(held, "replace", False)
        piece = characters.encode()
        if not raw.startswith(piece):
            if not is_last and piece.startswith(raw):
                return False
            is_special = not (tokenizer and tokenizer.decode([token_id], True))
            piece = b"" if is_special else piece.removeprefix(b" ")
            if not is_last and len(piece) > len(raw):
                return False
        self._offset += len(self._decoder.decode(raw[: len(piece)]))
        self._unfinished = held[used:]
        del raw[: len(piece)]
        return True


def _offsets(
    text: str, token_ids: Sequence[int], tokenizer: Tokenizer | None, start: int = 0
) -> list[int]:
    return Offsets(tokenizer, start).add(text, token_ids, is_last=True)


def choice_of(output: CompletionOutput, logprobs: object, **content: object) -> dict[str, Any]:
    beyond_openai = {"sampling_mask": output.sampling_mask, "observations": output.observations}
    return {
        "index": output.index,
        **content,
        "token_ids": output.token_ids,
        "logprobs": logprobs,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        **{name: as_json_data(value) for name, value in beyond_openai.items() if value is not None},
    }


def _bytes_of(token_id: int, tokenizer: Tokenizer | None) -> bytes:
    return tokenizer.token_bytes(token_id) if tokenizer else b""


def _spell(token_id: int, tokenizer: Tokenizer | None) -> str:
    """A name that no other token has, also for one that holds part of a character."""
    raw = _bytes_of(token_id, tokenizer)
    try:
        return raw.decode() or f"token_id:{token_id}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def as_json_data(value: object) -> Any:
    """Results as strict JSON data. A number that is not finite becomes null."""

    def fields_of(item: Any) -> Any:
        if not dataclasses.is_dataclass(item):
            return item.model_dump()
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}

    return json.loads(json.dumps(value, default=fields_of), parse_constant=lambda _: None)
