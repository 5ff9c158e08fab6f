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


class Verdict(NamedTuple):
    case: str
    problem: str | None


def check(sampler: Sampler) -> Iterator[Verdict]:
    golden = json.loads(resources.files(__package__).joinpath("golden.json").read_text())["cases"]
    for case in CASES:
        try:
            yield Verdict(case.name, first_difference(outcomes(sampler, case), golden[case.name]))
        except Exception as error:  # On new hardware anything may fail; the rest should run.
            yield Verdict(case.name, repr(error))


def outcomes(sampler: Sampler, case: Case, nudge: float = 1) -> list[Fields]:
    """One for each row of logits of each step. `nudge` scales the settings that rounding moves."""
    vocabulary = case.vocabulary()
    batch = SamplingBatch.over(vocabulary, PLUGINS)
    for number, fields in enumerate(case.rows):
        nudged = {n: fields[n] * nudge for n in ("top_p", "min_p") if fields.get(n, 1) < 1}
        nudged["temperature"] = fields.get("temperature", 1) * nudge
        params = SamplingParams(**{"seed": number, **fields, **nudged})
        batch.add(SamplingRequest(params, case.prompt, case.output, choice=number % 3))

    found = []
    for number in range(case.steps):
        step = batch.snapshot(drafts=[case.drafts] * len(batch))
        logits = case.logits(number, len(step), vocabulary.size)
        result, probabilities = sampler.sample(logits, step), sampler.probabilities(logits, step)
        tokens = [max(token, 0) for token in result.token_ids.tolist()]
        scores = sampler.score(logits, tokens)
        for row, token in enumerate(tokens):
            raw = scores[row]
            measured = {
                "probability": float(probabilities[row, token]),
                "raw": raw and list(raw[:2]),
            }
            found.append(describe(result, row) | ({} if row in result.errors else measured))
        batch.append(tokens[:: 1 + len(case.drafts)])
    return found


def describe(result: SampleResult, row: int) -> Fields:
    described: Fields = {"token": int(result.token_ids[row])}
    if row in result.errors:
        described["error"] = result.errors[row].code
    if row in result.logprobs:
        described["logprobs"] = list(result.logprobs[row])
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
