"""The forms that a prompt can take, and how each becomes token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samplepool.cluster.model.chat import Conversation
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.vocabulary import checked_ids


@dataclass(frozen=True)
class Chat:
    messages: Conversation
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the chat template.
    add_special_tokens: bool = False  # A chat template writes its own.


@dataclass(frozen=True)
class Text:
    text: str
    add_special_tokens: bool = True


Prompt = str | Mapping[str, Any]  # What users write: text, or {"prompt_token_ids": [...]}.
AnyPrompt = Prompt | Chat | Text


class EncodedPrompt(NamedTuple):
    text: str | None  # None for a prompt that came as token ids.
    token_ids: list[int]


def encode_prompt(
    prompt: AnyPrompt, tokenizer: Tokenizer | None, vocab_size: int, max_tokens: int
) -> EncodedPrompt:
    """Text that is far too long for `max_tokens` is refused without being tokenized."""
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt_token_ids"]:
        token_ids = checked_ids("prompt_token_ids", prompt["prompt_token_ids"], vocab_size)
        return EncodedPrompt(None, token_ids)
    if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
        prompt = prompt["prompt"]
    if isinstance(prompt, Chat):
        template = require_tokenizer(tokenizer, "messages").chat
        text = template.render(prompt.messages, prompt.variables)
        prompt = Text(text, prompt.add_special_tokens)
    elif isinstance(prompt, str):
        prompt = Text(prompt)
    elif not isinstance(prompt, Text):
        raise InvalidParameterError("prompt", 'should be text or {"prompt_token_ids": [...]}')
    tokenizer = require_tokenizer(tokenizer, "prompt")
    token_ids = tokenizer.encode(prompt.text, max_tokens, prompt.add_special_tokens)
    return EncodedPrompt(prompt.text, checked_ids("prompt", token_ids, vocab_size))


def require_tokenizer(tokenizer: Tokenizer | None, needed_by: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidParameterError(needed_by, "needs a tokenizer, and the model has none")
    return tokenizer
