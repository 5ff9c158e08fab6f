"""Questions about a schema that only llguidance can answer, since it reads the patterns."""

import functools
import json
from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer

from samplepool.sampling.grammar.references import Schema


def problem_with(schema: Schema) -> str:
    """Why llguidance refuses it, or else nothing."""
    return LLMatcher.validate_grammar(_lark(schema))


@functools.lru_cache(256)
def knows_format(name: str) -> bool:
    return not problem_with({"type": "string", "format": name})


def matching(pattern: str, texts: Iterable[str]) -> list[str]:
    start = _matcher({"type": "string", "pattern": pattern})
    if start.is_error():
        return []
    return [text for text in texts if start.deep_copy().consume_tokens(_bytes_of(text))]


def matches_only(pattern: str, names: Iterable[str]) -> bool:
    """Whether the pattern matches no key other than these."""
    others = _matcher(
        {
            "type": "object",
            "properties": dict.fromkeys(names, False),
            "patternProperties": {pattern: {"type": "null"}},
            "additionalProperties": False,
        }
    )
    return not others.is_error() and not others.consume_tokens(list(b'{"'))


def _bytes_of(text: str) -> list[int]:
    return list(json.dumps(text, ensure_ascii=False).encode())


def _lark(schema: Schema) -> str:
    return f"start: %json {json.dumps({**schema, 'x-guidance': {'whitespace_flexible': False}})}"


def _matcher(schema: Schema) -> LLMatcher:
    return LLMatcher(_byte_tokenizer(), _lark(schema), log_level=0)


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    """Its token ids are the bytes."""
    return LLTokenizer("byte", slices=[])
