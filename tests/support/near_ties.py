"""Whether rounding alone can make a sampler draw a token, worked out in float64."""

import numpy as np

from samplepool.sampling import noise, reference

ROUNDING = 1e-5


def could_win(token, logits, step, row):
    """It has to lie within rounding of the survivors, and of the best score among the sure ones."""
    request = step.histories[row].request
    processed, _ = reference.process(logits[row], step, row)

    def survivors(slack):
        params = request.params
        nudged = {"min_p": min(params.min_p / slack, 1)}
        nudged["top_p"] = params.top_p * slack if params.top_p < 1 else 1
        nudged["typical_p"] = params.typical_p * slack if params.typical_p < 1 else 1
        nudged["top_n_sigma"] = params.top_n_sigma * slack
        nudged["epsilon_cutoff"] = params.epsilon_cutoff / slack
        nudged["eta_cutoff"] = params.eta_cutoff / slack
        return reference.truncate(processed, params.model_copy(update=nudged))[1]

    sure = survivors(1 - ROUNDING)
    possible = survivors(1 + ROUNDING)
    words = [request.seed % 2**32, request.seed >> 32, request.choice, step.positions[row]]
    key = noise.stream_key(*np.array(words, np.uint32)[:, None])
    scores = (processed.astype(np.float64) - processed.max()) / sure.temperature
    scores += noise.gumbel(noise.token_bits(key, np.arange(len(scores), dtype=np.uint32)))
    return token in possible.ranked and scores[token] >= scores[sure.ranked].max() - ROUNDING
