"""Turn a job's rows into requests for a pool, or into the error lines that stand for them."""

import logging
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.disk_tables import name_set
from samplepool.cluster.jobs.entries import Row
from samplepool.cluster.jobs.lines import Line
from samplepool.cluster.jobs.progress import Tally
from samplepool.cluster.openai.requests import OpenAIRequest, load_object, read_request
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

logger = logging.getLogger("samplepool")


def admitted(
    rows: Iterable[Row], done: Tally, pool: PoolClient, defaults: Mapping[str, Any], seed: int
) -> Generator[tuple[Line, RequestState | Exception]]:
    """Rows that are done are read too, since a later one may repeat their custom_id."""
    with name_set() as names:
        for row in rows:
            line = Line(row.number, row.place, str(row.number))
            outcome: RequestState | Exception
            try:
                entry = _entry_of(row)
                is_named = entry.get("custom_id") is not None
                line = replace(line, custom_id=job_lines.take_custom_id(entry, row.number))
            except InvalidParameterError as error:
                if row.number not in done:
                    yield line, error
                continue
            is_repeat = is_named and not names.add(line.custom_id)
            if row.number in done:
                continue
            try:
                if is_repeat:  # It would share its seed, and could not be told apart.
                    raise InvalidParameterError("custom_id", "an earlier line has the same one")
                asked = _seeded(read_request(job_lines.body_of(entry), defaults), seed, line)
                line = replace(line, is_chat=asked.is_chat, echo=asked.echo)
                outcome = asked.admit(pool, line.custom_id)
            except InvalidParameterError as error:
                outcome = error
            except (PoolError, OSError, MemoryError):
                raise
            except Exception as error:  # Or this one row would stop every run of the job.
                logger.warning("%s failed: %r", row.place.capitalize(), error)
                outcome = error
            yield line, outcome


def _entry_of(row: Row) -> dict[str, Any]:
    if isinstance(row.content, InvalidParameterError):
        raise row.content
    return load_object(row.content, "line") if isinstance(row.content, str) else row.content


def _seeded(asked: OpenAIRequest, job_seed: int, line: Line) -> OpenAIRequest:
    """With the seed that a pool of `job_seed` would give it."""
    own: dict[str, Any] = {"seed": asked.fields.get("seed")}
    if own["seed"] is not None and SamplingParams(**own).seed is not None:  # -1 asks for none.
        return asked
    seed = derive_seed(job_seed, f"id:{line.custom_id}")
    return replace(asked, fields={**asked.fields, "seed": seed})
