"""Output that comes with a request, to go on from, to score or to verify.

A token that needs no report joins the row's history, and costs what a token of the prompt does.
The others run as drafts, so many of them fit one step. For a score the sampler is made to take
them. To verify it draws as ever, and the first draft that it refuses is the first mismatch.
"""

from typing import NamedTuple

from samplepool.cluster.model.prompts import Purpose, WithOutput
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.vocabulary import checked_ids


class GivenOutput(NamedTuple):
    token_ids: list[int]
    purpose: Purpose
    in_history: int  # How many of them, from the first, are not run as drafts.
    choice: int | None


def check_given(
    given: WithOutput, params: SamplingParams, vocab_size: int, room: int
) -> GivenOutput:
    """`room` is what max_model_len leaves beside the prompt. Raises InvalidParameterError."""
    field = "output_token_ids"
    if isinstance(given.token_ids, list | tuple) and len(given.token_ids) > room:
        raise _too_long(len(given.token_ids), f"the {max(room, 0)} that max_model_len leaves")
    token_ids = checked_ids(field, given.token_ids, vocab_size)
    if len(token_ids) > room:
        raise _too_long(len(token_ids), f"the {max(room, 0)} that max_model_len leaves")
    choice = given.choice
    if choice is not None and not (type(choice) is int and 0 <= choice < params.n):
        raise InvalidParameterError("choice", f"should be an index below n, which is {params.n}")

    in_history = given.trusted
    if given.purpose == "continue":
        if params.max_tokens is not None and len(token_ids) > params.max_tokens:
            raise _too_long(len(token_ids), f"max_tokens ({params.max_tokens}), which counts them")
        has_logprobs = params.num_logprobs is not None
        has_reports = has_logprobs or params.return_sampling_mask or params.observers
        if not (has_reports or params.structured_outputs):
            # The last one runs, so that an output that is complete ends as any other does.
            in_history = max(len(token_ids) - 1, 0)
    return GivenOutput(token_ids, given.purpose, in_history, choice)


def _too_long(count: int, limit: str) -> InvalidParameterError:
    return InvalidParameterError("output_token_ids", f"{count} tokens are more than {limit}")
