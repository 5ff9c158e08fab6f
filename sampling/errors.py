"""The error for a caller's mistake."""


class InvalidParameterError(ValueError):
    """A value that cannot be used. `field` names the argument or option that held it."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"
