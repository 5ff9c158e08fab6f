"""Sampling as a stage of Ray Data."""

import os
from typing import Any

from ray.data import ActorPoolStrategy, Dataset

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.detached import PoolRecipe
from samplepool.cluster.jobs.tables.stage import BATCHES_AT_ONCE, SamplingStage
from samplepool.cluster.pool import Pool, client_of
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import random_seed
from samplepool.sampling.params import SamplingParams

__all__ = ["generate"]

_LINGER_SECONDS = 30  # Ray Data has this long to replace the stage's last actor.


def generate(
    dataset: Dataset,
    model: str | os.PathLike[str] | Pool,
    *,
    prompt_column: str = "prompt",
    params: SamplingParams | None = None,
    **pool_options: Any,
) -> Dataset:
    """A lazy data set with a row for each choice: its row of `dataset`, and the answer's columns.

    Those are `generated_text`, `generated_tokens`, `finish_reason`, `seed` and `error`. A row's
    answer follows from that row alone. One that is no valid request has only an `error`.

    Args:
        dataset: As in a job, a column that is named after a sampling field overrides `params`.
        model: A hub name or folder, for a pool that runs while the stage does. Or a `Pool`, which
            has to stay open until then.
        prompt_column: It holds text, token ids or conversations.
        params: By default, the model's own.
        pool_options: Those of `Pool`. From `seed`, rows without one derive theirs: by their
            `custom_id`, or else by their content. Only `seed` can go with a `Pool`.

    Raises:
        InvalidParameterError: For options that cannot work. A model that cannot be loaded, or a
            column that is missing, fails the data set when it runs.
    """
    if not isinstance(dataset, Dataset):
        raise InvalidParameterError("dataset", "should be a ray.data.Dataset")
    if not isinstance(prompt_column, str):
        raise InvalidParameterError("prompt_column", "should be a column's name")
    params = None if params is None else SamplingParams._plain(SamplingParams.coerce(params))
    config = PoolConfig(**pool_options)
    if isinstance(model, Pool):
        if others := sorted(pool_options.keys() - {"seed"}):
            raise InvalidParameterError(others[0], "cannot go with a pool that is running already")
        connect = client_of(model).connector()
        batch_size = client_of(model).info.max_num_seqs
        replicas = max(len(model.status().replicas), 1)
    elif isinstance(model, str | os.PathLike):
        for option in pool_options.keys() & {"address", "lifetime"}:
            raise InvalidParameterError(option, "follows the data set; give a Pool to choose it")
        connect = PoolRecipe.of(os.fspath(model), config, None, _LINGER_SECONDS).connect
        groups = config.groups().values()
        batch_size = max(group.max_num_seqs for group in groups)
        replicas = config.max_replicas or sum(group.data_parallel_size for group in groups)
    else:
        raise InvalidParameterError("model", "should be a hub name, a folder or a Pool")
    seed = random_seed() if config.seed is None else config.seed  # One for all runs and retries.
    return dataset.map_batches(
        SamplingStage,
        fn_constructor_args=(connect, prompt_column, params, seed),
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=ActorPoolStrategy(size=replicas, max_concurrent_calls_per_actor=BATCHES_AT_ONCE),
        num_cpus=0,  # The pool may have reserved them all, and the stage mostly waits for it.
        udf_modifying_row_count=True,
    )
