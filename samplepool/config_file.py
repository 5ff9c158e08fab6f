"""Read a file of options, in YAML or JSON.

YAML guesses the type of an unquoted value from its spelling, so that `no` and `12:30` are not text.
Here the option decides. In a schema's data, YAML 1.2 does, which guesses the least.
"""

import json
import re
import reprlib
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.jobs.inputs.reading import excerpt
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams


class _Holds(Enum):
    """What belongs at a place in the file."""

    OPTIONS = auto()  # Also the value of an option that is a number or a switch.
    TEXT = auto()
    DATA = auto()  # Any JSON value in a schema.
    ARGUMENTS = auto()  # Any JSON value for a plugin.
    SCHEMA = auto()  # Also the value of a keyword that is a number or a switch.
    NAMED_SCHEMAS = auto()


_SCHEMA_KEYWORDS = {
    **dict.fromkeys(("const", "enum", "default", "examples"), _Holds.DATA),
    **dict.fromkeys(("type", "required", "pattern", "format", "title", "description"), _Holds.TEXT),
    **dict.fromkeys(
        ("properties", "patternProperties", "$defs", "definitions"), _Holds.NAMED_SCHEMAS
    ),
}
_TEXTLESS_TYPES = ("boolean", "integer", "number")
_FREE_TEXT_OPTIONS = ("stop", "bad_words", "structured_outputs")
_TAG = "tag:yaml.org,2002:"
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
# YAML 1.1, which PyYAML reads, and 1.2 agree on these.
_SAME_IN_BOTH = re.compile(r"(?i)true|false|null|~|0x[0-9a-f]+|[-+]?\.inf|\.nan")
_REST_OF_LINE = re.compile(r"[^\r\n\0]*")
# What a line at which YAML gives up may hold, and what to do about it.
_ADVICE = {
    r"\t": "it has a tab, where YAML needs spaces",
    r"\xa0": "it has a no-break space, where YAML needs a plain one",
    r"^\W*```": "remove the Markdown fence",
    r"^\W*(//|/\*)": "a comment starts with #",
    r'".*\\': "put text that has backslashes in single quotes",
    r"[:\-,\[] *[#*&!%@`|>]|: .*:|: *[\[{].*[\]}]\S": "if a value is text, quote it",
}


def read_config(path: Path) -> tuple[dict[Any, Any], list[str]]:
    """The file's options, not yet checked, and warnings. Raises InvalidParameterError."""
    warnings: list[str] = []
    try:
        content = path.read_bytes()
        try:  # PyYAML cannot read all of JSON: tabs, for one.
            options = parse_json(content, "config")
        except json.JSONDecodeError:
            loader = _ConfigLoader(content, path, warnings)
            options = loader.options()
    except InvalidParameterError:
        raise
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidParameterError("config", f"cannot read {path}: {_explain(error)}") from None
    if not isinstance(options, dict):
        problem = (
            f"should map option names to values, as in `top_p: 0.9`, got {reprlib.repr(options)}"
        )
        raise InvalidParameterError("config", f"{path} {problem}")
    if not options:
        warnings.append(f"The config {str(path)!r} is empty: it sets no options")
    return options, warnings


def parse_json(text: str | bytes, field: str) -> Any:
    """Like json.loads, but a key with two values is an InvalidParameterError about `field`."""

    def as_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise InvalidParameterError(field, f"{excerpt(key)} is given twice")
            found[key] = value
        return found

    return json.loads(text, object_pairs_hook=as_dict)


