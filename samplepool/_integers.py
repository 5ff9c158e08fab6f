"""Integer arithmetic that rounds up. Both functions also work on NumPy arrays."""

from typing import Any, TypeVar

Integers = TypeVar("Integers", bound=Any)


def ceil_div(dividend: Integers, divisor: Any) -> Integers:
    """How many parts of `divisor` it takes to hold `dividend`: ceil_div(33, 32) is 2."""
    quotient: Integers = -(-dividend // divisor)
    return quotient


def round_up(value: Integers, multiple: int) -> Integers:
    """The first multiple that is at least `value`: round_up(33, 32) is 64."""
    rounded: Integers = ceil_div(value, multiple) * multiple
    return rounded
