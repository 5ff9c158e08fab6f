"""Turn a tagged `oneOf` into an `anyOf`.

llguidance takes a `oneOf` only if it can prove that no value meets two branches. Where the tags
have defaults, `{}` meets them all. Output that always has its tag meets exactly one.
"""

from typing import Any

from samplepool.sampling.grammar.references import (
    MOST_HOPS,
    Definitions,
    Schema,
    keywords,
    listed,
    named,
    without,
)


def declared_tag(schema: Schema) -> str | None:
    """The property that the union's `discriminator` names. pydantic requires it in any case."""
    tag = named(schema, "discriminator").get("propertyName")
    return tag if isinstance(tag, str) else None


def find_tag(schema: Schema, definitions: Definitions) -> str | None:
    """A property whose value tells the branches of the `oneOf` apart."""
    branches = [_objects(part, definitions, MOST_HOPS) for part in listed(schema, "oneOf")]
    if not branches or not all(branches) or "anyOf" in schema:
        return None
    for tag in [declared_tag(schema), *named(branches[0][0], "properties")]:
        if tag is not None and _tells_apart(tag, branches, definitions):
            return tag
    return None


def require_tag(schema: Schema, tag: str, definitions: Definitions) -> Schema:
    branches = [_requiring(branch, tag, definitions) for branch in schema["oneOf"]]
    # The keywords keep their order, since it decides that of the properties.
    renamed = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
    # llguidance would take `discriminator` for a constraint, which no recursive union may have.
    return without({**renamed, "anyOf": branches}, "discriminator")


def _union_keyword(schema: Schema) -> str | None:
    if "properties" in schema:
        return None
    return next((keyword for keyword in ("oneOf", "anyOf") if listed(schema, keyword)), None)


def _objects(branch: Any, definitions: Definitions, hops: int) -> list[Schema]:
    """The object schemas of a branch, which may be a union itself. None if it has other values."""
    branch = definitions.resolved(branch)
    if not (isinstance(branch, dict) and hops):
        return []
    if keyword := _union_keyword(branch):
        objects = []
        for part in branch[keyword]:
            if not (found := _objects(part, definitions, hops - 1)):
                return []
            objects += found
        return objects
    return [branch] if branch.get("type") == "object" else []


def _tells_apart(tag: str, branches: list[list[Schema]], definitions: Definitions) -> bool:
    taken: list[Any] = []
    for objects in branches:
        own: list[Any] = []
        for schema in objects:
            values = definitions.values(named(schema, "properties").get(tag))
            if values is None or any(value in taken for value in values):
                return False
            own += values
        taken += own
    return True


def _requiring(branch: Schema, tag: str, definitions: Definitions) -> Schema:
    objects = _objects(branch, definitions, MOST_HOPS)
    if all(tag in listed(schema, "required") for schema in objects):
        return branch
    if keywords(branch) == {"$ref"}:
        # A copy, because the definition may be used elsewhere, and a recursive reference cannot
        # have other keywords beside it.
        target = _requiring(definitions.target(branch["$ref"]), tag, definitions)
        return {"$ref": definitions.add((branch["$ref"], tag), target)}
    if keyword := "allOf" if keywords(branch) == {"allOf"} else _union_keyword(branch):
        return {**branch, keyword: [_requiring(part, tag, definitions) for part in branch[keyword]]}
    return {**branch, "required": [*listed(branch, "required"), tag]}
