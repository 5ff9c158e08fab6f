"""Check results by running their requests again, with their own tokens as drafts."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from samplepool.cluster import waiting
from samplepool.cluster.client import PoolClient
from samplepool.cluster.model.prompts import WithOutput
from samplepool.cluster.outputs import CompletionOutput, RequestOutput, Verification
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError

ANY_VERSION: Any = object()
# What a check has no use for. None of it changes a token.
_NO_REPORTS: dict[str, Any] = {
    "logprobs": None,
    "logprob_token_ids": (),
    "prompt_logprobs": None,
    "return_sampling_mask": False,
    "return_routed_experts": False,
    "observers": (),
}


def verify(
    client: PoolClient, results: Iterable[RequestOutput], version: str | None = ANY_VERSION
) -> list[Verification]:
    """See `Pool.verify`."""
    results = list(results)
    for index, result in enumerate(results):
        if not (isinstance(result, RequestOutput) and result.finished):
            problem = f"should be whole results, and the one at index {index} is not"
            raise InvalidParameterError("results", problem)
    flaws = [_explain_labels(result, version) for result in results]
    checks = [
        [] if flaw else [_Check(client, result, output, version) for output in result.outputs]
        for result, flaw in zip(results, flaws, strict=True)
    ]
    to_run = [check for own in checks for check in own if check.stretch]
    requests = [check.admit(client) for check in to_run]
    for check, replay in zip(to_run, waiting.run_all(client, requests), strict=True):
        check.replay = replay
    return [
        Verification(ok=False, reason=flaw) if flaw else _combined(one.verdict() for one in own)
        for own, flaw in zip(checks, flaws, strict=True)
    ]


def _explain_labels(result: RequestOutput, version: str | None) -> str | None:
    """What is wrong with it that takes no model to see. It may be one choice that was continued."""
    indices = [output.index for output in result.outputs]
    asked = range(result.params.n)
    if indices != list(asked) and not (len(indices) == 1 and indices[0] in asked):
        return f"it has the choices {reprlib.repr(indices)}, and its n is {result.params.n}"
    if version is not ANY_VERSION and not any(_drawn_by(one, version) for one in result.outputs):
        return f"it puts none of its tokens down to the version {version!r}"
    return None


class _Check:
    """Of one choice. `stretch` has the indices of the tokens that are drawn again."""

    def __init__(
        self,
        client: PoolClient,
        result: RequestOutput,
        output: CompletionOutput,
        version: str | None,
    ) -> None:
        self._result = result
        self._output = output
        self._info = client.info
        self.replay: RequestOutput | None = None
        self._wanted = _drawn_by(output, version)
        # Tokens that this pool could not even hold are a mismatch, and no reason to raise.
        room = max(self._info.max_model_len - len(result.prompt_token_ids), 0)
        tokens = output.token_ids[: min(self._wanted.stop, room)]
        known = (0 <= token < self._info.vocab_size for token in tokens)
        stop = next((index for index, is_known in enumerate(known) if not is_known), len(tokens))
        self.stretch = range(self._wanted.start, stop)

    def admit(self, client: PoolClient) -> RequestState:
        result = self._result
        prompt = WithOutput(
            prompt={"prompt_token_ids": result.prompt_token_ids},
            token_ids=self._output.token_ids[: self.stretch.stop],
            choice=self._output.index,
            purpose="verify",
            trusted=self.stretch.start,
        )
        return client.admit(prompt, result.params.model_copy(update=_NO_REPORTS), None)

    def verdict(self) -> Verification:
        claimed = self._output.token_ids
        agreed = self.stretch.start
        if self.replay:
            drawn = self.replay.outputs[0].token_ids
            while agreed < len(drawn) and drawn[agreed] == claimed[agreed]:
                agreed += 1
        checked = agreed - self.stretch.start
        if agreed < self._wanted.stop:
            return self._failure(agreed, self._explain_token(agreed), checked)
        if self._result.seed != self._result.params.seed:
            return self._failure(None, "its seed is not that of its params", checked)
        if self._wanted.stop == len(claimed) and (self._wanted or not claimed):
            if reason := self._explain_end():
                return self._failure(agreed, reason, checked)
            if self._text_differs():
                return self._failure(None, "its text is not that of its tokens", checked)
            if self.replay and _parts(self._output) != _parts(self.replay.outputs[0]):
                reason = "its reasoning or its tool calls are not those of its tokens"
                return self._failure(None, reason, checked)
        return Verification(ok=True, checked_tokens=checked)

    def _explain_token(self, index: int) -> str:
        claimed = self._output.token_ids[index]
        if self.replay is None or index >= self.stretch.stop:
            return f"token {index}, {claimed}, is beyond this pool's vocabulary or max_model_len"
        if self.replay.error:
            return f"this pool fails at token {index}: {self.replay.error.message}"
        drawn = self.replay.outputs[0].token_ids
        if index >= len(drawn):
            return f"this pool stops before token {index}"
        reason = f"token {index} is {claimed}, and this pool draws {drawn[index]}"
        if self.replay.system_fingerprint != self._result.system_fingerprint:
            own = self.replay.system_fingerprint
            reason += f"; its fingerprint is {own}, and not {self._result.system_fingerprint}"
        return reason

    def _explain_end(self) -> str | None:
        """An output that says it was cut short may end anywhere."""
        result = self._result
        claimed = _as_stop(self._output.finish_reason)
        if claimed in ("abort", "error"):
            return None
        if claimed not in ("stop", "length", "repetition"):
            return f"no output ends with {reprlib.repr(claimed)}"
        limit = self._info.max_model_len - len(result.prompt_token_ids)
        if result.params.max_tokens is not None:
            limit = min(limit, result.params.max_tokens)
        length = len(self._output.token_ids)
        if length > limit:
            return f"it has {length} tokens, and its request allows {limit}"
        own = _as_stop(self.replay.outputs[0].finish_reason) if self.replay else None
        has_stopped = own in ("stop", "repetition")
        if has_stopped and claimed == "length":
            return "it says that it reached its limit, where this pool stops"
        if has_stopped and claimed != own:
            return f"it ends with {claimed!r}, and this pool with {own!r}"
        if not has_stopped and (claimed != "length" or length < limit):
            return f"it ends after {length} tokens, where this pool does not"
        return None

    def _text_differs(self) -> bool:
        """A chat's answer drops a first space that a completion keeps."""
        text = self.replay.outputs[0].text if self.replay else ""
        return self._output.text not in (text, text.removeprefix(" "))

    def _failure(self, index: int | None, reason: str, checked: int) -> Verification:
        return Verification(
            ok=False,
            first_mismatch=index,
            choice=self._output.index,
            reason=reason,
            checked_tokens=checked,
        )


def _as_stop(finish_reason: str | None) -> str | None:
    return "stop" if finish_reason == "tool_calls" else finish_reason


def _parts(output: CompletionOutput) -> tuple[object, ...]:
    return output.reasoning, output.tool_calls


def _drawn_by(output: CompletionOutput, version: str | None) -> range:
    """The indices of the last run of tokens that the output puts down to `version`."""
    stop = len(output.token_ids)
    if version is ANY_VERSION:
        return range(stop)
    for first, own in reversed(output.weight_versions):
        if own == version:
            return range(first, stop)
        stop = first
    return range(0)


def _combined(verdicts: Iterator[Verification]) -> Verification:
    own = list(verdicts)
    first = next((verdict for verdict in own if not verdict.ok), Verification(ok=True))
    return replace(first, checked_tokens=sum(verdict.checked_tokens for verdict in own))
