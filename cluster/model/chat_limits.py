"""The limits on a chat, which hold for the server, jobs and Python alike."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from samplepool.cluster.errors import PromptTooLongError
from samplepool.sampling.errors import InvalidParameterError

MAX_MESSAGES = 2**14
MAX_VARIABLES = 1024
# These three hold for the messages, and again for the variables.
MAX_CHAT_VALUES = 2**18
MAX_CHAT_CHARACTERS = 2**24
MAX_CHAT_DEPTH = 128
# These two hold for each run of the template.
MAX_RENDERED_CHARACTERS = 2**25
MAX_RENDER_SECONDS = 5  # Of CPU time, so a busy machine refuses no more than a quiet one.


class PlainCopier:
    """Copies a request's `field` as plain data, and refuses it as soon as it is over a limit.

    A template can call the methods of whatever it is given, so it gets none of the caller's
    objects. `replace` says what stands for an object that has no plain form.
    """

    def __init__(self, field: str, replace: Callable[[object], object]) -> None:
        self._field = field
        self._replace = replace
        self._values = 0
        self._characters = 0

    def copy(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self._copy_text(value)
        if value is None or type(value) in (bool, int, float):
            return value
        if depth >= MAX_CHAT_DEPTH:
            raise InvalidParameterError(self._field, f"is nested more than {MAX_CHAT_DEPTH} deep")
        depth += 1
        if isinstance(value, Mapping):
            self.count_values(len(value))
            return {self.copy(key, depth): self.copy(item, depth) for key, item in value.items()}
        if isinstance(value, list | tuple):
            self.count_values(len(value))
            items = [self.copy(item, depth) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return self._copy_object(value, depth)

    def count_values(self, count: int) -> None:
        self._values += count
        if self._values > MAX_CHAT_VALUES:
            raise InvalidParameterError(self._field, f"has more than {MAX_CHAT_VALUES} values")

    def _copy_text(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_CHAT_CHARACTERS:
            raise PromptTooLongError(self._field, f"has over {MAX_CHAT_CHARACTERS} characters")
        return str.__str__(text)  # An enum's member becomes its value.

    def _copy_object(self, value: Any, depth: int) -> Any:
        if isinstance(value, np.generic):
            return self.copy(value.item(), depth)
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, type):
            return self._replace(value)
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return self.copy(fields, depth)
        if hasattr(value, "model_dump"):  # pydantic's models, such as OpenAI's messages.
            return self.copy(value.model_dump(), depth)
        return self._replace(value)
