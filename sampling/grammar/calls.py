"""The Lark grammar of an answer that has tool calls, in the model's own format."""

import re

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answer_format import CallableTool
from samplepool.sampling.grammar.answers import AnswerSpec, CallRules
from samplepool.sampling.grammar.arguments import GemmaArguments, XmlArguments
from samplepool.sampling.grammar.lark import ANY_SPELLING, json_rule, literal, to_lark
from samplepool.sampling.grammar.references import Schema
from samplepool.sampling.grammar.rules import ANY_TEXT, RuleSet, text_without

_PLACEHOLDER = re.compile(r"(\{(?:arguments|id|space)\})")
_NO_PARAMETERS: Schema = {"type": "object", "additionalProperties": False}
# Templates write a space after a comma, and some models write none.
_SPACING = {"whitespace_pattern": " "}


def answer_to_lark(spec: AnswerSpec) -> str:
    """For what follows the reasoning."""
    if not (spec.calls or spec.content_opening):
        return to_lark(spec.content) if spec.content else 'start: ""'
    rules = RuleSet(spec.marker_ids or {})
    calls = spec.calls
    content_opening = rules.text(spec.content_opening)
    if calls is None:
        start = f"{content_opening} {_content(spec, rules)}"
    elif calls.syntax.may_follow_text and not (calls.is_required or spec.content):
        # Where each call has a marker of its own, the pool reads a call from there too.
        own = [marker for marker in calls.syntax.markers if calls.syntax.call.startswith(marker)]
        text = rules.add_terminal(text_without(calls.syntax.opening, *own))
        opening = rules.closed_by(text, calls.syntax.opening)
        start = f"{text} | {opening} {_after_opening(calls, rules)}"
    else:
        start = f"{rules.text(calls.syntax.opening)} {_after_opening(calls, rules)}"
        if not calls.is_required:
            start += f" | {content_opening} {_content(spec, rules)}"
    return f"start: {start}\n{rules.source()}{ANY_SPELLING}"


def _content(spec: AnswerSpec, rules: RuleSet) -> str:
    """An answer that is no call. Where nothing else marks a call, a first brace does."""
    if spec.content:
        return rules.add(f"%lark {{\n{to_lark(spec.content)}\n}}")
    return ANY_TEXT if spec.content_opening else r"/([^{\s](?s:.*))?/"


def _after_opening(calls: CallRules, rules: RuleSet) -> str:
    syntax = calls.syntax
    call = rules.add(" | ".join(_call(tool, calls, rules) for tool in calls.tools))
    more = ""
    if calls.is_parallel and syntax.separator is not None:
        more = f"({_filled(syntax.separator, rules)} {call})*"
    return f"{_filled(syntax.lead, rules)} {call} {more} {_filled(syntax.closing, rules)}"


def _call(tool: CallableTool, calls: CallRules, rules: RuleSet) -> str:
    schema: Schema = {"type": "object"}
    if tool.strict:
        schema = {"type": "object", **(tool.parameters or _NO_PARAMETERS)}
    try:
        if schema["type"] != "object":
            raise InvalidParameterError("tools", "its parameters should have the type object")
        if calls.syntax.arguments == "json":
            arguments = rules.add(json_rule(schema, _SPACING, close_objects=True))
        else:
            kind = XmlArguments if calls.syntax.arguments == "xml" else GemmaArguments
            arguments = kind(schema, rules).rule()
    except InvalidParameterError as error:
        raise InvalidParameterError("tools", f"{tool.name}: {error.problem}") from None
    return _filled(calls.syntax.call.replace("{name}", tool.name), rules, arguments)


def _filled(template: str, rules: RuleSet, arguments: str = "") -> str:
    symbols = {"{arguments}": arguments, "{id}": "/[a-zA-Z0-9]{9}/", "{space}": f"{literal(' ')}?"}
    return " ".join(symbols.get(part) or rules.text(part) for part in _PLACEHOLDER.split(template))
