"""Print golden.json from the reference sampler: python -m samplepool.sampling.conformance.golden"""

import json

from samplepool.sampling.conformance.cases import CASES, Case, Fields
from samplepool.sampling.conformance.suite import FORMAT, first_difference, outcomes
from samplepool.sampling.reference import ReferenceSampler

_ROUNDING = 2e-6


def vectors(case: Case) -> list[Fields]:
    """The reference's outcomes. It refuses a case that rounding could decide either way."""
    expected = outcomes(ReferenceSampler(), case)
    for nudge in (1 - _ROUNDING, 1 + _ROUNDING):
        if difference := first_difference(outcomes(ReferenceSampler(), case, nudge), expected):
            raise ValueError(f"the case {case.name!r} has a near-tie: {difference}")
    return expected


def as_text() -> str:
    """A line for each row, so that a change shows as a small diff."""

    def line(outcome: Fields) -> str:
        short = json.loads(
            json.dumps(outcome), parse_float=lambda text: float(f"{float(text):.7g}")
        )
        return json.dumps(short, separators=(",", ":"), allow_nan=False)

    blocks = [
        f"{json.dumps(case.name)}: [\n" + ",\n".join(map(line, vectors(case))) + "\n]"
        for case in CASES
    ]
    return f'{{"format": {FORMAT}, "cases": {{\n' + ",\n".join(blocks) + "\n}}"


if __name__ == "__main__":
    print(as_text())
