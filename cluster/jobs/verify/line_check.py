"""Check one line: run its request with its tokens as drafts, and write the line again."""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.lines import RequestOrigin
from samplepool.cluster.jobs.submission import transient_cause
from samplepool.cluster.jobs.verify.output_file import OutputLine
from samplepool.cluster.jobs.verify.report import LineFinding
from samplepool.cluster.model.prompts import WithOutput
from samplepool.cluster.openai.requests import OpenAIRequest
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.state import RequestState

# These say when it ran and what its weights were called. The fingerprint says what they were.
_LABELS = ("created", "created_at", "model", "weight_version", "lora_version")
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = 100


class LineCheck:
    """`admitted` is the request as a job would have run it. `verdict` needs all the `replays`."""

    def __init__(self, origin: RequestOrigin, line: OutputLine, admitted: RequestState) -> None:
        self._origin = origin
        self._line = line
        self._admitted = admitted
        self._claimed = _token_ids(line.body)
        self._results: dict[int, RequestOutput] = {}  # Of the replays, by choice.

    @property
    def is_complete(self) -> bool:
        return len(self._results) == len(self._claimed)

    @property
    def tokens(self) -> int:
        return sum(map(len, self._claimed))

    def plain_fault(self) -> LineFinding | None:
        """One that shows without running anything."""
        seed = self._line.body.get("seed")
        choices = self._admitted.params.n
        if error := self._line.fields.get("error"):
            message = error.get("message") if isinstance(error, dict) else error
            return self._finding(f"it has an error for a valid request: {_BRIEF.repr(message)}")
        if not self._claimed:
            return self._finding("each choice should have token_ids, a list of integers")
        if len(self._claimed) != choices:
            return self._finding(
                f"it has {len(self._claimed)} choices, and its request n={choices}"
            )
        if seed != self._admitted.seed:
            own = self._admitted.seed
            return self._finding(f"its seed is {_BRIEF.repr(seed)}, and its request's is {own}")
        return None

    def replays(self, request: OpenAIRequest, pool: PoolClient) -> Iterator[RequestState]:
        """One for each choice. It ends at the first token that the pool would not draw."""
        admitted = self._admitted
        params = admitted.params
        for kind, fingerprint in (admitted.fingerprint_by_kind or {}).items():
            if fingerprint == self._line.body.get("system_fingerprint"):
                params = params.model_copy(update={"device_kind": kind})
        prompt: Any = request.prompt_for(pool)
        for choice, claimed in enumerate(self._claimed):
            # Any token can stand in for one that is absent or unknown, and will differ from it.
            drafts = [token if 0 <= token < pool.info.vocab_size else 0 for token in claimed] or [0]
            given = WithOutput(prompt, drafts[: admitted.max_tokens], choice, "verify")
            yield pool.admit(given, params, self._origin.custom_id)

    def add(self, choice: int, result: RequestOutput) -> None:
        """Raises PoolError if the replay was cut short, and not by a token that differs."""
        drawn = result.outputs[0].token_ids
        agrees = drawn == self._claimed[choice][: len(drawn)]
        if agrees and (cause := transient_cause(result)):
            raise PoolError(f"{self._origin.place} could not be checked: {cause}")
        self._results[choice] = result

    def verdict(self, pool: PoolClient) -> LineFinding | None:
        results = [result for _, result in sorted(self._results.items())]
        for choice, result in enumerate(results):
            if difference := self._first_other_token(self._claimed[choice], result):
                token, reason = difference
                return self._finding(reason + self._likely_cause(result), choice, token)
        whole = replace(results[0], outputs=[result.outputs[0] for result in results])
        own = json.loads(job_lines.result_line(self._origin, "", whole, pool.tokenizer))
        for label in _LABELS:
            own["response"]["body"].pop(label, None)
            self._line.body.pop(label, None)
        other = first_difference(self._line.fields, own)
        return self._finding(other) if other else None

    def _first_other_token(
        self, claimed: list[int], result: RequestOutput
    ) -> tuple[int, str] | None:
        [output] = result.outputs
        drawn = output.token_ids
        for index, (given, own) in enumerate(zip(claimed, drawn, strict=False)):
            if given != own:
                return index, f"it is {given}, and this pool draws {own}"
        if result.error:
            return len(drawn), f"this pool fails there: {result.error.message}"
        if len(claimed) > len(drawn):
            return len(drawn), "this pool stops before it"
        has_stopped = output.finish_reason in ("stop", "tool_calls", "repetition")
        has_ended = has_stopped or len(drawn) == self._admitted.max_tokens
        if len(claimed) < len(drawn) or not has_ended:
            return len(claimed), "the line ends there, and this pool goes on"
        return None

    def _likely_cause(self, result: RequestOutput) -> str:
        fingerprint = self._line.body.get("system_fingerprint")
        if fingerprint != result.system_fingerprint:
            own = result.system_fingerprint
            return f"; its fingerprint is {_BRIEF.repr(fingerprint)}, and this pool's is {own!r}"
        match self._line.body:
            case {"usage": {"prompt_tokens": int(count)} | {"input_tokens": int(count)}} if (
                count != len(result.prompt_token_ids)
            ):
                own_count = len(result.prompt_token_ids)
                return f"; its prompt had {count} tokens, and the input's has {own_count}"
        return ""

    def _finding(
        self, reason: str, choice: int | None = None, token: int | None = None
    ) -> LineFinding:
        return LineFinding(
            line_number=self._line.line_number,
            custom_id=self._origin.custom_id,
            choice=choice if len(self._claimed) > 1 else None,
            token=token,
            reason=reason,
        )


def first_difference(found: Any, own: Any, path: str = "") -> str | None:
    """Where two pieces of JSON differ, in words. The order of keys does not count."""
    if isinstance(found, dict) and isinstance(own, dict):
        if odd := found.keys() ^ own.keys():
            key = min(odd)
            fault = "is extra" if key in found else "is missing"
            return f"{_shorten(f'{path}.{key[:100]}')} {fault}"
        parts = (first_difference(found[key], own[key], f"{path}.{key}") for key in own)
        return next(filter(None, parts), None)
    if isinstance(found, list) and isinstance(own, list) and len(found) == len(own):
        pairs = enumerate(zip(found, own, strict=True))
        parts = (first_difference(*pair, f"{path}[{index}]") for index, pair in pairs)
        return next(filter(None, parts), None)
    if found == own and isinstance(found, bool) == isinstance(own, bool):
        return None
    return f"{_shorten(path)} is {_BRIEF.repr(found)}, and this pool gives {_BRIEF.repr(own)}"


def _shorten(path: str) -> str:
    return path.removeprefix(".response.body").removeprefix(".")


def _token_ids(body: dict[str, Any]) -> list[list[int]]:
    """Of each choice, or of none if any lacks them."""
    choices = [body] if body.get("object") == "response" else body.get("choices")
    found = []
    for choice in choices if isinstance(choices, list) else ():
        match choice:
            case {"token_ids": list(tokens)} if all(type(token) is int for token in tokens):
                found.append(tokens)
            case _:
                return []
    return found
