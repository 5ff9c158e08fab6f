"""Follow a JSON Schema's `$ref`s, and add definitions to it."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# Keywords that hold data, and those that map names to schemas. Any other keyword is taken to hold
# schemas, since a $ref may point into it.
DATA = ("const", "enum", "default", "examples")
NAMED = ("properties", "patternProperties", "$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
MOST_HOPS = 16  # How far a search goes through references and unions, which may form a cycle.


class Definitions:
    """Looks up references of the form `#/a/b`. Any other kind is left to llguidance."""

    def __init__(self, root: Schema) -> None:
        self.added: list[tuple[str, Any]] = []  # New entries for the root's `$defs`.
        self._root = root
        self._added_by_reference: dict[str, Any] = {}
        self._reference_by_key: dict[Hashable, str] = {}
        # An inner `$id` changes what the references below it mean.
        inner = (part for part in subschemas(root) if part is not root)
        self._is_one_document = not any("$id" in part for part in inner)

    def target(self, reference: Any) -> Any:
        """What it points to, or None."""
        if not (isinstance(reference, str) and self._is_one_document):
            return None
        if reference in self._added_by_reference:
            return self._added_by_reference[reference]
        start, *steps = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        for step in steps:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        return found

    def resolved(self, schema: Any) -> Any:
        """The schema that this one stands for, if it is no more than a reference."""
        for _ in range(MOST_HOPS):
            if keywords(schema) == {"$ref"}:
                schema = self.target(schema["$ref"])
            elif keywords(schema) == {"allOf"} and len(listed(schema, "allOf")) == 1:
                [schema] = schema["allOf"]
            else:
                break
        return schema

    def add(self, key: Hashable, schema: Any) -> str:
        """A reference to `schema`, or to the one that was added under this key before."""
        if key not in self._reference_by_key:
            name = f"samplepool-{len(self.added)}"
            self.added.append((name, schema))
            self._reference_by_key[key] = f"#/$defs/{name}"
            self._added_by_reference[f"#/$defs/{name}"] = schema
        return self._reference_by_key[key]

    def values(self, schema: Any, hops: int = MOST_HOPS) -> list[Any] | None:
        """The values that a schema lists, or None if it does anything but list values."""
        schema = self.resolved(schema)
        said = keywords(schema) - {"type"}
        if said == {"const"}:
            values = [schema["const"]]
        elif said == {"const", "enum"}:
            values = [value for value in listed(schema, "enum") if value == schema["const"]]
        elif said == {"enum"}:
            values = listed(schema, "enum")
        elif said == {"anyOf"} and hops:
            parts = [self.values(part, hops - 1) for part in listed(schema, "anyOf")]
            if None in parts:
                return None
            values = [value for part in parts for value in part or ()]
        elif keywords(schema) == {"type"} and schema["type"] in ("boolean", "null"):
            values = [False, True, None]
        else:
            return None
        return [value for value in values if _has_type(value, schema)]

    def endless_references(self) -> set[str]:
        """Those whose every value would have to contain another such value, and so never end."""
        used = {
            part["$ref"] for part in subschemas(self._root) if isinstance(part.get("$ref"), str)
        }
        users = defaultdict(list)
        for reference in used:
            for part in subschemas(self.target(reference)):
                users[str(part.get("$ref"))].append(reference)
        endless = set(used)
        to_check = list(used)
        while to_check:
            reference = to_check.pop()
            if reference in endless and not _needs_any(self.target(reference), endless):
                endless.remove(reference)
                to_check += users[reference]
        return endless


def keywords(schema: Any) -> set[str]:
    """Those that may constrain a value."""
    return schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else set()


def listed(schema: Schema, keyword: str) -> list[Any]:
    """A keyword's list. A value of any other type is left for llguidance to refuse."""
    value = schema.get(keyword)
    return list(value) if isinstance(value, list) else []


def named(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return dict(value) if isinstance(value, dict) else {}


def without(schema: Schema, *unwanted: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in unwanted}


def also(schema: Schema, *others: Any) -> Schema:
    """A schema for the values that meet `schema` and all the others."""
    present = schema.get("allOf", [])
    return {**schema, "allOf": [*present, *others]} if isinstance(present, list) else schema


def subschemas(schema: Any) -> Iterator[Schema]:
    """It and all that are written inside it."""
    to_visit = [schema]
    while to_visit:
        part = to_visit.pop()
        if isinstance(part, list):
            to_visit += part
        elif isinstance(part, dict):
            yield part
            for keyword, value in part.items():
                if keyword in NAMED:
                    to_visit += named(part, keyword).values()
                elif keyword not in DATA:
                    to_visit.append(value)


def _has_type(value: Any, schema: Schema) -> bool:
    names = listed(schema, "type") or [schema.get("type")]
    kind = dict if isinstance(value, dict) else type(value)  # Not a bool for an int.
    return "type" not in schema or any(kind in _TYPES.get(str(name), ()) for name in names)


def _needs_any(schema: Any, references: set[str]) -> bool:
    """Whether every value of the schema is, or contains, a value of one of these references."""
    if not isinstance(schema, dict):
        return False
    needed = listed(schema, "allOf")
    if schema.get("type") == "object":
        required = listed(schema, "required")
        needed += [part for name, part in named(schema, "properties").items() if name in required]
    if schema.get("type") == "array" and isinstance(least := schema.get("minItems"), int):
        needed += [*listed(schema, "prefixItems"), schema.get("items")][:least]
    unions = filter(None, (listed(schema, "anyOf"), listed(schema, "oneOf")))
    return (
        str(schema.get("$ref")) in references
        or any(_needs_any(part, references) for part in needed)
        or any(all(_needs_any(part, references) for part in union) for union in unions)
    )
