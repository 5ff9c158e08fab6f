"""The error for a caller's mistake."""

from collections.abc import Iterator
from contextlib import contextmanager


class InvalidParameterError(ValueError):
    """A value that cannot be used. It prints as "top_p: should be greater than 0, got 0".

    Args:
        field: The argument or option that held the value.
        problem: What is wrong with it.
    """

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


@contextmanager
def needing_extra(field: str, extra: str, *packages: str) -> Iterator[None]:
    """Turn a failed import of one of `packages` into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in packages:
            raise
        problem = f"needs {error.name} here; from a clone, run pip install '.[{extra}]'"
        raise InvalidParameterError(field, problem) from None
