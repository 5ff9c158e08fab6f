"""What the server refuses in a chat, though a pool or a job would take it."""

import reprlib
from collections.abc import Mapping
from typing import Any

from samplepool.sampling.errors import InvalidParameterError

MAX_VARIABLES = 1024  # A template's call copies them several times, holding the GIL.
_TEXT_TYPES = (None, "text", "input_text", "output_text")


def check_chat(body: Mapping[str, Any]) -> None:
    """Anything of the wrong shape is left for the tokenizer to refuse."""
    variables = body.get("chat_template_kwargs")
    if isinstance(variables, dict) and len(variables) > MAX_VARIABLES:
        problem = f"should have at most {MAX_VARIABLES} items"
        raise InvalidParameterError("chat_template_kwargs", problem)
    for message in _objects(body.get("messages")):
        for part in _objects(message.get("content")):
            if (kind := part.get("type")) not in _TEXT_TYPES:
                problem = f"content should be text; {reprlib.repr(kind)} is not supported"
                raise InvalidParameterError("messages", problem)


def _objects(items: object) -> list[dict[str, Any]]:
    if not isinstance(items, list):
        return []
    return [item for item in items if isinstance(item, dict)]
