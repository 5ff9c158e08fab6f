"""The base class and the checks for every set of options that users write."""

import difflib
import json
import reprlib
from collections.abc import Iterable, Mapping, Sized
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from samplepool.sampling.errors import InvalidParameterError


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Real = Annotated[float, BeforeValidator(_refuse_bool)]


class _FirstErrorOnly:
    """Stops pydantic at a list's first bad item. Describing all would hold the GIL for seconds."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return {**handler(source), "fail_fast": True}


FAIL_FAST = _FirstErrorOnly()

MAX_JSON_DEPTH = 64


class FrozenDict(dict[Any, Any]):
    """A dict that refuses changes, so that what was checked is what reaches the workers."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("this is part of frozen options; make new ones with model_copy")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def _refuse_other_keys(value: object) -> object:
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        raise ValueError("should have names as its keys")
    return value


NAMED = BeforeValidator(_refuse_other_keys)  # Marks a field that holds other `Options`.


def at_most(limit: int) -> BeforeValidator:
    """A limit on length that is checked before the items are, so that it refuses quickly."""

    def check(value: object) -> object:
        if isinstance(value, Sized) and len(value) > limit:
            raise ValueError(f"should have at most {limit} items")
        return value

    return BeforeValidator(check)


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("has a lone surrogate, which is not valid text") from None
    return text


def plain_json(value: object, max_characters: int) -> Any:
    """A copy of `value`, which must be JSON data of bounded size: no objects, and so no code."""
    # Level by level and not by recursion, so that a deep or cyclic value is refused early.
    level = [value]
    items = 0
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        items += sum(map(len, nested))
        if items > max_characters:
            raise ValueError(f"is over {max_characters} characters of JSON")
        level = []
        for container in nested:
            level.extend(container.values() if isinstance(container, dict) else container)
    if nested:
        raise ValueError(f"is nested more than {MAX_JSON_DEPTH} deep")
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError):
        raise ValueError("should hold only JSON data, with finite numbers") from None
    if len(text) > max_characters:
        raise ValueError(f"is over {max_characters} characters of JSON")
    return json.loads(check_text(text), object_pairs_hook=FrozenDict)


class Options(BaseModel):
    """A frozen pydantic model that takes keywords and refuses names that it does not know.

    Raises:
        InvalidParameterError: For the first bad value, in one line that names its field.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        if len(values) > 256:  # pydantic would describe every one that it does not know.
            known = type(self).model_fields
            raise unknown_name(next(name for name in values if name not in known), known)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise self._explain(error) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields changed. Unlike pydantic's own, it validates them."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **(update or {})})

    def _replace(self, **valid: Any) -> Self:
        """A copy with values that are known to be good, which spares checking the others again."""
        return super().model_copy(update=valid)

    @classmethod
    def _plain(cls, options: Self) -> Self:
        """The same values, in this very class. A user's subclass may not reach another process."""
        if type(options) is cls:
            return options
        return cls.model_construct(**{name: getattr(options, name) for name in cls.model_fields})

    @classmethod
    def _explain(cls, error: ValidationError) -> InvalidParameterError:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        field = str(first["loc"][0]) if first["loc"] else cls.__name__
        if isinstance(cause, InvalidParameterError):
            # Options within options are named from the outside in.
            nested = first["loc"] and cause.field != field
            return InvalidParameterError(field, str(cause)) if nested else cause
        if first["type"] == "extra_forbidden":
            return unknown_name(field, cls.model_fields)
        problem = str(cause) if cause else first["msg"].removeprefix("Input ")
        if first["type"] == "tuple_type":  # JSON and YAML know only lists.
            problem = "should be a valid list"
        return InvalidParameterError(field, f"{problem}, got {_brief(first['input'])}")


def unknown_name(name: str, known: Iterable[str]) -> InvalidParameterError:
    """The error for a misspelt name, which suggests the closest known one."""
    close = difflib.get_close_matches(name[:100], list(known), n=1)
    hint = f"; did you mean {close[0]}?" if close else ""
    return InvalidParameterError(name[:100], f"unknown name{hint}")


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"  # Python refuses to print the largest ones.
    return reprlib.repr(value)
