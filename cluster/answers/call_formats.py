"""The ways in which model families write tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from samplepool.cluster.answers import arguments
from samplepool.sampling.grammar.answers import GEMMA_QUOTE, CallSyntax

Parameters = Mapping[str, Mapping[str, Any] | None]  # Each tool's JSON Schema, by its name.


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # A JSON object.


class Quotes(NamedTuple):
    """Patterns for where a string begins and ends, and for what hides an end."""

    opening: str
    closing: str
    escape: str = "(?!)"


JSON_QUOTES = Quotes('"', '"', r"\\(?s:.)")


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A call runs from a match of `opener` to one of `closer` outside a string, or to the end.

    `parse` takes that text, and raises ValueError or RecursionError if it is no call.
    """

    name: str
    syntax: CallSyntax | None  # For grammars. None if we know only how to read it.
    opener: str
    closer: str | None
    quotes: Quotes | None = JSON_QUOTES
    parse: Callable[[str, Parameters], list[ParsedCall]]
    after_calls: str | None = None  # Markup that follows the last call.
    opens_answer: bool = False  # A call is one only at the start of the answer.
    has_short_ids: bool = False  # Its templates insist on nine letters and digits.
    declared_markers: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return self.syntax.markers if self.syntax else self.declared_markers

    def write(self, calls: list[ParsedCall]) -> str:
        """The calls as the model would write them."""
        syntax = self.syntax
        assert syntax
        written = [_write_call(syntax, call) for call in calls]
        separator = f"\n{syntax.opening}" if syntax.separator is None else syntax.separator
        lead = syntax.lead.replace("{space}", "")
        return syntax.opening + lead + separator.join(written) + syntax.closing


def _write_call(syntax: CallSyntax, call: ParsedCall) -> str:
    text = call.arguments
    if syntax.arguments != "json":
        write = arguments.write_xml if syntax.arguments == "xml" else arguments.write_gemma
        text = write(json.loads(arguments.json_object(text)))
    before, _, after = syntax.call.replace("{id}", "0" * 9).partition("{arguments}")
    return before.replace("{name}", call.name) + text + after


_NAME = r"\s*(?P<name>[^\s<>\[\]{}\"]+)"
_SPACE = r"\s{0,16}"  # Bounded, since text that may open a call is held back.


