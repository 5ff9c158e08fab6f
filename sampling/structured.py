"""The shape that a request asks its output to have."""

import json
import warnings
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import FAIL_FAST, Options, at_most, check_text, plain_json

MAX_GRAMMAR_CHARACTERS = 2**18
KINDS = ("json", "json_object", "regex", "choice", "grammar")

Source = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS), AfterValidator(check_text)]

# The field's name is vLLM's. What it hides is a deprecated method of pydantic's.
warnings.filterwarnings("ignore", 'Field name "json" in "StructuredOutputsParams"')


class StructuredOutputsParams(Options):
    """The shape that the output must have. Give exactly one of the first five fields.

    Args:
        json: A JSON Schema, as a dict, as text or as a pydantic model class.
        json_object: True for any JSON object.
        regex: A regular expression that the whole output matches.
        choice: Strings, of which the output is one.
        grammar: A grammar in Lark with the rule `start`, or in GBNF.
        disable_any_whitespace: For JSON, allow no optional whitespace.
        disable_additional_properties: For a schema, an object that lists properties has no others
            unless it says so.
        whitespace_pattern: For JSON, a regular expression for the optional whitespace.

    Raises:
        InvalidParameterError: If the fields conflict, or a value is malformed or too long. Whether
            the grammar compiles is checked only when the request joins a pool or a batch.
    """

    json: dict[str, Any] | None = None  # type: ignore[assignment]
    json_object: bool | None = None
    regex: Source | None = None
    choice: (
        Annotated[
            tuple[Source, ...], FAIL_FAST, Field(min_length=1), at_most(MAX_GRAMMAR_CHARACTERS)
        ]
        | None
    ) = None
    grammar: Source | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: Source | None = None

    @field_validator("json", mode="before")
    @classmethod
    def _read_schema(cls, schema: object) -> object:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema = schema.model_json_schema()
        if isinstance(schema, str):
            if len(schema) > MAX_GRAMMAR_CHARACTERS:
                raise ValueError(f"is over {MAX_GRAMMAR_CHARACTERS} characters")
            try:
                schema = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"is not JSON ({error})") from None
        return schema

    @field_validator("json")
    @classmethod
    def _only_data(cls, schema: dict[str, Any] | None) -> Any:
        return plain_json(schema, MAX_GRAMMAR_CHARACTERS)

    @field_validator("choice")
    @classmethod
    def _check_total_length(cls, choice: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if sum(map(len, choice or ())) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"is over {MAX_GRAMMAR_CHARACTERS} characters in all")
        return choice

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        given = [kind for kind in KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            problem = f"give exactly one of {', '.join(KINDS)}"
            raise InvalidParameterError("structured_outputs", problem)
        spacings = [self.disable_any_whitespace, self.whitespace_pattern is not None]
        is_json = given[0] in ("json", "json_object")
        if all(spacings) or (any(spacings) and not is_json):
            problem = "disable_any_whitespace and whitespace_pattern are for JSON, one at a time"
            raise InvalidParameterError("structured_outputs", problem)
        if self.disable_additional_properties and self.json is None:
            problem = "disable_additional_properties is for a JSON Schema"
            raise InvalidParameterError("structured_outputs", problem)
        return self
