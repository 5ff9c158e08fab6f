"""What a model needs in order to make drafts for another. The pool and its shards both check it."""

from collections.abc import Iterator
from contextlib import contextmanager

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.architecture import Architecture


def draft_length(model: Architecture) -> int:
    """The longest row that it can draft for. Raises InvalidParameterError if there is none.

    It borrows the target's block tables, and so has no pool of its own for a window or a state.
    """
    log = model.log()
    if log.states:
        raise InvalidParameterError("model", f"{model.model_type} has recurrent layers")
    windows = [cache.window for cache in log.caches.values() if cache.window]
    return min([model.shape.max_positions, *windows])


@contextmanager
def naming_draft(name: str) -> Iterator[None]:
    """Otherwise an error about the draft model would seem to be about the target."""
    try:
        yield
    except InvalidParameterError as error:
        problem = error.problem if error.field == "model" else str(error)
        raise InvalidParameterError(
            "speculative_config", f"draft model {name}: {problem}"
        ) from None