def _split(pattern: str, text: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError("it is not in the format")
    return match


def _name_then_json(pattern: str, text: str, _: Parameters) -> list[ParsedCall]:
    match = _split(pattern, text)
    return [ParsedCall(match["name"], arguments.json_object(match["arguments"]))]


def _json_calls(text: str, separators: str) -> list[ParsedCall]:
    """Objects that each have a name and arguments."""
    calls: list[ParsedCall] = []
    position = arguments.skip_space(text, 0)
    while position < len(text) or not calls:
        members, end = arguments.json_members(text, position)
        name = json.loads(members.get("name", "null"))
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError("a call should have a name")
        given = members.get("arguments", members.get("parameters"))
        if given is None and members.keys() - {"name", "type", "id"}:
            raise ValueError("its other members would be lost")
        calls.append(ParsedCall(name, arguments.json_object(given or "{}")))
        position = arguments.skip_space(text, end)
        if text.startswith(tuple(separators), position):
            position = arguments.skip_space(text, position + 1)
    return calls


def _parse_hermes(text: str, _: Parameters) -> list[ParsedCall]:
    return _json_calls(text.removeprefix("<tool_call>").removesuffix("</tool_call>"), ",")


def _parse_llama(text: str, tools: Parameters) -> list[ParsedCall]:
    """Nothing marks these as calls, so an object that names no tool is an answer in JSON."""
    calls = _json_calls(text.removeprefix("<|python_tag|>"), ";,")
    if not all(call.name in tools for call in calls):
        raise ValueError("it names no tool")
    return calls


def _parse_mistral(text: str, tools: Parameters) -> list[ParsedCall]:
    body = text.removeprefix("[TOOL_CALLS]").strip()
    if body.startswith("[") and body.endswith("]"):
        return _json_calls(body[1:-1], ",")
    pattern = rf"{_NAME}(\[CALL_ID\]\w*)?(\[ARGS\])?\s*(?P<arguments>\{{.*)"
    return _name_then_json(pattern, body, tools)


def _parse_granite(text: str, _: Parameters) -> list[ParsedCall]:
    return _json_calls(_split(r"<[^>]*>\s*\[(.*)\]", text)[1], ",")


def _parse_xml(text: str, tools: Parameters) -> list[ParsedCall]:
    pattern = rf"<tool_call>\s*<function={_NAME}>(?P<arguments>.*)</function>\s*(</tool_call>)?"
    match = _split(pattern, text)
    name = match["name"]
    return [ParsedCall(name, arguments.read_xml(match["arguments"], tools.get(name)))]


def _parse_gemma(text: str, _: Parameters) -> list[ParsedCall]:
    match = _split(rf"<\|tool_call>call:{_NAME}(?P<arguments>\{{.*\}})\s*(<tool_call\|>)?", text)
    return [ParsedCall(match["name"], arguments.read_gemma(match["arguments"]))]


HERMES = CallFormat(
    name="hermes",
    syntax=CallSyntax(
        opening="<tool_call>",
        call='\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>',
        separator="\n<tool_call>",
        markers=("<tool_call>", "</tool_call>"),
    ),
    opener=rf"<tool_call>{_SPACE}\{{",
    closer="</tool_call>",
    parse=_parse_hermes,
)

QWEN_XML = CallFormat(
    name="qwen3_xml",
    syntax=CallSyntax(
        opening="<tool_call>",
        call="\n<function={name}>\n{arguments}</function>\n</tool_call>",
        separator="\n<tool_call>",
        arguments="xml",
        markers=("<tool_call>", "</tool_call>"),
    ),
    opener=rf"<tool_call>{_SPACE}<function=",
    closer="</tool_call>",
    quotes=Quotes("<parameter=", arguments.XML_VALUE_END),
    parse=_parse_xml,
)

LLAMA = CallFormat(
    name="llama3_json",
    syntax=CallSyntax(
        opening="",
        call='{"name": "{name}", "parameters": {arguments}}',
        separator=None,
        may_follow_text=False,
        markers=("<|python_tag|>",),
    ),
    opener=rf'<\|python_tag\|>|\{{{_SPACE}"(?:name|type)"',
    closer=None,
    parse=_parse_llama,
    opens_answer=True,
)

_MISTRAL_SYNTAX = CallSyntax(
    opening="[TOOL_CALLS]",
    call="{name}[ARGS]{arguments}",
    separator="[TOOL_CALLS]",
    markers=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
)
MISTRAL = CallFormat(
    name="mistral",
    syntax=_MISTRAL_SYNTAX,
    opener=r"\[TOOL_CALLS\]",
    closer=r"(?=\[TOOL_CALLS\])",
    parse=_parse_mistral,
    has_short_ids=True,
)
_MISTRAL_WITH_IDS = replace(
    MISTRAL, syntax=replace(_MISTRAL_SYNTAX, call="{name}[CALL_ID]{id}[ARGS]{arguments}")
)
_MISTRAL_AS_LIST = replace(
    MISTRAL,
    syntax=replace(
        _MISTRAL_SYNTAX,
        lead="{space}[",
        call='{"name": "{name}", "arguments": {arguments}}',
        separator=", ",
        closing="]",
    ),
)

GRANITE = CallFormat(
    name="granite",
    syntax=CallSyntax(
        opening="<|tool_call|>",
        lead="[",
        call='{"name": "{name}", "arguments": {arguments}}',
        separator=", ",
        closing="]",
        markers=("<|tool_call|>",),
    ),
    opener=rf"(?:<\|tool_call\|>|<tool_call>){_SPACE}\[",  # Granite 3.1 also writes the second.
    closer=None,
    parse=_parse_granite,
)

GEMMA = CallFormat(
    name="gemma4",
    syntax=CallSyntax(
        opening="<|tool_call>",
        call="call:{name}{arguments}<tool_call|>",
        separator="<|tool_call>",
        arguments="gemma",
        markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    ),
    opener=r"<\|tool_call>",
    closer=r"<tool_call\|>",
    quotes=Quotes(re.escape(GEMMA_QUOTE), re.escape(GEMMA_QUOTE)),
    parse=_parse_gemma,
    after_calls=r"<\|tool_response>",
)

# The recipient may stand before the channel or after it.
_RECIPIENT = r"(?:<\|channel\|>(?:commentary|analysis))? ?to=functions\."
HARMONY = CallFormat(
    name="openai",
    syntax=CallSyntax(
        opening="<|channel|>commentary to=functions.",
        call="{name} <|constrain|>json<|message|>{arguments}",
        separator=None,
        may_follow_text=False,
        markers=("<|channel|>", "<|constrain|>", "<|message|>", "<|call|>", "<|end|>", "<|start|>"),
    ),
    opener=_RECIPIENT,
    closer=r"<\|call\|>|<\|end\|>",
    parse=partial(
        _name_then_json,
        rf"{_RECIPIENT}{_NAME}[^{{]{{0,80}}<\|message\|>\s*(?P<arguments>\{{.*\}})"
        r"\s*(<\|call\|>|<\|end\|>)?",
    ),
    after_calls=r"<\|start\|>assistant",
)

_BAR = "\uff5c"  # DeepSeek's tokens have a full-width bar, and a low block for each space.
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    f"<{_BAR}tool {words}{_BAR}>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_DEEPSEEK_OPENER = f"(?:{_CALLS_BEGIN}{_SPACE})?{_CALL_BEGIN}"
_DEEPSEEK_SYNTAX = CallSyntax(
    opening=_CALLS_BEGIN,
    call=f"{_CALL_BEGIN}function{_SEPARATOR}{{name}}\n```json\n{{arguments}}\n```{_CALL_END}",
    separator="\n",
    closing=_CALLS_END,
    markers=(_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR),
)
DEEPSEEK_V3 = CallFormat(
    name="deepseek_v3",
    syntax=_DEEPSEEK_SYNTAX,
    opener=_DEEPSEEK_OPENER,
    closer=_CALL_END,
    parse=partial(
        _name_then_json,
        rf"{_DEEPSEEK_OPENER}function{_SEPARATOR}{_NAME}\s*```json(?P<arguments>.*)```\s*"
        f"({_CALL_END})?",
    ),
    after_calls=_CALLS_END,
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    syntax=replace(
        _DEEPSEEK_SYNTAX,
        call=f"{_CALL_BEGIN}{{name}}{_SEPARATOR}{{arguments}}{_CALL_END}",
        separator="",
    ),
    parse=partial(
        _name_then_json,
        rf"{_DEEPSEEK_OPENER}{_NAME}{_SEPARATOR}\s*(?P<arguments>\{{.*\}})\s*({_CALL_END})?",
    ),
)

# By vLLM's names for them.
CALL_FORMATS = {
    form.name: form
    for form in (HERMES, QWEN_XML, LLAMA, MISTRAL, GRANITE, GEMMA, HARMONY, DEEPSEEK_V3)
} | {DEEPSEEK_V31.name: DEEPSEEK_V31, "qwen3_coder": QWEN_XML}

# What a chat template has in it if it writes calls in a format. The first that fits counts.
_SIGNS: list[tuple[tuple[str, ...], CallFormat | None]] = [
    (("<|channel|>", "<|call|>"), HARMONY),
    (("<|tool_call>", "call:"), GEMMA),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE),
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<tool_call>", "<arg_key>"), None),  # GLM's tags, around something else.
    (("<tool_call>",), HERMES),
    (("[TOOL_CALLS]", "[CALL_ID]"), _MISTRAL_WITH_IDS),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), _MISTRAL_AS_LIST),
    ((_CALL_BEGIN, "```json"), DEEPSEEK_V3),
    ((_CALL_BEGIN,), DEEPSEEK_V31),
    (("ipython", '"parameters"'), LLAMA),
]


def format_in(template: str) -> CallFormat | None:
    """The format in which a chat template writes calls, if it is one of ours."""
    return next((form for signs, form in _SIGNS if all(sign in template for sign in signs)), None)
