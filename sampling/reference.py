"""The specification as code: slow, plain, and independent of the logic that the devices share."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling import noise, plugins
from samplepool.sampling.history import History, SamplingRequest
from samplepool.sampling.results import (
    MAX_MASK_TOKENS,
    NO_TOKEN,
    NOT_FINITE,
    NOTHING_LEFT,
    Failure,
    Logprobs,
    SampleResult,
    Survivors,
)
from samplepool.sampling.sampler import Sampler
from samplepool.sampling.settings import GREEDY_BELOW, VLLM_LEAST_TEMPERATURE, positive_float32
from samplepool.sampling.snapshot import Snapshot

if TYPE_CHECKING:
    from samplepool.sampling.params import SamplingParams

RowLogits = NDArray[np.float32]
Ids = NDArray[np.int64]


class RowError(Exception):
    """This row has no distribution."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Distribution(NamedTuple):
    """The softmax over the ids in `ranked`, which go from best to worst."""

    logits: RowLogits
    ranked: Ids
    temperature: float = 1

    def scores(self) -> RowLogits:
        scores = np.full_like(self.logits, -np.inf)
        gaps = self.logits[self.ranked] - self.logits[self.ranked[0]]
        scores[self.ranked] = gaps / positive_float32(self.temperature)
        return scores

    def weights(self) -> NDArray[np.float64]:
        return np.exp(self.scores().astype(np.float64))

    def surprises(self) -> NDArray[np.float64]:
        """-log(probability) of each of `ranked`."""
        scores = self.scores()[self.ranked].astype(np.float64)
        return np.asarray(np.log(self.weights().sum()) - scores)

    def entropy(self) -> float:
        surprises = self.surprises()
        return float(np.nansum(np.exp(-surprises) * surprises))

    def logprobs(self, token: int, count: int, named: Sequence[int] = ()) -> Logprobs:
        values = (self.scores() - np.log(self.weights().sum())).astype(np.float32)
        tokens = [token, *(named or self.ranked[:count].tolist())]
        counted = self.logits[self.ranked]
        ranks = [int((counted >= self.logits[token_id]).sum()) for token_id in tokens]
        for place, token_id in enumerate(tokens):
            if token_id not in self.ranked:  # A scored, forced or named token may be impossible.
                ranks[place] = len(self.logits)
        logprobs = values[tokens].tolist()
        return Logprobs(
            logprob=logprobs[0],
            rank=ranks[0],
            top_token_ids=tokens[1:],
            top_logprobs=logprobs[1:],
            top_ranks=ranks[1:],
        )


class ReferenceSampler(Sampler):
    """Samples one row at a time by sorting it. Tests hold every other sampler to its results."""

    @np.errstate(over="ignore", invalid="ignore")
    def _sample(self, logits: RowLogits, snapshot: Snapshot) -> SampleResult:
        token_ids = np.full(len(snapshot), NO_TOKEN)
        errors = {}
        logprobs = {}
        masks = {}
        observations = {}
        for row, history in enumerate(snapshot.histories):
            params = history.request.params
            try:
                processed, seen = process(logits[row], snapshot, row)
                whole, kept = truncate(processed, params)
                position = int(snapshot.positions[row])
                if position < len(history.forced):
                    token = history.forced[position]
                else:
                    token = draw(kept.scores(), history.request, position)
                if params.num_logprobs is not None:
                    modes = {"temperature_logprobs": whole, "processed_logprobs": kept}
                    measured = modes.get(params.logprobs_mode) or softmax(logits[row])
                    logprobs[row] = measured.logprobs(
                        token, params.num_logprobs, params.logprob_token_ids
                    )
            except RowError as error:
                errors[row] = error.failure
                continue
            token_ids[row] = token
            if params.return_sampling_mask:
                best = sorted(kept.ranked[:MAX_MASK_TOKENS].tolist())
                masks[row] = Survivors(best, len(best) < len(kept.ranked))
            if params.observers:
                observations[row] = seen
        return SampleResult(
            token_ids=token_ids,
            errors=errors,
            logprobs=logprobs,
            sampling_masks=masks,
            observations=observations,
        )

    @np.errstate(over="ignore", invalid="ignore")
    def _probabilities(self, logits: RowLogits, snapshot: Snapshot) -> RowLogits:
        probabilities = np.zeros_like(logits)
        for row, history in enumerate(snapshot.histories):
            try:
                _, kept = truncate(process(logits[row], snapshot, row)[0], history.request.params)
            except RowError:
                continue
            probabilities[row] = kept.weights() / kept.weights().sum()
        return probabilities

    @np.errstate(over="ignore", invalid="ignore")
    def _score(
        self, logits: RowLogits, token_ids: NDArray[np.int32], counts: NDArray[np.int32]
    ) -> list[Logprobs | None]:
        return [
            softmax(row).logprobs(int(token), count) if np.isfinite(row.max()) else None
            for row, token, count in zip(logits, token_ids, counts, strict=True)
        ]


