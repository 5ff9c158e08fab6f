"""What a check of a job's output finds."""

from dataclasses import dataclass

from samplepool.cluster.jobs.inputs.reading import excerpt


@dataclass(frozen=True, kw_only=True)
class LineFinding:
    """A line that is not what the pool would have written, or that is missing."""

    line_number: int | None  # In the output.
    custom_id: str | None = None
    choice: int | None = None
    token: int | None = None  # The index of the first that differs.
    reason: str

    def __str__(self) -> str:
        where = ["missing" if self.line_number is None else f"line {self.line_number}"]
        if self.custom_id is not None:
            where.append(f"id {excerpt(self.custom_id, 200)}")
        if self.choice is not None:
            where.append(f"choice {self.choice}")
        if self.token is not None:
            where.append(f"token {self.token}")
        return f"{', '.join(where)}: {self.reason}"


@dataclass
class Tally:
    verified: int = 0  # Lines whose response is the pool's own.
    tokens: int = 0  # In those lines.
    refused: int = 0  # Error lines for requests that the pool refuses too.
    findings: int = 0
    unchecked_seeds: int = 0  # Taken from the output, since the job's seed is unknown.
