"""Say in keywords that llguidance enforces what a JSON Schema says in others.

A rewritten schema never allows a value that the original forbids. A keyword that cannot be
rewritten stays where it is, and llguidance refuses it by name if the schema really uses it.
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from samplepool.sampling.grammar import keys, unions
from samplepool.sampling.grammar.formats import replace_content, replace_format
from samplepool.sampling.grammar.lookaheads import replace_lookaheads
from samplepool.sampling.grammar.probes import problem_with
from samplepool.sampling.grammar.references import (
    DATA,
    NAMED,
    Definitions,
    Schema,
    also,
    listed,
    named,
    subschemas,
    without,
)

_COMBINING = ("allOf", "anyOf", "oneOf")  # Their schemas describe the same value as their parent.
_WHOLE_DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]*)?")
_MOST_UNIQUE_ARRAYS = 512


def rewritten(schema: Schema, close_objects: bool) -> Schema:
    """A copy of `schema`. For `close_objects`, see `schemas.tightened`."""
    rewriter = _Rewriter(schema, close_objects, requires_all_tags=False)
    result = rewriter.run()
    # A union that names no tag keeps its optional ones wherever llguidance can do with them.
    if rewriter.has_undeclared_tags and "oneOf" in problem_with(result):
        return _Rewriter(schema, close_objects, requires_all_tags=True).run()
    return result


class _Rewriter:
    def __init__(self, root: Schema, close_objects: bool, requires_all_tags: bool) -> None:
        self.has_undeclared_tags = False
        self._root = root
        self._close_objects = close_objects
        self._requires_all_tags = requires_all_tags
        self._definitions = Definitions(root)
        self._endless = self._definitions.endless_references()
        self._has_key_patterns = any("patternProperties" in part for part in subschemas(root))

    def run(self) -> Schema:
        result: Schema = self._rewrite(self._root)
        # The list grows while this goes through it.
        added = {name: self._rewrite(schema) for name, schema in self._definitions.added}
        return {**result, "$defs": named(result, "$defs") | added} if added else result

    def _rewrite(self, schema: Any, outer_names: Sequence[str] = ()) -> Any:
        """`outer_names` are the keys that the schemas around this one list for the same value."""
        if isinstance(schema, list):
            return [self._rewrite(item, outer_names) for item in schema]
        if not isinstance(schema, dict):
            return schema
        # llguidance takes this annotation for a constraint, which no recursive reference may have.
        schema = without(schema, "deprecated") if schema.get("deprecated") is True else schema
        schema = replace_format(schema)
        schema = replace_content(schema, self._definitions)
        schema = replace_lookaheads(schema)
        schema = keys.replace_property_names(schema, self._definitions, self._close_objects)
        schema = self._replace_unique_items(schema)
        schema = self._replace_one_of(schema)
        if schema.get("not") in ({}, True):  # zod's `never` and `undefined`.
            schema = also(without(schema, "not"), False)
        names: list[str] = []
        if self._has_key_patterns or "patternProperties" in schema:
            names = [*outer_names, *self._names_in(schema, ("allOf",))]
            in_any_branch = dict.fromkeys([*names, *self._names_in(schema, _COMBINING)])
            schema = keys.replace_used_up_patterns(schema, list(in_any_branch))
        result = dict(self._replace_reference(schema, names))
        for key, value in result.items():
            if key in NAMED and isinstance(value, dict):
                result[key] = {name: self._rewrite(part) for name, part in value.items()}
            elif key not in DATA:
                result[key] = self._rewrite(value, names if key in _COMBINING else ())
        return result

    def _replace_reference(self, schema: Schema, names: list[str]) -> Schema:
        reference = schema.get("$ref")
        target = self._definitions.target(reference)
        if target is None or not isinstance(reference, str):
            return schema
        if reference in self._endless:
            return also(without(schema, "$ref"), False)
        if names and isinstance(target, dict):
            names = list(dict.fromkeys(names))
            changed = keys.replace_used_up_patterns(target, names)
            if changed is not target:
                return {**schema, "$ref": self._definitions.add((reference, tuple(names)), changed)}
        if not _WHOLE_DEFINITION.fullmatch(reference):  # Rewriting may move what it points to.
            return {**schema, "$ref": self._definitions.add(reference, target)}
        return schema

    def _names_in(self, schema: Schema, through: Sequence[str]) -> list[str]:
        """The keys that it lists, with those of its references and of these keywords' schemas."""
        names = []
        parts: list[Any] = [schema]
        seen = set()
        for part in parts:
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                names += keys.names_in(part)
                parts.append(self._definitions.target(part.get("$ref")))
                parts += [inner for keyword in through for inner in listed(part, keyword)]
        return names

    def _replace_one_of(self, schema: Schema) -> Schema:
        tag = unions.find_tag(schema, self._definitions)
        if tag is None:
            return schema
        if self._requires_all_tags or tag == unions.declared_tag(schema):
            return unions.require_tag(schema, tag, self._definitions)
        self.has_undeclared_tags = True
        return schema

    def _replace_unique_items(self, schema: Schema) -> Schema:
        """A grammar has no memory, so it can keep items apart only by listing the arrays."""
        if "uniqueItems" not in schema:
            return schema
        rest = without(schema, "uniqueItems")
        if schema["uniqueItems"] is False or schema.get("maxItems") in (0, 1):
            return rest
        values = self._definitions.values(schema.get("items"))
        if values is None or len(values) > _MOST_UNIQUE_ARRAYS or "prefixItems" in schema:
            return schema
        distinct = [value for index, value in enumerate(values) if value not in values[:index]]
        most = schema.get("maxItems")
        sizes = range(min(len(distinct), most if isinstance(most, int) else len(distinct)) + 1)
        # In any order if those are few enough, and otherwise in the schema's.
        ways: list[Any] = [(math.perm, itertools.permutations), (math.comb, itertools.combinations)]
        for count, arrange in ways:
            if sum(count(len(distinct), size) for size in sizes) <= _MOST_UNIQUE_ARRAYS:
                arrays = [list(items) for size in sizes for items in arrange(distinct, size)]
                other_types = ["null", "boolean", "number", "string", "object"]
                options = [{"enum": arrays}, {"type": other_types}]
                return also(without(rest, "items"), {"anyOf": options})
        return schema
