"""Which formats a model has: those of the pool's options, or else those of its own files."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from samplepool.cluster.answers.call_formats import (
    CALL_FORMATS,
    CallFormat,
    ParsedCall,
    format_in,
)
from samplepool.cluster.answers.declared import declared_calls, declared_reasoning
from samplepool.cluster.answers.reasoning_formats import (
    REASONING_FORMATS,
    ReasoningFormat,
    reasoning_in,
)
from samplepool.sampling.errors import InvalidParameterError

_SAMPLE = ParsedCall("weather", '{"city": "Oslo"}')


class Parsers(NamedTuple):
    """The pool's options of these names."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def check(self) -> None:
        formats = (list(CALL_FORMATS), list(REASONING_FORMATS))
        for option, known in zip(self._fields, formats, strict=True):
            names = ("auto", "none", *known)
            if getattr(self, option) not in (None, *names):
                raise InvalidParameterError(option, f"should be one of {', '.join(names)}")


@dataclass(frozen=True, kw_only=True)
class AnswerFormats:
    calls: CallFormat | None
    reasoning: ReasoningFormat | None
    added_tokens: dict[str, int]  # Those that are markers.
    special_ids: frozenset[int]  # Those of them that a text would leave out.

    def require_calls(self) -> CallFormat:
        if self.calls is None:
            problem = (
                "not supported by this model, which has no known format for calls; start the pool "
                "with a tool_call_parser, such as hermes, or with a chat_template that has tools"
            )
            raise InvalidParameterError("tools", problem)
        return self.calls


def find_formats(pretrained: Any, parsers: Parsers) -> AnswerFormats:
    """`pretrained` is one of transformers' tokenizers."""
    templates = pretrained.chat_template or ""
    source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    added = pretrained.backend_tokenizer.get_added_tokens_decoder()
    calls = format_in(source)
    reasoning = reasoning_in(source)
    if declared := _response_template(pretrained):
        own_calls = declared_calls(declared, (token.content for token in added.values()))
        if own_calls and not _reads(own_calls, calls):
            calls = own_calls
        reasoning = reasoning or declared_reasoning(declared)

    if parsers.tool_call_parser not in (None, "auto"):
        chosen = CALL_FORMATS.get(str(parsers.tool_call_parser))
        is_variant = calls and chosen and calls.name == chosen.name
        calls = calls if is_variant else chosen
    if parsers.reasoning_parser not in (None, "auto"):
        reasoning = REASONING_FORMATS.get(str(parsers.reasoning_parser))

    markers = {marker for form in (calls, reasoning) if form for marker in form.markers}
    tokens = {token_id: token for token_id, token in added.items() if token.content in markers}
    return AnswerFormats(
        calls=calls,
        reasoning=reasoning,
        added_tokens={token.content: token_id for token_id, token in sorted(tokens.items())},
        special_ids=frozenset(token_id for token_id, token in tokens.items() if token.special),
    )


def _response_template(pretrained: Any) -> dict[str, Any] | None:
    """None too for one that transformers cannot use, so that the model still serves chats."""
    template = getattr(pretrained, "response_template", None)
    if not isinstance(template, dict):
        return None
    try:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        load_response_template(template)
    except (ImportError, ValueError, TypeError):
        return None
    return template


def _reads(declared: CallFormat, known: CallFormat | None) -> bool:
    """Whether the two are one format. Ours then serves, since it comes with a grammar."""
    if known is None:
        return False
    if known.name == "openai":  # It has two orders, and a declaration may know only the other.
        return True
    try:
        [call] = declared.parse(known.write([_SAMPLE]).removesuffix(_closing(known)), {})
    except ValueError:
        return False
    return call.name == _SAMPLE.name and json.loads(call.arguments) == json.loads(_SAMPLE.arguments)


def _closing(form: CallFormat) -> str:
    return form.syntax.closing if form.syntax and form.after_calls else ""
