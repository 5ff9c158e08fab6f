"""Parse and admit each request on threads that it shares only with requests of a like cost."""

import contextlib
import itertools
import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from samplepool.cluster.limits import LARGE_BODY_BYTES, MAX_BODY_FIELDS, SMALL_BODY_BYTES
from samplepool.cluster.openai.fields import structure_of
from samplepool.cluster.openai.responses.request import chat_format
from samplepool.cluster.server.bodies import parse_body
from samplepool.cluster.server.calls import count_choices
from samplepool.cluster.server.isolation.executors import BoundedExecutor, Result
from samplepool.sampling.errors import InvalidParameterError

Size = Literal["small", "large", "huge"]
Novelty = Literal["none", "known", "new"]  # Of a request's grammar.

_SIZES: tuple[Size, ...] = ("small", "large", "huge")
_NOVELTIES: tuple[Novelty, ...] = ("none", "known", "new")
_MANY_CHOICES = 256  # Admitting more takes as long as a huge body does, however short the prompts.
_KNOWN_GRAMMARS = 1024


class _Cost(NamedTuple):
    size: Size
    grammar: Novelty


class AdmissionThreads:
    """Only the loop may call it.

    Checking a new grammar can take seconds. One that has passed before is in the pool's cache, and
    so has threads of its own.
    """

    def __init__(self) -> None:
        costs = itertools.starmap(_Cost, itertools.product(_SIZES, _NOVELTIES))
        self._executors = {cost: _executor_for(cost) for cost in costs}
        self._known_grammars: OrderedDict[int, None] = OrderedDict()  # Keys, the oldest first.

    @property
    def has_large_work(self) -> bool:
        return any(executor.is_heavy and executor.pending for executor in self._executors.values())

    async def run(self, raw: bytes, work: Callable[[dict[str, Any]], Result]) -> Result:
        """Parse a body, and do `work` on its fields in a thread."""
        if len(raw) <= SMALL_BODY_BYTES:
            body = _fields_of(raw)
            size: Size = "huge" if count_choices(body) > _MANY_CHOICES else "small"
            return await self._run_by_cost(size, _grammar_key(body), partial(work, body))

        # Parsed, a body can take twenty times its size. So it waits for a thread only as bytes,
        # and is parsed again if it turns out to belong on other threads.
        first_size: Size = "huge" if len(raw) > LARGE_BODY_BYTES else "large"

        def work_or_redirect() -> Result | _Redirect:
            body = _fields_of(raw)
            size: Size = "huge" if count_choices(body) > _MANY_CHOICES else first_size
            key = _grammar_key(body)
            return work(body) if size == first_size and key is None else _Redirect(size, key)

        outcome = await self._executors[_Cost(first_size, "none")].run(work_or_redirect)
        if not isinstance(outcome, _Redirect):
            return outcome
        return await self._run_by_cost(outcome.size, outcome.key, lambda: work(_fields_of(raw)))

    async def _run_by_cost(self, size: Size, key: int | None, work: Callable[[], Result]) -> Result:
        if key is None:
            return await self._executors[_Cost(size, "none")].run(work)
        known = self._known_grammars
        result = await self._executors[_Cost(size, "known" if key in known else "new")].run(work)
        known[key] = None
        known.move_to_end(key)
        if len(known) > _KNOWN_GRAMMARS:
            known.popitem(last=False)
        return result


class _Redirect(NamedTuple):
    size: Size
    key: int | None


def _executor_for(cost: _Cost) -> BoundedExecutor:
    if cost == _Cost("small", "new"):
        # These threads can be many, since they only wait for the processes that check grammars.
        return BoundedExecutor("grammars", threads=256, max_pending=8192)
    if cost.size == "small":
        return BoundedExecutor("requests", threads=4, max_pending=8192)
    threads = 1 if cost.size == "huge" else 2
    return BoundedExecutor("large requests", threads, max_pending=256, is_heavy=True)


def _fields_of(raw: bytes) -> dict[str, Any]:
    body = parse_body(raw)
    if len(body) > MAX_BODY_FIELDS:  # pydantic would describe every one that it does not know.
        raise InvalidParameterError("body", f"has more than {MAX_BODY_FIELDS} fields")
    return body


def _grammar_key(body: Mapping[str, Any]) -> int | None:
    """None if the body has no grammar. A collision only gives a request the wrong threads."""
    structure = body.get("structured_outputs")
    response_format = body.get("response_format")
    if isinstance(text := body.get("text"), dict):  # Where /v1/responses has it.
        response_format = chat_format(text.get("format"))
    if structure is None and response_format is not None:
        with contextlib.suppress(InvalidParameterError):  # Admission reports it.
            structure = structure_of(response_format)
    # Tools and a budget for reasoning may become a grammar too.
    parts = [structure, body.get("tools") or None, body.get("thinking_token_budget")]
    if all(part is None for part in parts):
        return None
    return hash(json.dumps([*parts, body.get("tool_choice")]))