def process(logits: RowLogits, snapshot: Snapshot, row: int) -> tuple[RowLogits, dict[str, Any]]:
    """The logits after bias, penalties, masks and processors; and what the observers saw."""
    history = snapshot.histories[row]
    output = snapshot.output(row)
    logits = logits.copy()
    params = history.request.params
    controls = history.controls
    if params.convention == "sglang":
        subtract_penalties(logits, params, output)
        scale_repeats(logits, params, output)
    else:
        add_bias(logits, params)
        scale_repeats(logits, params, [*history.prompt, *output])
        subtract_penalties(logits, params, output)

    allowed = allowed_tokens(history, output)
    [seen], failures = plugins.observe(
        logits[None], [snapshot.plugin_input(row, controls.observers)]
    )
    logits[~allowed] = -np.inf
    if params.convention == "sglang":
        add_bias(logits, params)
    failures = failures or plugins.process(
        logits[None], [snapshot.plugin_input(row, controls.processors)]
    )
    if failures:
        raise RowError(failures[0])
    logits[snapshot.batch.token_limit :] = -np.inf
    return logits, seen


def add_bias(logits: RowLogits, params: "SamplingParams") -> None:
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += np.float32(bias)


def scale_repeats(logits: RowLogits, params: "SamplingParams", seen: Sequence[int]) -> None:
    penalty = positive_float32(params.repetition_penalty)
    for token in set(seen):
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty


def subtract_penalties(logits: RowLogits, params: "SamplingParams", output: Sequence[int]) -> None:
    for token, count in Counter(output).items():
        logits[token] -= np.float32(params.frequency_penalty) * np.float32(count)
        logits[token] -= np.float32(params.presence_penalty)


def allowed_tokens(history: History, output: tuple[int, ...]) -> NDArray[np.bool_]:
    params = history.request.params
    vocabulary = history.controls.vocabulary
    ids = np.arange(vocabulary.size)
    allowed: NDArray[np.bool_] = (ids < vocabulary.token_limit) & ~np.isin(ids, vocabulary.holes)
    if params.allowed_token_ids is not None:
        allowed &= np.isin(ids, params.allowed_token_ids)
    for *prefix, last in history.controls.bad_words:
        if not prefix or list(output[-len(prefix) :]) == prefix:
            allowed[last] = False
    allowed &= ~np.isin(ids, vocabulary.suppress_tokens)
    if not output:
        allowed &= ~np.isin(ids, vocabulary.begin_suppress_tokens)
    for *prefix, last in vocabulary.bad_words_ids:
        if not prefix or [*history.prompt, *output][-len(prefix) :] == prefix:
            allowed[last] = False
    if size := params.no_repeat_ngram_size:
        tokens = [*history.prompt, *output]
        for start in range(len(tokens) - size + 1):
            *prefix, last = tokens[start : start + size]
            if tokens[len(tokens) - len(prefix) :] == prefix:
                allowed[last] = False
    if history.grammar:
        bits = history.grammar.grammar.mask_after(output)
        if isinstance(bits, Failure):
            raise RowError(bits)
        allowed &= np.unpackbits(bits, count=len(ids), bitorder="little") == 1
    if len(output) < params.min_tokens:
        ends = np.isin(ids, [*vocabulary.end_token_ids, *params.stop_token_ids])
        if not history.grammar or (allowed & ~ends).any():
            allowed &= ~ends
    return allowed