class _ConfigLoader(yaml.SafeLoader):
    """PyYAML finds the structure, and this gives the values their types."""

    def __init__(self, content: bytes, path: Path, warnings: list[str]) -> None:
        super().__init__(content)
        self._path = path
        self._warnings = warnings
        self._untyped: set[yaml.Node] = set()  # Scalars with neither quotes nor a tag.
        self._values: dict[tuple[yaml.Node, _Holds], Any] = {}  # Aliases would multiply the work.

    def options(self) -> Any:
        root = self.get_single_node()
        if root is None or root.tag == f"{_TAG}null":
            return {}
        return self._value(root, _Holds.OPTIONS, ())

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_scalar_node(anchor)
        if event.implicit[0]:
            self._untyped.add(node)
        return node

    def _value(self, node: yaml.Node, holds: _Holds, keys: tuple[str, ...]) -> Any:
        """`keys` leads from the top of the file to the node. It has "-" for an item of a list."""
        if (node, holds) in self._values:
            return self._values[node, holds]
        value: Any
        if node in self._untyped:
            value = self._untyped_scalar(node, holds, keys)
        elif isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            value = self._mapping(node, holds, keys)
        elif isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
            value = [self._value(item, holds, (*keys, "-")) for item in node.value]
        else:
            value = self._as_yaml_1_1(node)
        self._values[node, holds] = value
        return value

    def _mapping(self, node: yaml.Node, holds: _Holds, keys: tuple[str, ...]) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        is_textless = any(
            key.value == "type" and value.value in _TEXTLESS_TYPES for key, value in node.value
        )
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _error_at(key_node, "a key is not a name; if the value is text, quote it")
            if key_node.tag == f"{_TAG}merge":
                merged |= self._merged(value_node, holds, keys)
                continue
            name = key_node.value
            inner = _held_under(name, holds)
            if is_textless and (holds, inner) == (_Holds.SCHEMA, _Holds.DATA):
                inner = _Holds.SCHEMA  # Beside `type: boolean`, `const: yes` is a switch.
            value = self._value(value_node, inner, (*keys, name))
            # The keys of JSON are text. Among the options, token ids are keys too.
            is_id = holds is _Holds.OPTIONS and key_node.tag == f"{_TAG}int"
            key = self._value(key_node, holds, keys) if is_id else name
            if key in own:
                self._refuse_repeat(key_node, keys, is_same=own[key] == value)
            own[key] = value
        return merged | own

    def _merged(self, node: yaml.Node, holds: _Holds, keys: tuple[str, ...]) -> dict[Any, Any]:
        """What `<<` brings in. Of several mappings, the first wins."""
        sources = self._value(node, holds, keys)
        merged: dict[Any, Any] = {}
        for source in reversed(sources) if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                raise _error_at(node, "<< takes a mapping, or a list of them")
            merged |= source
        return merged

    def _refuse_repeat(self, key: yaml.Node, keys: tuple[str, ...], is_same: bool) -> None:
        if not keys:
            raise InvalidParameterError(key.value[:100], f"is given twice in {self._path}")
        option = _option_of(keys)
        if option == "replica_groups" and len(keys) == 2:  # A forgotten dash joins two groups.
            problem = (
                f"a group in {self._path} has {key.value} twice; each group starts with a dash"
            )
            raise InvalidParameterError(option, problem)
        if not is_same:
            problem = f"{excerpt(key.value)} is given twice ({self._place(key)})"
            raise InvalidParameterError(option, problem)

    def _untyped_scalar(self, node: yaml.Node, holds: _Holds, keys: tuple[str, ...]) -> Any:
        text = node.value
        if not text:
            self._report_empty(node, keys)
            return None
        if holds is _Holds.TEXT:
            return self._text(node, keys)
        value = self._as_yaml_1_2(node)
        if node.tag not in (f"{_TAG}bool", f"{_TAG}int", f"{_TAG}float"):
            return value
        old_value = self._as_yaml_1_1(node)
        if value == old_value or text.lower() == ".nan":
            return value
        old_text = json.dumps(old_value)
        if holds is _Holds.DATA:
            self._warn(node, keys, f"{text} is read as {value!r}, not as YAML 1.1's {old_text}")
            return value
        # Elsewhere stored configs keep their meaning, and with it their tokens.
        if not isinstance(value, str):
            self._warn(node, keys, f"{text} is read as octal, so {old_text}; remove the zeros")
        elif holds is _Holds.ARGUMENTS:
            self._warn(node, keys, f"{text} is read as {old_text}; quote it if it is text")
        return old_value

    def _text(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        text = node.value
        is_free_text = _option_of(keys) in _FREE_TEXT_OPTIONS
        if is_free_text and re.match(r"\s+#\S", _rest_of_line(node.end_mark)):
            self._warn(node, keys, f"the value ends at {excerpt(text)}; quote it if it holds the #")
        # `stop: null` and `stop: false` ask for no such text. A schema's `type: null` does.
        is_whole_option = keys[-1] not in ("-", "type")
        if is_whole_option and re.fullmatch(r"(?i)null|~|true|false", text):
            return self._as_yaml_1_1(node)
        return text

    def _report_empty(self, node: yaml.Node, keys: tuple[str, ...]) -> None:
        comment = _rest_of_line(node.end_mark).strip()
        problem = "the value is empty; write null if it has none, or quote it if it is text"
        if comment.startswith("#") and _option_of(keys) in _FREE_TEXT_OPTIONS:
            problem = f"the value is empty, since {excerpt(comment)} is a comment; quote it"
        # `###` is a common stop string, and an unlikely comment.
        is_word = _option_of(keys) in ("stop", "bad_words")
        if is_word and (keys[-1] == "-" or re.match(r"##|#$", comment)):
            raise InvalidParameterError(keys[0], f"{problem} ({self._place(node)})")
        self._warn(node, keys, problem)

    def _as_yaml_1_2(self, node: yaml.Node) -> Any:
        text = node.value
        if _DECIMAL.fullmatch(text):
            return int(text)
        if re.fullmatch(r"0o[0-7]+", text):
            return int(text, 8)
        if _FLOAT.fullmatch(text):
            return float(text)
        return self._as_yaml_1_1(node) if _SAME_IN_BOTH.fullmatch(text) else text

    def _as_yaml_1_1(self, node: yaml.Node) -> Any:
        try:
            value = self.construct_document(node)
        except (ValueError, LookupError, AttributeError):
            raise _error_at(node, "the value does not fit its type; quote it") from None
        if isinstance(value, str):  # PyYAML leaves an escaped pair of surrogates as two characters.
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return value

    def _warn(self, node: yaml.Node, keys: tuple[str, ...], problem: str) -> None:
        name = ".".join(key for key in keys if key != "-")
        self._warnings.append(f"{repr(name)[1:-1]}: {problem} ({self._place(node)})")

    def _place(self, node: yaml.Node) -> str:
        return f"line {node.start_mark.line + 1} of {str(self._path)!r}"


def _option_of(keys: tuple[str, ...]) -> str:
    return keys[0].replace("-", "_") if keys else ""


def _held_under(key: str, parent: _Holds) -> _Holds:
    if parent in (_Holds.DATA, _Holds.ARGUMENTS):
        return parent
    if parent is _Holds.SCHEMA:
        return _SCHEMA_KEYWORDS.get(key, parent)
    if parent is _Holds.NAMED_SCHEMAS or key == "json":
        return _Holds.SCHEMA
    if key == "args":
        return _Holds.ARGUMENTS
    return _Holds.TEXT if key.replace("-", "_") in _text_options() else _Holds.OPTIONS


@cache
def _text_options() -> set[str]:
    """The options, at any depth, that take text or a list of it."""
    names: set[str] = set()
    for options in (SamplingParams, PoolConfig):
        schema = options.model_json_schema()
        for part in (schema, *schema.get("$defs", {}).values()):
            fields = part.get("properties", {})
            names |= {name for name, field in fields.items() if _takes_text(field)}
    return names


def _takes_text(schema: dict[str, Any]) -> bool:
    if "anyOf" in schema:
        return _takes_text(schema["anyOf"][0])
    return _takes_text(schema["items"]) if "items" in schema else schema.get("type") == "string"


def _rest_of_line(mark: Any) -> str:
    match = _REST_OF_LINE.match(mark.buffer, mark.pointer)
    return match[0] if match else ""


def _error_at(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply, or an alias contains itself"
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return " ".join(str(error).split())
    mark: Any = error.problem_mark
    problem = ", ".join(filter(None, (error.context, error.problem)))
    # YAML often gives up a line after the mistake.
    lines = mark.buffer.rstrip("\0").splitlines()
    for pattern, advice in _ADVICE.items():
        for line in reversed(lines[max(mark.line - 1, 0) : mark.line + 1]):
            if re.search(pattern, line[:1000]):
                return f"{problem} in line {mark.line + 1}; see {excerpt(line)}: {advice}"
    return f"{problem} in line {mark.line + 1}"
