"""Rewrite the usual patterns that look ahead, which llguidance's regexes cannot do.

Whatever is not recognized here stays as it is, and llguidance refuses it by name.
"""

import re

from samplepool.sampling.grammar.references import Schema, also, without

# A regex that matches one character: a class, an escape or a literal.
CHARACTER = r"(?:\[(?:\\.|[^\]\[\\])+\]|\\[^a-zA-Z0-9]|\\[dDwWsSnrt]|[^\\()\[\]{}*+?|^$.])"
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_PYDANTIC_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*")
    + r"(?:\\d\*\\\.\?\\d(?:\*|\{0,(?P<only_places>\d+)\}0\*)\$"
    + r"|\(\?:\\d\{0,(?P<digits>\d{1,3})\}\|\(\?=\[\\d\.\]\{1,\d+\}0\*\$\)"
    + r"(?:\\d\*\\\.\\d\*|\\d\{0,(?P=digits)\}\\\.\\d\{0,(?P<places>\d+)\})0\*\$\))"
)
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_DURATION = [
    r"^P(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
    "[^PT]$",
]


def replace_lookaheads(schema: Schema) -> Schema:
    pattern = schema.get("pattern")
    patterns = _plain_patterns(pattern) if isinstance(pattern, str) else None
    if not patterns:
        return schema
    return also(without(schema, "pattern"), *({"pattern": each} for each in patterns))


def _plain_patterns(pattern: str) -> list[str] | None:
    """Patterns such that a string that matches all of them matches `pattern`."""
    if pattern == _ZOD_DURATION:
        return _DURATION
    if decimal := _PYDANTIC_DECIMAL.fullmatch(pattern):
        return [f"^[+-]?({_decimal(decimal)})$"]
    # At the start of a string, looking ahead is the same as a second pattern.
    conditions = []
    rest = pattern.removeprefix("^")
    while rest.startswith(("(?=", "(?!")) and (end := _end_of_group(rest)):
        ahead = rest[3 : end - 1].removeprefix("^")
        condition = f"^(?:{ahead})" if rest[2] == "=" else _opposite(ahead)
        if condition is None:
            return None
        conditions.append(condition)
        rest = rest[end:]
    if not conditions or rest.startswith(("*", "+", "?", "{")):
        return None
    return [f"^{rest}", *conditions]


def _end_of_group(pattern: str) -> int | None:
    depth = 0
    for piece in _PIECE.finditer(pattern):
        depth += {"(": 1, ")": -1}.get(piece[0], 0)
        if not depth:
            return piece.end()
    return None


def _opposite(ahead: str) -> str | None:
    """A pattern for strings that do not start with a match of `ahead`."""
    if ahead == "$":
        return r"[\s\S]"
    if found := re.fullmatch(rf"({CHARACTER})\*\$", ahead):  # Only such characters.
        return _other_than(found[1])
    if found := re.fullmatch(rf"\.\*({CHARACTER})", ahead):  # One anywhere.
        return f"^{_other_than(found[1])}*$"
    if found := re.fullmatch(rf"\.\*({CHARACTER})(?:\1|\{{2\}})", ahead):  # Two in a row.
        return f"^(?:{found[1]}?{_other_than(found[1])})*{found[1]}?$"
    if found := re.fullmatch(rf"\.\*({CHARACTER})\$", ahead):  # One at the end.
        return f"^$|{_other_than(found[1])}$"
    if re.fullmatch(f"{CHARACTER}{{1,64}}", ahead):  # A prefix.
        options = []
        prefix = ""
        for character in re.findall(CHARACTER, ahead):
            options += [f"^{prefix}$", f"^{prefix}{_other_than(character)}"]
            prefix += character
        return "|".join(options)
    return None


def _other_than(character: str) -> str:
    return f"[^{character}]"  # Rust's classes nest.


def _decimal(found: re.Match[str]) -> str:
    """pydantic's own pattern lets through strings that its `Decimal` rejects."""
    if found["digits"] is None:
        return "[0-9]+" + _fraction(found["only_places"])
    digits = int(found["digits"])
    if found["places"] is not None:
        fraction = _fraction(found["places"])
        return f"[0-9]{{1,{digits}}}{fraction}" if digits else "0" + fraction.removesuffix("?")
    lengths = range(1, digits + 1)
    return "|".join(f"[0-9]{{{length}}}{_fraction(str(digits - length))}" for length in lengths)


def _fraction(most_places: str | None) -> str:
    return "" if most_places == "0" else rf"(\.[0-9]{{1,{most_places or ''}}})?"
