"""The forms that a prompt can take, and how each becomes token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from samplepool.cluster.answers.tools import AnswerOptions, calls_asked_for
from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model.chat import (
    Conversation,
    check_sizes,
    described_tools,
    with_plain_options,
)
from samplepool.cluster.model.chat_limits import PlainCopier
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.vocabulary import checked_ids


@dataclass(frozen=True)
class Chat:
    messages: Conversation
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.
    add_special_tokens: bool = False  # A chat template writes its own.
    date: str | None = None  # A job's. It takes the place of the pool's `chat_date`.
    options: AnswerOptions = field(default_factory=AnswerOptions)

    def plain_options(self) -> AnswerOptions:
        """Its options, with the tools as a list of plain data."""
        tools = self.options.tools
        if tools is None:
            return self.options
        if not isinstance(tools, list | tuple):
            raise InvalidParameterError("tools", "should be a list")
        copier = PlainCopier("tools", _unchanged)
        return replace(self.options, tools=copier.copy(described_tools(tools, "tools")))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pool in another process gets plain data, since it may lack the caller's classes."""
        check_sizes(self.messages, self.variables)
        messages = PlainCopier("messages", _unchanged).copy(self.messages)
        options = with_plain_options(self.variables)
        variables = PlainCopier("chat_template_kwargs", _unchanged).copy(options)
        return Chat, (messages, variables, self.add_special_tokens, self.date, self.plain_options())


@dataclass(frozen=True)
class Text:
    text: str
    add_special_tokens: bool = True


Prompt = str | Mapping[str, Any]  # What users write: text, or {"prompt_token_ids": [...]}.
Purpose = Literal["continue", "score", "verify"]


@dataclass(frozen=True)
class WithOutput:
    """A prompt with output that has been drawn already."""

    prompt: Prompt | Chat | Text
    token_ids: Sequence[int]
    choice: int | None = None  # Which of a request's choices it is, if it stands for one alone.
    purpose: Purpose = "continue"
    trusted: int = 0  # To verify: how many of the first tokens are taken as they are.


AnyPrompt = Prompt | Chat | Text | WithOutput


def with_output(prompt: AnyPrompt, purpose: Purpose = "continue") -> WithOutput | None:
    """None for a prompt that brings no output."""
    if isinstance(prompt, WithOutput):
        return prompt
    if not (isinstance(prompt, Mapping) and "output_token_ids" in prompt):
        return None
    rest = dict(prompt)
    return WithOutput(rest, rest.pop("output_token_ids"), rest.pop("choice", None), purpose)


class EncodedPrompt(NamedTuple):
    text: str | None  # None for a prompt that came as token ids.
    token_ids: list[int]


def encode_prompt(
    prompt: AnyPrompt, tokenizer: Tokenizer | None, vocab_size: int, max_tokens: int
) -> EncodedPrompt:
    """Text that is far too long for `max_tokens` is refused without being tokenized."""
    if isinstance(prompt, Mapping) and "multi_modal_data" in prompt:  # It is vLLM's name.
        problem = "is not supported; a pool serves a multimodal checkpoint's text model only"
        raise InvalidParameterError("multi_modal_data", problem)
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt_token_ids"]:
        token_ids = checked_ids("prompt_token_ids", prompt["prompt_token_ids"], vocab_size)
        return EncodedPrompt(None, token_ids)
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
        prompt = prompt["prompt"]
    if isinstance(prompt, Chat):
        tokenizer = require_tokenizer(tokenizer, "messages")
        _refuse_too_many_messages(prompt.messages, max_tokens)
        text = _render(prompt, tokenizer)
        prompt = Text(text, prompt.add_special_tokens)
    elif isinstance(prompt, str):
        prompt = Text(prompt)
    elif not isinstance(prompt, Text):
        raise InvalidParameterError("prompt", 'should be text or {"prompt_token_ids": [...]}')
    tokenizer = require_tokenizer(tokenizer, "prompt")
    token_ids = tokenizer.encode(prompt.text, max_tokens, prompt.add_special_tokens)
    return EncodedPrompt(prompt.text, checked_ids("prompt", token_ids, vocab_size))


def is_continued(prompt: AnyPrompt) -> bool:
    """Whether the output goes on with the prompt's text. A chat's answer is a text of its own."""
    return not isinstance(prompt, Chat) or bool(prompt.variables.get("continue_final_message"))


def require_tokenizer(tokenizer: Tokenizer | None, needed_by: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidParameterError(needed_by, "needs a tokenizer, and the model has none")
    return tokenizer


def _render(chat: Chat, tokenizer: Tokenizer) -> str:
    options = chat.plain_options()
    may_call = bool(calls_asked_for(options).tools)
    # Earlier calls need their format even in a turn that may make none.
    calls = tokenizer.formats.require_calls() if may_call else tokenizer.formats.calls
    variables = chat.variables
    if options.tools and isinstance(variables, Mapping):  # The template refuses anything else.
        if "tools" in variables:
            raise InvalidParameterError("tools", "cannot go with tools in chat_template_kwargs")
        variables = {**variables, "tools": options.tools}
    return tokenizer.chat.render(chat.messages, variables, chat.date, calls, may_call)


def _refuse_too_many_messages(messages: object, max_tokens: int) -> None:
    """Each takes a token at least, so these need not be rendered."""
    if isinstance(messages, list | tuple) and len(messages) > max_tokens:
        problem = f"{len(messages)} messages cannot fit in max_model_len ({max_tokens} tokens)"
        raise PromptTooLongError("messages", problem)


def _unchanged(value: object) -> object:
    return value
