"""A row's parameters as kernels want them. This is where the conventions become plain flags."""

from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.controls import Controls

if TYPE_CHECKING:
    from samplepool.sampling.params import SamplingParams

GREEDY_BELOW = 1e-5
VLLM_LEAST_TEMPERATURE = 0.01
_FLOAT32 = np.finfo(np.float32)

# The bits of `needs`. Each stands for work that a sampler skips unless some row has it set.
PENALTIES = 1 << 0
BIAS = 1 << 1
MASK = 1 << 2
PROCESSORS = 1 << 3
OBSERVERS = 1 << 4
EXACT_TOP_K = 1 << 5  # Top-k keeps exactly k tokens, and not every tie with the k-th.
SAMPLING_MASK = 1 << 6
RAW_LOGPROBS = 1 << 7
TEMPERATURE_LOGPROBS = 1 << 8
PROCESSED_LOGPROBS = 1 << 9
FORCED = 1 << 10  # The row's first tokens are given, and not drawn.
ADAPTIVE = 1 << 11  # Top-n-sigma, typical-p, epsilon or eta.
NAMED_LOGPROBS = 1 << 12  # The row has `logprob_token_ids`.
ANY_LOGPROBS = RAW_LOGPROBS | TEMPERATURE_LOGPROBS | PROCESSED_LOGPROBS
_LOGPROBS = {
    "raw_logprobs": RAW_LOGPROBS,
    "temperature_logprobs": TEMPERATURE_LOGPROBS,
    "processed_logprobs": PROCESSED_LOGPROBS,
}

# One row's record. A filter that is off, as on greedy rows, has the value that keeps every token.
SETTINGS = np.dtype(
    [
        ("top_p", np.float64),
        ("typical_p", np.float64),
        ("temperature", np.float32),
        ("log_min_p", np.float32),
        ("top_n_sigma", np.float32),
        ("log_epsilon", np.float32),
        ("log_eta", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("top_k", np.int32),
        ("logprobs", np.int32),
        ("seed_low", np.uint32),
        ("seed_high", np.uint32),
        ("choice", np.uint32),
        ("needs", np.uint16),
        ("greedy", np.bool_),
        # Whether top-p takes its share of only the tokens that the other filter kept.
        ("top_p_after_top_k", np.bool_),
        ("top_p_after_min_p", np.bool_),
        # The repetition penalty comes after the other two, and ignores the prompt.
        ("repetition_last", np.bool_),
        ("bias_last", np.bool_),  # The bias is added after the penalties.
    ],
    align=True,
)
_in_field_order: Callable[..., tuple[object, ...]] = itemgetter(*(SETTINGS.names or ()))


def positive_float32(value: float) -> np.float32:
    """The nearest float32 that is neither 0 nor infinite."""
    return np.float32(min(max(value, float(_FLOAT32.tiny)), float(_FLOAT32.max)))


def without_filters(settings: NDArray[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
    """A copy in which these rows have no top-k, top-p or min-p, since a mask has applied them."""
    settings = settings.copy()
    settings["top_k"][rows] = 0
    settings["top_p"][rows] = 1
    settings["log_min_p"][rows] = -np.inf
    settings["needs"][rows] &= ~np.uint16(EXACT_TOP_K)
    return settings


def settings_of(
    params: "SamplingParams", controls: Controls, seed: int, choice: int, is_forced: bool
) -> tuple[object, ...]:
    """A row's values, in the order of the fields of SETTINGS."""
    vllm = params.convention == "vllm"
    sglang = params.convention == "sglang"
    temperature = params.temperature
    if vllm and temperature > 0:
        temperature = max(temperature, VLLM_LEAST_TEMPERATURE)
    greedy = temperature < GREEDY_BELOW or params.top_k == 1
    top_k = params.top_k if not greedy and 0 < params.top_k < controls.vocabulary.drawable else 0
    penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
    changing_mask = controls.longest_prefix or params.min_tokens or params.structured_outputs
    adaptive = (params.top_n_sigma, params.typical_p, params.epsilon_cutoff, params.eta_cutoff)
    named = params.logprob_token_ids

    def log_of(least: float) -> float:
        return -np.inf if greedy or least == 0 else np.log(least)

    needs = {
        PENALTIES: penalties != (1, 0, 0),
        BIAS: params.logit_bias,
        MASK: changing_mask or params.no_repeat_ngram_size or controls.mask is not None,
        PROCESSORS: controls.processors,
        OBSERVERS: controls.observers,
        EXACT_TOP_K: sglang and top_k,
        SAMPLING_MASK: params.return_sampling_mask,
        _LOGPROBS[params.logprobs_mode]: params.logprobs is not None or named,
        FORCED: is_forced,
        ADAPTIVE: not greedy and adaptive != (0, 1, 0, 0),
        NAMED_LOGPROBS: named,
    }
    values = {
        "top_p": 1.0 if greedy else params.top_p,
        "temperature": 1.0 if greedy else positive_float32(temperature),
        "log_min_p": log_of(params.min_p),
        "top_n_sigma": 0
        if greedy or not params.top_n_sigma
        else positive_float32(params.top_n_sigma),
        "typical_p": 1.0 if greedy else params.typical_p,
        "log_epsilon": log_of(params.epsilon_cutoff),
        "log_eta": log_of(params.eta_cutoff),
        "repetition_penalty": positive_float32(params.repetition_penalty),
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "top_k": top_k,
        "logprobs": 0 if named else params.logprobs or 0,
        "seed_low": seed % 2**32,
        "seed_high": seed >> 32,
        "choice": choice,
        "needs": sum(bit for bit, needed in needs.items() if needed),
        "greedy": greedy,
        "top_p_after_top_k": not sglang,
        "top_p_after_min_p": vllm,
        "repetition_last": sglang,
        "bias_last": sglang,
    }
    return _in_field_order(values)
