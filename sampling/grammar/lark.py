"""Translate every kind of structured output into a grammar in llguidance's Lark dialect."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.rewriting import rewritten
from samplepool.sampling.grammar.schemas import tightened

if TYPE_CHECKING:
    from samplepool.sampling.structured import StructuredOutputsParams

# Left to itself, llguidance allows only the tokenizer's usual spelling of text that is forced.
# That clashes with allow-lists and bad words, and costs a second a step on a long forced run.
ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,64}"  # Bounded, since models get stuck in runs of it.
_LARK_START = re.compile(r"(?m)^[ \t]*[?!]?start[ \t]*:(?!:=)")


def to_lark(spec: "StructuredOutputsParams") -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if spec.regex is not None:
        _check_regex(spec.regex)
        rules = f"start: /{regex_to_lark(spec.regex, '')}/" if spec.regex else 'start: ""'
    elif spec.choice is not None:
        rules = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, spec.choice))}"
    elif spec.grammar is not None:
        try:
            rules = spec.grammar if _LARK_START.search(spec.grammar) else any_to_lark(spec.grammar)
        except Exception as error:  # The converter raises plain Exception.
            problem = f"the grammar has no Lark rule `start`, and is not GBNF: {brief(str(error))}"
            raise InvalidParameterError("structured_outputs", problem) from None
    else:
        schema = {"type": "object"} if spec.json is None else spec.json
        rules = f"start: {json_rule(schema, _spacing(spec), spec.disable_additional_properties)}"
    return rules + ANY_SPELLING


def json_rule(schema: dict[str, Any], spacing: Mapping[str, Any], close_objects: bool) -> str:
    """The body of a rule. For `close_objects`, see `schemas.tightened`."""
    schema = tightened(rewritten(schema, close_objects), close_objects)
    # This replaces any `x-guidance` options in the schema: some let invalid output through.
    return f"%json {json.dumps({**schema, 'x-guidance': spacing})}"


def brief(message: str) -> str:
    """One of llguidance's messages as a short line."""
    # Drop its quote of the Lark text, which the user never wrote, and its hint at an unsafe option.
    message = re.sub(r"(?ms)^ *\d+ \| .*|<non-verbose/>|Enable 'coerce_one_of'[^\n]*", "", message)
    line = " ".join(message.split())
    return line if len(line) <= 300 else f"{line[:200]} ... {line[-95:]}"


def _check_regex(regex: str) -> None:
    """Refuse what would change its meaning between Lark's slashes."""
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise InvalidParameterError("structured_outputs", "the regex ends in a lone backslash")
    if re.search(r"\(\?[a-zA-Z]*x[a-zA-Z-]*[:)]", regex):
        raise InvalidParameterError("structured_outputs", "the regex flag x is not supported")


def _spacing(spec: "StructuredOutputsParams") -> dict[str, Any]:
    if spec.disable_any_whitespace or spec.whitespace_pattern == "":
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": spec.whitespace_pattern or _WHITESPACE}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
