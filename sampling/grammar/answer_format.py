"""How a chat's output divides into reasoning, text and tool calls."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from samplepool.sampling.validation import FAIL_FAST, NAMED, Options, at_most, plain_json

MAX_TOOLS = 1024
MAX_PARAMETERS_CHARACTERS = 2**18


class CallableTool(Options):
    """A function that the model may call."""

    # Formats write a name with no quotes or escapes.
    name: str = Field(pattern=r"^[A-Za-z0-9_./:-]{1,128}$")
    parameters: dict[str, Any] | None = None  # A JSON Schema.
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _only_data(cls, schema: dict[str, Any] | None) -> Any:
        return plain_json(schema, MAX_PARAMETERS_CHARACTERS)


class AnswerFormat(Options):
    """A chat puts this in its result's `params`, which then replay it from its token ids alone."""

    tools: Annotated[tuple[Annotated[CallableTool, NAMED], ...], FAIL_FAST, at_most(MAX_TOOLS)] = ()
    # "allowed" is "auto" for some of the prompt's tools only, and so takes a grammar.
    calls: Literal["auto", "allowed", "required"] = "auto"
    parallel_tool_calls: bool = True
    # Where the prompt ends: "before" any reasoning, "inside" it, or "after" it.
    # None if reasoning stays in the text.
    reasoning: Literal["before", "inside", "after"] | None = None
    include_reasoning: bool = True
