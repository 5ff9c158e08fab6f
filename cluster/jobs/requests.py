"""Turn a job's entries into requests for a pool, or into the errors that stand for them."""

import logging
import reprlib
from collections.abc import Container, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.disk_tables import name_set
from samplepool.cluster.jobs.inputs.entries import InputEntry
from samplepool.cluster.jobs.lines import RequestOrigin
from samplepool.cluster.model.prompts import Chat
from samplepool.cluster.openai.requests import OpenAIRequest, load_object, read_request
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

logger = logging.getLogger("samplepool")


@dataclass(frozen=True)
class Models:
    """What a request's `model` may name. Its methods raise InvalidParameterError."""

    base: str = ""
    adapters: tuple[str, ...] = ()

    def require_adapter(self, lora: object) -> None:
        if lora is not None and lora not in self.adapters:
            problem = f"no adapter is named {reprlib.repr(lora)}; the job has {self._listed()}"
            raise InvalidParameterError("lora", problem)

    def with_lora(self, body: Mapping[str, Any]) -> Mapping[str, Any]:
        """Where there is no adapter to choose, `model` may say anything."""
        model = body.get("model")
        if model in self.adapters:
            if body.get("lora") not in (None, model):
                raise InvalidParameterError("lora", f"differs from model, which is {model!r}")
            return {**body, "lora": model}
        if self.adapters and model not in (None, self.base):
            known = f"the model {self.base!r} nor one of its adapters ({self._listed()})"
            raise InvalidParameterError("model", f"{reprlib.repr(model)} is neither {known}")
        return body

    def _listed(self) -> str:
        return ", ".join(map(repr, self.adapters)) or "none"


_NO_ADAPTERS = Models()


def admit_entries(
    entries: Iterable[InputEntry],
    *,
    done: Container[int],
    pool: PoolClient,
    defaults: Mapping[str, Any],
    seed: int,
    chat_date: str | None = None,
    separates_reasoning: bool = True,
    models: Models = _NO_ADAPTERS,
) -> Generator[tuple[RequestOrigin, RequestState | Exception]]:
    requests = read_entries(
        entries,
        done=done,
        defaults=defaults,
        seed=seed,
        chat_date=chat_date,
        separates_reasoning=separates_reasoning,
        models=models,
    )
    with closing(requests):
        for origin, request in requests:
            yield origin, admit(origin, request, pool)


def read_entries(
    entries: Iterable[InputEntry],
    *,
    done: Container[int],
    defaults: Mapping[str, Any],
    seed: int | None,
    chat_date: str | None,
    separates_reasoning: bool,
    models: Models,
) -> Generator[tuple[RequestOrigin, OpenAIRequest | Exception]]:
    """Entries that are done yield nothing, but are read, since a later one may repeat their id.

    Without the job's `seed`, a request that has no seed is left with None.
    """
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
                yield _read(origin, fields, defaults, seed, chat_date, separates_reasoning, models)


def admit(
    origin: RequestOrigin, request: OpenAIRequest | Exception, pool: PoolClient
) -> RequestState | Exception:
    """An error that is this entry's own is returned. One that is not, is raised."""
    if isinstance(request, Exception):
        return request
    try:
        return request.admit(pool, origin.custom_id)
    except Exception as error:
        if isinstance(error, InvalidParameterError) and error.field == "lora":
            # The job has this adapter, so whoever shares the pool has unloaded it.
            raise PoolError(f"{origin.place}: {error.problem}") from None
        return _own_error(origin, error)


def _read(
    origin: RequestOrigin,
    fields: dict[str, Any],
    defaults: Mapping[str, Any],
    job_seed: int | None,
    chat_date: str | None,
    separates_reasoning: bool,
    models: Models,
) -> tuple[RequestOrigin, OpenAIRequest | Exception]:
    try:
        body, response_options = job_lines.body_of(fields)
        origin = replace(origin, response_options=response_options)
        request = read_request(models.with_lora(body), defaults)
        models.require_adapter(request.fields.get("lora"))
        request = with_seed(request, job_seed, origin.custom_id)
    except Exception as error:
        return origin, _own_error(origin, error)
    if isinstance(request.prompt, Chat):
        options = replace(request.prompt.options, separates_by_default=separates_reasoning)
        request = replace(request, prompt=replace(request.prompt, date=chat_date, options=options))
    origin = replace(
        origin,
        is_chat=request.is_chat,
        echo=request.echo,
        return_tokens_as_token_ids=request.return_tokens_as_token_ids,
    )
    return origin, request


def _own_error(origin: RequestOrigin, error: Exception) -> Exception:
    """Even a fault of ours counts as the entry's, or it would stop every run of the job."""
    if isinstance(error, InvalidParameterError):
        return error
    if isinstance(error, PoolError | OSError | MemoryError):
        raise error
    logger.warning("%s failed: %r", origin.place.capitalize(), error)
    return error


def _fields_of(entry: InputEntry) -> dict[str, Any]:
    if isinstance(entry.content, InvalidParameterError):
        raise entry.content
    if isinstance(entry.content, str):
        return load_object(entry.content, "line")
    return entry.content


def with_seed(request: OpenAIRequest, job_seed: int | None, custom_id: str) -> OpenAIRequest:
    """Unless it has a seed, it gets the one that a pool with `job_seed` would give it."""
    own: dict[str, Any] = {"seed": request.fields.get("seed")}
    if own["seed"] is not None and SamplingParams(**own).seed is not None:  # -1 asks for none.
        return request
    seed = None if job_seed is None else derive_seed(job_seed, f"id:{custom_id}")
    return replace(request, fields={**request.fields, "seed": seed})
