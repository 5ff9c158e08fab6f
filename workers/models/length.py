"""How long a request may be, and what that length does to a model with LongRoPE."""

from collections.abc import Sequence
from typing import NamedTuple

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.outline import Outline


class ModelLength(NamedTuple):
    max_model_len: int
    has_long_rope: bool = False  # It changes every token, and so is part of the fingerprint.
    warnings: Sequence[str] = ()


def choose_length(outlines: Sequence[Outline], wanted: int | None) -> ModelLength:
    """`wanted` is the pool's option. Raises InvalidParameterError if the model cannot go so far.

    transformers switches LongRoPE's factors for a whole sequence once that grows too long. Here a
    token's bits must not depend on later ones, so a pool has one set of factors for all requests.
    """
    most = min(outline.max_positions for outline in outlines)
    if wanted and wanted > most:
        raise InvalidParameterError("max_model_len", f"{wanted} is more than the model's {most}")
    short = min(outline.short_positions or most for outline in outlines)
    if short >= most or (wanted and wanted <= short):
        return ModelLength(wanted or most)
    if wanted:
        warning = (
            f"Since max_model_len is above {short}, every request gets LongRoPE's long factors. "
            f"transformers gives those only to sequences of more than {short} tokens."
        )
        return ModelLength(wanted, has_long_rope=True, warnings=[warning])
    warning = (
        f"Requests are limited to {short} tokens, up to which the model has LongRoPE's short "
        f"factors. For its long ones and up to {most} tokens, set max_model_len."
    )
    return ModelLength(short, warnings=[warning])
