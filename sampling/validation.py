"""The base of every set of options that users write: frozen, strict about names, terse in error."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from samplepool.sampling.errors import InvalidParameterError


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Real = Annotated[float, BeforeValidator(_refuse_bool)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise self._explain(error) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """A copy with some fields changed. Unlike pydantic's own, it validates them."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**given, **(update or {})})

    @classmethod
    def _explain(cls, error: ValidationError) -> InvalidParameterError:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error")
        if isinstance(cause, InvalidParameterError):
            return cause
        field = str(first["loc"][0]) if first["loc"] else cls.__name__
        if first["type"] == "extra_forbidden":
            return unknown_name(field, cls.model_fields)
        problem = str(cause) if cause else first["msg"].removeprefix("Input ")
        return InvalidParameterError(field, f"{problem}, got {_brief(first['input'])}")


def unknown_name(name: str, known: Iterable[str]) -> InvalidParameterError:
    close = difflib.get_close_matches(name[:100], list(known), n=1)
    hint = f"; did you mean {close[0]}?" if close else ""
    return InvalidParameterError(name[:100], f"unknown name{hint}")


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"  # Python refuses to print the largest ones.
    return reprlib.repr(value)
