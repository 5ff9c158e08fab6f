"""OpenAI's shapes for a result."""

import codecs
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

from samplepool.cluster.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from samplepool.cluster.tokenizer import Tokenizer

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
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }
    if result.prompt_logprobs is not None:
        scores = as_json_data(result.prompt_logprobs)
        for holder in [body] if is_chat else choices:  # As in vLLM's server.
            holder["prompt_logprobs"] = scores
    return body


def chat_choice(
    result: RequestOutput, output: CompletionOutput, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    def entry(position: TokenLogprobs, token_id: int) -> dict[str, Any]:
        return {
            "token": _spell(token_id, tokenizer),
            "logprob": max(position[token_id].logprob, LEAST_LOGPROB),
            "bytes": list(_bytes_of(token_id, tokenizer)),
        }

    content = []
    for token_id, position in zip(output.token_ids, output.logprobs or (), strict=False):
        # The token itself comes first, and is one more than was asked for unless it is a best one.
        best = list(position)[len(position) > (result.params.logprobs or 0) :]
        best.sort(key=lambda token: (position[token].rank, token))
        top = [entry(position, token) for token in best]
        content.append({**entry(position, token_id), "top_logprobs": top})
    message = {"role": "assistant", "content": output.text}
    return _choice(
        output, None if output.logprobs is None else {"content": content}, message=message
    )


def completion_choice(
    result: RequestOutput, output: CompletionOutput, tokenizer: Tokenizer | None, echo: bool
) -> dict[str, Any]:
    text, token_ids = output.text, output.token_ids
    positions: Sequence[TokenLogprobs | None] = output.logprobs or ()
    prompt, prompt_ids = "", result.prompt_token_ids if echo else []
    if echo:
        prompt = result.prompt or (tokenizer.decode(prompt_ids, False) if tokenizer else "")
        positions = [*(result.prompt_logprobs or ()), *positions]
    if output.logprobs is None:
        return _choice(output, None, text=prompt + text)

    values = [
        {token: max(entry.logprob, LEAST_LOGPROB) for token, entry in (position or {}).items()}
        for position in positions
    ]
    later = (len(prompt) + offset for offset in _offsets(text, token_ids, tokenizer))
    token_ids = prompt_ids + token_ids
    table = {
        "tokens": [_spell(token, tokenizer) for token in token_ids],
        "token_logprobs": [x.get(token) for token, x in zip(token_ids, values, strict=True)],
        "top_logprobs": [{_spell(t, tokenizer): x[t] for t in x} or None for x in values],
        "text_offset": [*_offsets(prompt, prompt_ids, tokenizer), *later],
    }
    return _choice(output, table, text=prompt + text)


def _offsets(text: str, token_ids: Sequence[int], tokenizer: Tokenizer | None) -> Iterator[int]:
    """Where each token starts. The text may lack a special token, or the first one's space."""
    raw, decoder, at, offset = text.encode(), codecs.getincrementaldecoder("utf-8")(), 0, 0
    for token_id in token_ids:
        yield offset
        piece = _bytes_of(token_id, tokenizer)
        if not raw.startswith(piece, at):
            is_special = not (tokenizer and tokenizer.decode([token_id], True))
            piece = b"" if is_special else piece.removeprefix(b" ")
        offset, at = offset + len(decoder.decode(raw[at : at + len(piece)])), at + len(piece)


def _choice(output: CompletionOutput, logprobs: object, **content: object) -> dict[str, Any]:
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
