"""SGLang's order, stated in dense torch with none of samplepool's code."""

import pytest
import torch
from oracle_cases import END, assert_equal_to_oracle, mixed_batch

from samplepool.sampling import create_sampler


def sglang_scores(row, request):
    """The final scores, and those before any filter."""
    params = request.params
    output = request.output_token_ids
    logits = torch.tensor(row)
    counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=len(row))
    logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    scale = torch.where(counts > 0, params.repetition_penalty, 1.0)
    logits = torch.where(logits < 0, logits * scale, logits / scale)

    banned = [END, *params.stop_token_ids] if len(output) < params.min_tokens else []
    for word in params.bad_words_token_ids:
        if tuple([*output, word[-1]][-len(word) :]) == word:
            banned.append(word[-1])
    if params.allowed_token_ids:
        banned += set(range(len(row))).difference(params.allowed_token_ids)
    logits[banned] = -torch.inf
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    if not params.temperature:
        return logits, logits

    scores = logits.double() / params.temperature
    probabilities, order = scores.softmax(0).sort(descending=True, stable=True)
    dropped = torch.arange(len(row)) >= (params.top_k or len(row))
    if params.top_p < 1:
        dropped |= probabilities.cumsum(0) - probabilities > params.top_p
    dropped |= probabilities < probabilities[0] * params.min_p
    return scores.index_fill(0, order[dropped], -torch.inf), scores


def compare(device, logits, requests):
    final, unfiltered = zip(*map(sglang_scores, logits, requests), strict=True)
    as_arrays = ([row.numpy() for row in rows] for rows in (final, unfiltered))
    assert_equal_to_oracle(create_sampler(device), logits, requests, *as_arrays)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(("rows", "batches"), [(1, 40), (2, 20), (32, 3), (256, 1)])
def test_random_mixed_batches(device, rows, batches):
    for seed in range(batches):
        compare(device, *mixed_batch(seed, rows, "sglang"))


@pytest.mark.parametrize("convention", ["transformers", "vllm"])
def test_the_comparison_tells_the_conventions_apart(convention):
    with pytest.raises(AssertionError):
        compare("cpu", *mixed_batch(0, 256, convention))
