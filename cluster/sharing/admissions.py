"""Many admissions in one message, so that a connected pool makes few round trips."""

import functools
import pickle
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from samplepool.cluster.client import Unchecked
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

_BATCH_BYTES = 4 << 20
_BATCH_SECONDS = 0.05  # A source that is slower than this would keep its own prompts waiting.


class PackedRequest(NamedTuple):
    """It is pickled as soon as it is read, since its source may reuse the objects for the next."""

    prompt_and_id: bytes
    params: bytes  # A batch holds equal neighbours only once.


Batch = list[PackedRequest | InvalidParameterError]  # Only the last can be an error.


def pack(value: object) -> bytes:
    """As bytes, so that what one side cannot pack or unpack fails one call alone."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidParameterError("request", f"should be plain data: {error}") from None


def in_batches(requests: Iterable[Unchecked], most: int) -> Iterator[Batch]:
    """They end at a request that cannot be sent. If `requests` raises, earlier ones come first."""
    source = _packed(requests)
    while True:
        batch: Batch = []
        try:
            _fill(batch, source, most)
        except Exception:
            if batch:
                yield batch
            raise
        if not batch:
            return
        yield batch


def unpack(batch: Iterable[PackedRequest]) -> Iterator[Unchecked]:
    # Admission checks an object of params only once, for all the prompts that share it.
    load_params = functools.cache(pickle.loads)
    for packed in batch:
        prompt, request_id = pickle.loads(packed.prompt_and_id)
        yield Unchecked(prompt, load_params(packed.params), request_id)


def _fill(batch: Batch, source: Iterator[PackedRequest | InvalidParameterError], most: int) -> None:
    deadline = time.monotonic() + _BATCH_SECONDS
    size = 0
    for packed in source:
        batch.append(packed)
        if isinstance(packed, PackedRequest):
            size += len(packed.prompt_and_id)
        if len(batch) >= most or size >= _BATCH_BYTES or time.monotonic() > deadline:
            return


def _packed(requests: Iterable[Unchecked]) -> Iterator[PackedRequest | InvalidParameterError]:
    last_params: Any = None
    packed_params = pack(None)
    for prompt, given_params, request_id in requests:
        try:
            params = None if given_params is None else SamplingParams.coerce(given_params)
            if params is not last_params:
                packed_params = pack(params)
                last_params = params
            packed = PackedRequest(pack((prompt, request_id)), packed_params)
        except InvalidParameterError as error:
            yield error
            return
        yield packed
