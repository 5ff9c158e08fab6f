"""The specification as code: slow, plain, and independent of the logic that the devices share."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling import noise
from samplepool.sampling.batch import GREEDY_BELOW, SamplingRequest, Snapshot, positive_float32
from samplepool.sampling.sampler import NO_TOKEN, NOT_FINITE, NOTHING_LEFT, Sampler

Row = NDArray[np.float32]


class RowError(Exception):
    """This row has no distribution."""


class ReferenceSampler(Sampler):
    def _sample(self, logits: Row, step: Snapshot) -> tuple[NDArray[np.int64], dict[int, str]]:
        token_ids = np.full(len(step), NO_TOKEN)
        errors = {}
        for row, history in enumerate(step.histories):
            try:
                scores = _shape(logits[row], step, row)
            except RowError as error:
                errors[row] = str(error)
            else:
                token_ids[row] = draw(scores, history.request, int(step.positions[row]))
        return token_ids, errors

    def _probabilities(self, logits: Row, step: Snapshot) -> Row:
        probabilities = np.zeros_like(logits)
        for row in range(len(step)):
            try:
                probabilities[row] = _softmax(_shape(logits[row], step, row))
            except RowError:
                continue
        return probabilities


@np.errstate(over="ignore", invalid="ignore")
def _shape(logits: Row, step: Snapshot, row: int) -> Row:
    history = step.histories[row]
    output = history.output[: step.positions[row]]
    logits = penalize(logits, history.request, history.prompt, output)
    logits[step.batch.token_limit :] = -np.inf
    return truncate(logits, history.request)


def penalize(logits: Row, request: SamplingRequest, prompt: list[int], output: list[int]) -> Row:
    params = request.params
    logits = logits.copy()
    repetition = positive_float32(params.repetition_penalty)
    for token in {*prompt, *output}:
        logit = logits[token]
        logits[token] = logit / repetition if logit > 0 else logit * repetition
    for token, count in Counter(output).items():
        logits[token] -= np.float32(params.frequency_penalty) * np.float32(count)
        logits[token] -= np.float32(params.presence_penalty)
    return logits


def truncate(logits: Row, request: SamplingRequest) -> Row:
    """Each survivor's score, and -inf for the rest."""
    params = request.params
    if not (logits < np.inf).all():
        raise RowError(NOT_FINITE)
    ranked = np.argsort(-logits, kind="stable")
    ranked = ranked[logits[ranked] > -np.inf]
    if not len(ranked):
        raise RowError(NOTHING_LEFT)

    kept = np.full_like(logits, -np.inf)
    if params.temperature < GREEDY_BELOW or params.top_k == 1:
        kept[ranked[0]] = 0
        return kept
    scores = (logits - logits[ranked[0]]) / positive_float32(params.temperature)

    if 0 < params.top_k < len(ranked):
        ranked = ranked[logits[ranked] >= logits[ranked[params.top_k - 1]]]
    if params.top_p < 1:
        mass = np.cumsum(np.exp(scores[ranked].astype(np.float64)))
        ranked = ranked[: np.searchsorted(mass, params.top_p * mass[-1]) + 1]
    ranked = ranked[np.exp(scores[ranked].astype(np.float64)) >= params.min_p]
    kept[ranked] = scores[ranked]
    return kept


def draw(scores: Row, request: SamplingRequest, position: int) -> int:
    """The Gumbel-max: a draw from the softmax of `scores`."""
    words = [request.seed % 2**32, request.seed >> 32, request.choice, position]
    key = noise.stream_key(*np.array(words, np.uint32)[:, None])
    bits = noise.token_bits(key, np.arange(len(scores), dtype=np.uint32))
    return int(np.argmax(scores + noise.gumbel(bits)))


def _softmax(scores: Row) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = np.exp(scores.astype(np.float64))
    return weights / float(weights.sum())
