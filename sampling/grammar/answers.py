"""What a shard is told of a chat's answer: its reasoning, its tool calls and its structure."""

from dataclasses import dataclass
from typing import Literal

from samplepool.sampling.grammar.answer_format import CallableTool
from samplepool.sampling.structured import StructuredOutputsParams

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """Calls are `opening`, `lead`, each `call` with a `separator` between two, and `closing`.

    The texts may hold {name}, {arguments}, {id}, and {space} for a space that may be left out.
    """

    opening: str
    lead: str = ""
    call: str
    separator: str | None  # None if a turn has one call at most.
    closing: str = ""
    arguments: Literal["json", "xml", "gemma"] = "json"
    may_follow_text: bool = True
    markers: tuple[str, ...] = ()  # The parts that a tokenizer may have special tokens for.


@dataclass(frozen=True, kw_only=True)
class CallRules:
    syntax: CallSyntax
    tools: tuple[CallableTool, ...]  # One that is not strict takes any arguments.
    is_required: bool
    is_parallel: bool


@dataclass(frozen=True, kw_only=True)
class ReasoningRules:
    opening: str
    closing: str
    is_open: bool  # The prompt has opened it.
    budget: int | None
    closes_on_new_line: bool = False


class AnswerSpec(StructuredOutputsParams):
    """It takes the place of a request's `structured_outputs`, and has that as `content`.

    The pool makes it with `model_construct`, since it sets none of the usual fields.
    """

    reasoning: ReasoningRules | None = None
    calls: CallRules | None = None
    content: StructuredOutputsParams | None = None
    content_opening: str = ""  # What the format puts before an answer's text.
    marker_ids: dict[str, int] | None = None  # The markers that have to be these very tokens.

    @property
    def constrains_answer(self) -> bool:
        return bool(self.calls or self.content)
