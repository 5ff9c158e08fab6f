"""A conversation as text, by way of the model's chat template."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from samplepool.sampling.errors import InvalidParameterError

Conversation = Sequence[Mapping[str, Any]]

_ROLES = ("system", "user", "assistant", "tool")
# Arguments of apply_chat_template that are not template variables. One of them is a program.
_RESERVED = {"chat_template", "conversation", "messages", "tokenize"}


class ChatTemplate:
    """The template of one of transformers' tokenizers. `date` is the pool's `chat_date`."""

    def __init__(self, pretrained: Any, date: str | None) -> None:
        self.pretrained = pretrained
        self.date = date

    def render(self, messages: Conversation, variables: Mapping[str, Any]) -> str:
        """A conversation as the model's chat template writes it."""
        if not self.pretrained.chat_template:
            raise InvalidParameterError("messages", "this model has no chat template")
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidParameterError("messages", "should be a list of at least one message")
        if not isinstance(variables, Mapping) or not _RESERVED.isdisjoint(variables):
            problem = f"should be a mapping without {', '.join(sorted(_RESERVED))}"
            raise InvalidParameterError("chat_template_kwargs", problem)
        plain = [_with_text_content(message) for message in messages]
        options = {
            "add_generation_prompt": not variables.get("continue_final_message"),
            **variables,
        }
        try:
            return str(self.pretrained.apply_chat_template(plain, tokenize=False, **options))
        except Exception as error:  # A template is a program, and these are its inputs.
            problem = f"the chat template failed: {str(error)[:300]}"
            raise InvalidParameterError("messages", problem) from None


def _with_text_content(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidParameterError("messages", "each should have a role and a content")
    # A template writes any role as it stands, so a near miss would quietly change the prompt.
    role = unicodedata.normalize("NFKC", message["role"][:100]).lower().strip(" .:\t\n")
    if role in _ROLES and role != message["role"]:
        raise InvalidParameterError(
            "messages", f"role {message['role'][:100]!r} should be {role!r}"
        )
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "\n".join(map(str, texts))
    if not isinstance(content, str):
        raise InvalidParameterError("messages", "content should be text, or a list of text parts")
    return {**message, "content": content}
