"""Run the cases on a sampler, and compare what it gives with the golden vectors."""

import json
import math
import zlib
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

from samplepool.sampling.batch import SamplingBatch, SamplingRequest
from samplepool.sampling.conformance.cases import CASES, PLUGINS, Case, Fields
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.results import SampleResult
from samplepool.sampling.sampler import Sampler

FORMAT = 1
TOLERANCE = 5e-5  # It leaves room for a token within rounding of a threshold.
_SHARES = ("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


class Verdict(NamedTuple):
    """A case's name, and its first difference from the golden vectors, or None if it passed."""

    case: str
    problem: str | None


def check(sampler: Sampler) -> Iterator[Verdict]:
    """Run every case on `sampler`. An exception becomes that case's verdict."""
    golden = json.loads(resources.files(__package__).joinpath("golden.json").read_text())["cases"]
    for case in CASES:
        try:
            yield Verdict(case.name, first_difference(outcomes(sampler, case), golden[case.name]))
        except Exception as error:  # On new hardware anything may fail; the rest should run.
            yield Verdict(case.name, repr(error))


def outcomes(sampler: Sampler, case: Case, nudge: float = 1) -> list[Fields]:
    """What the sampler gives for each row of logits of each step.

    `nudge` scales the temperature and the filters, which shows whether rounding could matter.
    """
    vocabulary = case.vocabulary()
    batch = SamplingBatch.over(vocabulary, PLUGINS)
    for number, fields in enumerate(case.rows):
        shares = [name for name in _SHARES if fields.get(name, 1) < 1]
        nudged = {name: fields[name] * nudge for name in shares}
        nudged["temperature"] = fields.get("temperature", 1) * nudge
        nudged["top_n_sigma"] = fields.get("top_n_sigma", 0) * nudge
        params = SamplingParams(**{"seed": number, **fields, **nudged})
        batch.add(SamplingRequest(params, case.prompt, case.output, choice=number % 3))

    found = []
    for number in range(case.steps):
        snapshot = batch.snapshot(drafts=[case.drafts] * len(batch))
        logits = case.logits(number, len(snapshot), vocabulary.size)
        result = sampler.sample(logits, snapshot)
        probabilities = sampler.probabilities(logits, snapshot)
        tokens = [max(token, 0) for token in result.token_ids.tolist()]
        scores = sampler.score(logits, tokens)
        for row, token in enumerate(tokens):
            outcome = describe(result, row)
            if row not in result.errors:
                raw = scores[row]
                outcome["probability"] = float(probabilities[row, token])
                outcome["raw"] = None if raw is None else [raw.logprob, raw.rank]
            found.append(outcome)
        batch.append(tokens[:: 1 + len(case.drafts)])
    return found


def describe(result: SampleResult, row: int) -> Fields:
    """One row of a result as JSON data. A sampling mask is reduced to its length and a checksum."""
    described: Fields = {"token": int(result.token_ids[row])}
    if row in result.errors:
        described["error"] = result.errors[row].code
    if row in result.logprobs:
        found = result.logprobs[row]
        # JSON has no -inf, which a token in `logprob_token_ids` may have.
        others = [None if value == -math.inf else value for value in found.top_logprobs]
        described["logprobs"] = [
            found.logprob,
            found.rank,
            found.top_token_ids,
            others,
            found.top_ranks,
        ]
    if row in result.sampling_masks:
        ids, truncated = result.sampling_masks[row]
        described["mask"] = [len(ids), zlib.crc32(str(ids).encode()), truncated]
    if row in result.observations:
        described["seen"] = list(result.observations[row].values())
    return described


def first_difference(found: list[Fields], expected: list[Fields]) -> str | None:
    for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        for name in {**theirs, **ours}:
            if not _close(ours.get(name), theirs.get(name)):
                return f"row {row}: {name} is {ours.get(name)}, and should be {theirs.get(name)}"
    return None


def _close(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_close, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(ours == theirs)
