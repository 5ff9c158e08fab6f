"""Settle how a request's answer is read, and what its shards enforce of it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from samplepool.cluster.answers.formats import AnswerFormats
from samplepool.cluster.answers.reasoning_formats import Place
from samplepool.cluster.answers.tools import AnswerOptions, calls_asked_for
from samplepool.cluster.model.prompts import Chat, is_continued, require_tokenizer
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.grammar.answer_format import AnswerFormat
from samplepool.sampling.grammar.answers import AnswerSpec, CallRules, ReasoningRules
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.structured import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams

_PROMPT_END_TOKENS = 32  # They hold any marker, even a byte at a time.


def format_of_chat(
    chat: Chat, prompt: str, params: SamplingParams, tokenizer: Tokenizer
) -> AnswerFormat | None:
    """None if the answer is simply text. `chat` has been rendered as `prompt`."""
    formats = tokenizer.formats
    options = chat.plain_options()
    asked = calls_asked_for(options)
    if not (formats.reasoning and _separates(options, asked, params, tokenizer)):
        return asked if asked.tools else None
    place = formats.reasoning.place_after(prompt, _continued_characters(chat))
    return asked._replace(reasoning=place, include_reasoning=options.include_reasoning)


def _separates(
    options: AnswerOptions, asked: AnswerFormat, params: SamplingParams, tokenizer: Tokenizer
) -> bool:
    if options.separate_reasoning is not None:
        return options.separate_reasoning
    has_budget = params.thinking_token_budget is not None
    hides = not options.include_reasoning
    if asked.tools or has_budget or hides or tokenizer.parsers.reasoning_parser:
        return True
    # To let reasoning come before this schema would change the tokens of a stored seed.
    form = tokenizer.formats.reasoning
    if params.structured_outputs and form and form.is_tagged:
        return False
    return options.separates_by_default


def answer_spec(
    params: SamplingParams,
    content: StructuredOutputsParams | None,
    prompt_token_ids: Sequence[int],
    tokenizer: Tokenizer | None,
) -> StructuredOutputsParams | None:
    """What shards get in place of `content`, which is the request's own structured_outputs."""
    asked = params.answer_format
    budget = params.thinking_token_budget
    if asked is None and budget is None:
        return content
    tokenizer = require_tokenizer(tokenizer, "tools" if asked else "thinking_token_budget")
    formats = tokenizer.formats
    form = formats.reasoning
    place: Place | None = asked.reasoning if asked else None
    if budget is not None and form is None:
        problem = "this model has no known format of reasoning; give the pool a reasoning_parser"
        raise InvalidParameterError("thinking_token_budget", problem)
    calls = _call_rules(asked, formats, has_content=content is not None) if asked else None
    if form and place is None and (budget is not None or calls):
        prompt_end = tokenizer.decode(prompt_token_ids[-_PROMPT_END_TOKENS:], False)
        place = form.place_after(prompt_end, None)

    reasoning = None
    content_opening = ""
    if form and place in ("before", "inside") and (calls or content or budget is not None):
        reasoning = ReasoningRules(
            opening=form.opening,
            closing=form.closing,
            is_open=place == "inside",
            budget=budget,
            closes_on_new_line=form.closes_on_new_line,
        )
        content_opening = form.content_opening if calls or content else ""
    if not (reasoning or calls):
        return content
    return AnswerSpec.model_construct(
        reasoning=reasoning,
        calls=calls,
        content=content,
        content_opening=content_opening,
        marker_ids=_marker_ids(formats, calls, content_opening),
    )


def _call_rules(asked: AnswerFormat, formats: AnswerFormats, has_content: bool) -> CallRules | None:
    """None if the model is left to write its calls as it will."""
    if not asked.tools:
        return None
    syntax = formats.require_calls().syntax
    if asked.calls == "auto" and not has_content and not any(tool.strict for tool in asked.tools):
        return None
    if syntax is None:
        problem = (
            "this model's format of calls has no grammar, so it takes only the tool_choice auto, "
            "without strict or a structured output"
        )
        raise InvalidParameterError("tools", problem)
    rules = CallRules(
        syntax=syntax,
        tools=asked.tools,
        is_required=asked.calls == "required",
        is_parallel=asked.parallel_tool_calls,
    )
    # In XML only its schema says that `12 Main St` is a string, so there every schema applies.
    if rules.is_required or rules.syntax.arguments == "xml":
        rules = replace(rules, tools=tuple(tool._replace(strict=True) for tool in asked.tools))
    if sum(len(tool.model_dump_json()) for tool in rules.tools) > MAX_GRAMMAR_CHARACTERS:
        problem = f"are over {MAX_GRAMMAR_CHARACTERS} characters, which is the most for a grammar"
        raise InvalidParameterError("tools", problem)
    return rules


def _marker_ids(formats: AnswerFormats, calls: CallRules | None, opening: str) -> dict[str, int]:
    """No text matches a special token. Once a grammar names one, the same goes for the others."""
    markers = calls.syntax.markers if calls else ()
    used = {m: token for m, token in formats.added_tokens.items() if m in markers or m in opening}
    return {} if formats.special_ids.isdisjoint(used.values()) else used


def _continued_characters(chat: Chat) -> int | None:
    """At least the length of the message that the answer goes on with."""
    if not is_continued(chat):
        return None
    last = chat.messages[-1]
    fields = last if isinstance(last, Mapping) else vars(last)
    return sum(len(str(value)) for name, value in fields.items() if value and name != "role")
