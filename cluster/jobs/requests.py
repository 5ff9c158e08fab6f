"""Turn a job's entries into requests for a pool, or into the errors that stand for them."""

import logging
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.disk_tables import name_set
from samplepool.cluster.jobs.entries import InputEntry
from samplepool.cluster.jobs.lines import RequestOrigin
from samplepool.cluster.jobs.progress import JobProgress
from samplepool.cluster.model.prompts import Chat
from samplepool.cluster.openai.requests import OpenAIRequest, load_object, read_request
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

logger = logging.getLogger("samplepool")


def admit_entries(
    entries: Iterable[InputEntry],
    *,
    done: JobProgress,
    pool: PoolClient,
    defaults: Mapping[str, Any],
    seed: int,
    chat_date: str | None = None,
) -> Generator[tuple[RequestOrigin, RequestState | Exception]]:
    """Entries that are done yield nothing, but are read, since a later one may repeat their id."""
    with name_set() as custom_ids:
        for entry in entries:
            number = entry.number
            origin = RequestOrigin(number=number, place=entry.place, custom_id=str(number))
            try:
                fields = _fields_of(entry)
                has_own_id = fields.get("custom_id") is not None
                origin = replace(origin, custom_id=job_lines.take_custom_id(fields, number))
            except InvalidParameterError as error:
                if number not in done:
                    yield origin, error
                continue
            is_repeat = has_own_id and not custom_ids.add(origin.custom_id)
            if number in done:
                continue
            if is_repeat:  # The two would share a seed, and could not be told apart.
                yield origin, InvalidParameterError("custom_id", "an earlier line has the same one")
            else:
                yield _admit(origin, fields, pool, defaults, seed, chat_date)


def _admit(
    origin: RequestOrigin,
    fields: dict[str, Any],
    pool: PoolClient,
    defaults: Mapping[str, Any],
    job_seed: int,
    chat_date: str | None,
) -> tuple[RequestOrigin, RequestState | Exception]:
    """An error that is this entry's own is returned. One that is not, is raised."""
    try:
        request = read_request(job_lines.body_of(fields), defaults)
        request = _with_seed(request, job_seed, origin.custom_id)
        if isinstance(request.prompt, Chat):
            request = replace(request, prompt=replace(request.prompt, date=chat_date))
        origin = replace(
            origin,
            is_chat=request.is_chat,
            echo=request.echo,
            return_tokens_as_token_ids=request.return_tokens_as_token_ids,
        )
        return origin, request.admit(pool, origin.custom_id)
    except InvalidParameterError as error:
        return origin, error
    except (PoolError, OSError, MemoryError):
        raise
    except Exception as error:  # Otherwise this one entry would stop every run of the job.
        logger.warning("%s failed: %r", origin.place.capitalize(), error)
        return origin, error


def _fields_of(entry: InputEntry) -> dict[str, Any]:
    if isinstance(entry.content, InvalidParameterError):
        raise entry.content
    if isinstance(entry.content, str):
        return load_object(entry.content, "line")
    return entry.content


def _with_seed(request: OpenAIRequest, job_seed: int, custom_id: str) -> OpenAIRequest:
    """Unless it has a seed, it gets the one that a pool with `job_seed` would give it."""
    own: dict[str, Any] = {"seed": request.fields.get("seed")}
    if own["seed"] is not None and SamplingParams(**own).seed is not None:  # -1 asks for none.
        return request
    seed = derive_seed(job_seed, f"id:{custom_id}")
    return replace(request, fields={**request.fields, "seed": seed})
