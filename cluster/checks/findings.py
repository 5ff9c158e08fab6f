"""What a check reports."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One case. It has passed if it has neither a problem nor a reason to be skipped."""

    case: str
    problem: str | None = None
    skipped: str | None = None  # Why this machine cannot decide the case.


Findings = dict[str, list[Finding]]  # By what was checked, such as "cuda model".
