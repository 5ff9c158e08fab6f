"""Join and split deltas. A delta is what a streamed choice has added since its last one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from samplepool.cluster.outputs import CompletionOutput, SamplingMask


def join_deltas(deltas: Sequence[CompletionOutput]) -> CompletionOutput:
    last = deltas[-1]
    if len(deltas) == 1:
        return last
    logprobs = last.logprobs
    if logprobs is not None:
        logprobs = _flat(delta.logprobs or () for delta in deltas)
    mask = last.sampling_mask
    if mask:
        masks = [delta.sampling_mask for delta in deltas if delta.sampling_mask]
        mask = SamplingMask(
            token_ids=_flat(part.token_ids for part in masks),
            truncated=_flat(part.truncated for part in masks),
        )
    observations = last.observations
    if observations:
        observed = [delta.observations for delta in deltas if delta.observations]
        observations = {name: _flat(part[name] for part in observed) for name in observations}
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning or "" for delta in deltas) or None,
        tool_calls=_flat(delta.tool_calls for delta in deltas),
        token_ids=_flat(delta.token_ids for delta in deltas),
        logprobs=logprobs,
        sampling_mask=mask,
        observations=observations,
    )


def split_delta(delta: CompletionOutput, count: int) -> tuple[CompletionOutput, CompletionOutput]:
    """The first `count` tokens with all of the text, and the other tokens."""
    return _part(delta, slice(count), delta.text), _part(delta, slice(count, None), "")


def _part(delta: CompletionOutput, tokens: slice, text: str) -> CompletionOutput:
    mask = delta.sampling_mask
    observed = delta.observations
    return replace(
        delta,
        text=text,
        token_ids=delta.token_ids[tokens],
        logprobs=delta.logprobs and delta.logprobs[tokens],
        sampling_mask=mask and SamplingMask(mask.token_ids[tokens], mask.truncated[tokens]),
        observations=observed and {name: values[tokens] for name, values in observed.items()},
    )


def _flat(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))
