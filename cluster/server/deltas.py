"""Join and split the pieces in which a choice is streamed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from samplepool.cluster.outputs import CompletionOutput, SamplingMask


def joined(pieces: Sequence[CompletionOutput]) -> CompletionOutput:
    last = pieces[-1]
    if len(pieces) == 1:
        return last
    masks = [piece.sampling_mask for piece in pieces if piece.sampling_mask]
    observed = [piece.observations for piece in pieces if piece.observations]
    return replace(
        last,
        text="".join(piece.text for piece in pieces),
        token_ids=_flat(piece.token_ids for piece in pieces),
        logprobs=None if last.logprobs is None else _flat(x.logprobs or () for x in pieces),
        sampling_mask=last.sampling_mask
        and SamplingMask(_flat(x.token_ids for x in masks), _flat(x.truncated for x in masks)),
        observations=last.observations
        and {name: _flat(x[name] for x in observed) for name in last.observations},
    )


def split(piece: CompletionOutput, count: int) -> tuple[CompletionOutput, CompletionOutput]:
    """The first `count` tokens with all of the text, and the other tokens."""
    return _part(piece, slice(count), piece.text), _part(piece, slice(count, None), "")


def _part(piece: CompletionOutput, tokens: slice, text: str) -> CompletionOutput:
    mask, observed = piece.sampling_mask, piece.observations
    return replace(
        piece,
        text=text,
        token_ids=piece.token_ids[tokens],
        logprobs=piece.logprobs and piece.logprobs[tokens],
        sampling_mask=mask and SamplingMask(mask.token_ids[tokens], mask.truncated[tokens]),
        observations=observed and {name: values[tokens] for name, values in observed.items()},
    )


def _flat(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return list(chain.from_iterable(lists))