def softmax(logits: RowLogits) -> Distribution:
    if not (logits < np.inf).all():
        raise RowError(NOT_FINITE)
    ranked = np.argsort(-logits, kind="stable")
    ranked = ranked[logits[ranked] > -np.inf]
    if not len(ranked):
        raise RowError(NOTHING_LEFT)
    return Distribution(logits, ranked)


def truncate(logits: RowLogits, params: "SamplingParams") -> tuple[Distribution, Distribution]:
    """The distribution after the temperature, and the one after all the filters too."""
    whole = softmax(logits)
    temperature = params.temperature
    if params.convention == "vllm" and temperature > 0:
        temperature = max(temperature, VLLM_LEAST_TEMPERATURE)
    if temperature < GREEDY_BELOW or params.top_k == 1:
        return whole, whole._replace(ranked=whole.ranked[:1])
    whole = whole._replace(temperature=temperature)
    weights = whole.weights()

    def top_k(ranked: Ids) -> Ids:
        if not 0 < params.top_k < len(ranked):
            return ranked
        if params.convention == "sglang":
            return ranked[: params.top_k]
        return np.extract(logits[ranked] >= logits[ranked[params.top_k - 1]], ranked)

    def top_p(ranked: Ids) -> Ids:
        mass = np.cumsum(weights[ranked])
        last = np.searchsorted(mass, params.top_p * mass[-1])
        return ranked[: last + 1] if params.top_p < 1 else ranked

    def min_p(ranked: Ids) -> Ids:
        return ranked[weights[ranked] >= params.min_p]

    first, second, third = {
        "transformers": (top_k, top_p, min_p),
        "vllm": (min_p, top_k, top_p),
        "sglang": (top_p, top_k, min_p),
    }[params.convention]
    ranked = third(second(first(top_n_sigma(whole, params.top_n_sigma))))
    kept = typical(whole._replace(ranked=ranked), params.typical_p)
    kept = likely_enough(kept, params.epsilon_cutoff)
    eta = params.eta_cutoff
    return whole, likely_enough(kept, min(eta, np.sqrt(eta) * np.exp(-kept.entropy())))


def top_n_sigma(whole: Distribution, deviations: float) -> Ids:
    logits = whole.logits[whole.ranked].astype(np.float64)
    if not deviations:
        return whole.ranked
    return np.extract(logits - logits[0] >= -deviations * logits.std(), whole.ranked)


def typical(kept: Distribution, share: float) -> Distribution:
    if share == 1:
        return kept
    surprises = kept.surprises()
    distances = np.abs(surprises - kept.entropy())
    nearest_first = np.argsort(distances)
    mass = np.cumsum(np.exp(-surprises[nearest_first]))
    radius = distances[nearest_first[np.searchsorted(mass, share * mass[-1])]]
    return kept._replace(ranked=kept.ranked[distances <= radius])


def likely_enough(kept: Distribution, least: float) -> Distribution:
    """The tokens with at least this probability, and in any case the likeliest."""
    is_best = kept.logits[kept.ranked] == kept.logits[kept.ranked[0]]
    return kept._replace(ranked=kept.ranked[is_best | (np.exp(-kept.surprises()) >= least)])


def draw(scores: RowLogits, request: SamplingRequest, position: int) -> int:
    """Draw from the softmax of `scores`: add Gumbel noise to each, and take the largest."""
    key = noise.stream_key(
        seed_low=np.array([request.seed % 2**32], np.uint32),
        seed_high=np.array([request.seed >> 32], np.uint32),
        choice=np.array([request.choice], np.uint32),
        position=np.array([position], np.uint32),
    )
    bits = noise.token_bits(key, np.arange(len(scores), dtype=np.uint32))
    return int(np.argmax(scores + noise.gumbel(bits)))
