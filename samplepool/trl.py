"""Rollouts from a pool for TRL's GRPOTrainer. See docs/trl.md."""

from collections.abc import Callable
from typing import Any

from samplepool.cluster.errors import PoolError
from samplepool.cluster.pool import Pool
from samplepool.cluster.trl.rollouts import Rollouts
from samplepool.sampling.errors import InvalidParameterError, needing_extra

with needing_extra("samplepool.trl", "trl", "accelerate"):
    from accelerate.utils import (  # type: ignore[import-untyped]
        broadcast_object_list,
        gather_object,
    )

__all__ = ["rollout_func"]


def rollout_func(
    pool: Pool | None, *, sleep_level: int = 0
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A function for `GRPOTrainer(rollout_func=...)`, which samples from `pool`.

    Before it samples, it sends the trainer's weights or adapter if the pool does not have them.

    Args:
        pool: A pool of the trainer's model. Only the trainer's main process uses it, so the others
            may pass None.
        sleep_level: With 1 or 2, the pool sleeps at that level after each rollout.

    The function raises InvalidParameterError for a trainer or a prompt that the pool cannot serve,
    and PoolError if a completion fails or is aborted. It does so in each of the trainer's
    processes.
    """
    if not isinstance(pool, Pool | None):
        raise InvalidParameterError("pool", f"should be a Pool, got {type(pool).__name__}")
    if type(sleep_level) is not int or sleep_level not in (0, 1, 2):
        raise InvalidParameterError("sleep_level", "should be 0, 1 or 2")
    rollouts = Rollouts(pool, sleep_level) if pool else None

    def on_main_process(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if rollouts is None:
            raise InvalidParameterError("pool", "is None in the trainer's main process")
        return rollouts.sample(prompts, trainer)

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        accelerator = trainer.accelerator
        by_process = gather_object([prompts])
        columns = _computed_once(
            lambda: on_main_process([prompt for own in by_process for prompt in own], trainer),
            accelerator.is_main_process,
        )
        start = sum(map(len, by_process[: accelerator.process_index]))
        return {name: values[start : start + len(prompts)] for name, values in columns.items()}

    return rollout


def _computed_once(compute: Callable[[], dict[str, Any]], is_main_process: bool) -> dict[str, Any]:
    """Every process gets the main one's result or its error, so that none is left waiting."""
    if not is_main_process:
        [outcome] = broadcast_object_list([None])
        if isinstance(outcome, Exception):
            raise outcome
        return dict(outcome)
    try:
        result = compute()
    except Exception as error:
        # Another library's error may not survive the trip.
        is_ours = isinstance(error, InvalidParameterError | PoolError)
        sent = error if is_ours else PoolError(f"the main process's rollout raised {error!r}")
        broadcast_object_list([sent])
        raise
    broadcast_object_list([result])
    return result
