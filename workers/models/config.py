"""Read config.json, refusing by name what we would otherwise get wrong."""

from collections.abc import Mapping
from typing import Any, TypeVar

from samplepool.sampling.errors import InvalidParameterError

Value = TypeVar("Value")


class ModelConfig:
    """Options from config.json. A bad one raises InvalidParameterError, with its name and value.

    `defaults` has what transformers takes for an option that the file leaves out.
    """

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.values = values
        self.warnings: list[str] = []
        self.asked: set[str] = set()  # The options that have been looked at.
        self._defaults = defaults or {}

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return self.values.get(name, self._defaults.get(name, default))

    def part(self, values: Mapping[str, Any]) -> "ModelConfig":
        """Other options, such as those nested in one of ours, whose warnings count as ours."""
        part = ModelConfig(values)
        part.warnings = self.warnings
        return part

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        if not isinstance(value, int | None):
            raise InvalidParameterError("model", f"config {name}={value!r} should be true or false")
        return bool(value)

    def optional_size(self, name: str) -> int | None:
        return None if self.get(name) is None else self.size(name)

    def for_each_layer(self, name: str, layers: int, *allowed: Value) -> list[Value] | None:
        """An option that lists one of `allowed` for each layer, or None if it is not set."""
        values = self.get(name)
        if values is None:
            return None
        if not isinstance(values, list) or len(values) < layers:
            raise InvalidParameterError("model", f"config {name} should list {layers} layers")
        for value in values:
            if value not in allowed:
                raise self.part({name: value}).unsupported(name)
        return values[:layers]

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.get(name) is None else self.get(name)
        if type(value) is not int or value < least:
            raise InvalidParameterError("model", f"config {name}={value!r} should be a count")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self.get(name)
        if not isinstance(value, int | float) or not value > 0:
            raise InvalidParameterError("model", f"config {name}={value!r} should be above 0")
        return float(value)

    def choose(self, name: str, default: str, choices: Mapping[str, Value]) -> Value:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in choices:
            raise self.unsupported(name)
        return choices[value]

    def require(self, name: str, *allowed: object) -> None:
        """The option is absent, null or one of `allowed`."""
        if self.get(name) is not None and self.get(name) not in allowed:
            raise self.unsupported(name)

    def warn_unused(self, *names: str) -> None:
        """Name those of these options that are set, since other code for the model applies them."""
        for name in names:
            if self.get(name) is not None:
                self.warn(name, "is not applied")

    def warn(self, name: str, problem: str) -> None:
        self.warnings.append(f"The config's {name}={repr(self.get(name))[:100]} {problem}.")

    def unsupported(self, name: str) -> InvalidParameterError:
        value = repr(self.get(name))[:100]
        return InvalidParameterError("model", f"config {name}={value} is not supported")
