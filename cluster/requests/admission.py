"""Validate a request, tokenize it and give it a seed. No work starts until this has passed."""

import hashlib
import itertools
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from samplepool.cluster import limits
from samplepool.cluster.errors import PromptTooLongError
from samplepool.cluster.model.generation import with_defaults
from samplepool.cluster.model.prompts import (
    AnyPrompt,
    Chat,
    EncodedPrompt,
    encode_prompt,
    is_continued,
    require_tokenizer,
    with_output,
)
from samplepool.cluster.model.served import Provenance, Served, WeightVersion
from samplepool.cluster.requests.answer_plan import answer_spec, format_of_chat
from samplepool.cluster.requests.given import check_given
from samplepool.cluster.requests.grammar_validator import GrammarValidator, grammar_library
from samplepool.cluster.requests.routed_experts import RoutingShape
from samplepool.cluster.requests.rules import AdmissionRules
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.controls import Controls
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import ASSIGNED_SEED_BITS, random_seed
from samplepool.sampling.params import PluginCall, SamplingParams
from samplepool.sampling.structured import StructuredOutputsParams


def check_result_size(request: RequestState, is_chat: bool, is_streamed: bool) -> None:
    """Refuse a call in Python whose result could not be held, as the server and jobs do."""
    params = request.params
    values = limits.prompt_values(params, len(request.prompt_token_ids), is_chat=is_chat)
    limits.check_prompt_values(values, "prompt_logprobs")
    if not is_streamed:
        values += limits.expected_output_values(params, request.max_tokens)
        limits.check_answer_values(values, can_stream=True)


def _check_experts(
    params: SamplingParams, shape: RoutingShape | None, prompt_tokens: int, max_tokens: int
) -> int:
    """Refuse a request for routed experts that cannot be met. Returns their size, in values."""
    if shape is None:
        raise InvalidParameterError("return_routed_experts", "the model has no experts")
    if params.routed_experts_prompt_start > prompt_tokens:
        problem = (
            f"{params.routed_experts_prompt_start} is past the prompt's {prompt_tokens} tokens"
        )
        raise InvalidParameterError("routed_experts_prompt_start", problem)
    size = shape.bytes_per_token
    values = limits.expected_expert_values(params, prompt_tokens, max_tokens, size)
    limits.check_expert_values(values)
    return values


def kept_tokens(length: int, params: SamplingParams, max_model_len: int) -> int:
    """How many of a prompt's tokens `truncate_prompt_tokens` leaves."""
    if params.truncate_prompt_tokens == -1:
        least_output = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        return min(length, max(max_model_len - least_output, 1))
    return min(length, params.truncate_prompt_tokens or length)


def derive_seed(pool_seed: int, key: str) -> int:
    """A stored format: jobs are replayed from a pool's seed, so this never changes."""
    message = (pool_seed % 2**64).to_bytes(8, "little") + key.encode(errors="surrogatepass")
    word = int.from_bytes(hashlib.sha256(message).digest()[:8], "little")
    return word % (1 << ASSIGNED_SEED_BITS)


class _LastChecked(threading.local):
    """One object of params often serves thousands of prompts, and is checked only for the first.

    Each thread has its own, or callers with many prompts would keep evicting each other's.
    """

    def __init__(self) -> None:
        self._entry: list[tuple[weakref.ref[SamplingParams], SamplingParams]] = []

    def for_shards(self, given: SamplingParams) -> SamplingParams | None:
        return next((checked for last, checked in self._entry if last() is given), None)

    def remember(self, given: SamplingParams, for_shards: SamplingParams) -> None:
        """Only while the caller holds `given`, since params can take tens of megabytes."""
        entry = self._entry
        entry[:] = [(weakref.ref(given, lambda _: entry.clear()), for_shards)]


class Admission:
    """`served` tells which weights and adapters the pool has at the moment.

    `next_arrival` numbers the requests that get their seed by their order in the whole pool.
    """

    def __init__(
        self,
        rules: AdmissionRules,
        served: Callable[[], Served] | None = None,
        next_arrival: Callable[[], int] | None = None,
    ) -> None:
        self.rules = rules
        self.next_arrival = next_arrival or itertools.count().__next__
        self._served = served or partial(Served, WeightVersion(digest=rules.weights_digest))
        self._grammars = GrammarValidator(rules.vocabulary.without_encoder())
        self._last_checked = _LastChecked()

    def close(self) -> None:
        self._grammars.close()

    def sampling_params(self, /, **fields: Any) -> SamplingParams:
        return with_defaults(self.rules.defaults, fields)

    def admit(
        self,
        prompt: AnyPrompt,
        given_params: object,
        request_id: str | None,
        arrived: float | None = None,
        cancelled: threading.Event | None = None,
    ) -> RequestState:
        """See `client.PoolClient.admit`."""
        rules = self.rules
        arrived = arrived or time.perf_counter()
        if not isinstance(request_id, str | None):
            raise InvalidParameterError("request_id", "should be a string")
        if given_params is None:
            params = self.sampling_params()
        else:
            params = SamplingParams.coerce(given_params)
        shard_params = self._params_for_shards(params, cancelled)
        weights = self._served().require(params.lora)
        if brought := with_output(prompt):
            prompt = brought.prompt
        encoded = self._encode(prompt, params)
        asked_tokens = self._max_tokens(params, len(encoded.token_ids))
        max_tokens = asked_tokens
        if isinstance(prompt, Chat):
            assert rules.tokenizer
            text = encoded.text or rules.tokenizer.decode(encoded.token_ids, False)
            answer_format = format_of_chat(prompt, text, params, rules.tokenizer)
            if answer_format != params.answer_format:
                params = params._replace(answer_format=answer_format)
        shard_params = self._with_answer_spec(params, shard_params, encoded.token_ids, cancelled)
        has_grammar = shard_params.structured_outputs is not None
        fingerprints = self._allowed_fingerprints(params, weights, has_grammar)
        given = None
        if brought:
            room = self.rules.max_model_len - len(encoded.token_ids)
            given = check_given(brought, shard_params, rules.vocab_size, room)

        seed = self._assign_seed(request_id) if params.seed is None else params.seed
        filled_in = {"seed": seed}
        if params.logprob_token_ids:  # They take the place of that many of the likeliest tokens.
            filled_in["logprobs"] = len(params.logprob_token_ids)
        if params.max_tokens == 0 and params.prompt_logprobs is None:
            filled_in["prompt_logprobs"] = params.logprobs or 0
        model_end_ids = frozenset() if params.ignore_eos else rules.end_token_ids
        end_token_ids = model_end_ids.union(params.stop_token_ids)
        if given and given.purpose != "continue":
            max_tokens = len(given.token_ids)
        if given and given.purpose == "score":  # A conversation of many turns has many ends.
            end_token_ids = frozenset()
            filled_in["logprobs"] = params.num_logprobs or 0
        shape = None
        expert_values = 0
        if params.return_routed_experts:
            shape = rules.routing_shape
            expert_values = _check_experts(params, shape, len(encoded.token_ids), max_tokens)
        is_mixed_pool = len(self.rules.fingerprints.by_kind) > 1
        names_weights = self.rules.fingerprints.named_by(params.device_kind, weights) is not None
        request = RequestState(
            # A subclass of str, such as an enum's, may not reach another process.
            request_id=f"req-{uuid.uuid4().hex}" if request_id is None else str.__str__(request_id),
            prompt=encoded.text,
            prompt_token_ids=encoded.token_ids,
            params=params._replace(**filled_in),
            shard_params=shard_params._replace(**filled_in),
            seed=seed,
            max_tokens=max_tokens,
            asked_tokens=asked_tokens,
            end_token_ids=end_token_ids,
            given=given,
            routing_shape=shape,
            expert_values=expert_values,
            tokenizer=rules.tokenizer,
            continues_prompt=is_continued(prompt),
            fingerprint=next(iter(fingerprints.values())),
            fingerprint_by_kind=fingerprints if is_mixed_pool else None,
            weights=weights,
            required_digest=weights.digest if names_weights else None,
            arrived=arrived,
            arrival_time=time.time() - (time.perf_counter() - arrived),
        )
        request.refuse_output_past_its_end()
        return request

    def _params_for_shards(
        self, params: SamplingParams, cancelled: threading.Event | None
    ) -> SamplingParams:
        """Refuse what a shard could not apply. Returns plain `params`, with bad words as ids."""
        if checked := self._last_checked.for_shards(params):
            return checked
        limits.check_params(params)
        if params.stop:
            require_tokenizer(self.rules.tokenizer, "stop")
        controls = Controls(params, self.rules.vocabulary, self.rules.plugins)
        grammar = params.structured_outputs
        if grammar:
            grammar = StructuredOutputsParams._plain(grammar)
            self._grammars.check(grammar, params.n, cancelled)
        checked = SamplingParams._plain(params)._replace(
            bad_words=(),
            bad_words_token_ids=controls.bad_words,
            structured_outputs=grammar,
            thinking_token_budget=None,
            answer_format=None,
            logits_processors=tuple(map(PluginCall._plain, params.logits_processors)),
            observers=tuple(map(PluginCall._plain, params.observers)),
        )
        self._last_checked.remember(params, checked)
        return checked

    def _with_answer_spec(
        self,
        params: SamplingParams,
        shard_params: SamplingParams,
        prompt_token_ids: list[int],
        cancelled: threading.Event | None,
    ) -> SamplingParams:
        """To a shard, calls and a budget for reasoning are parts of one grammar."""
        own = shard_params.structured_outputs
        spec = answer_spec(params, own, prompt_token_ids, self.rules.tokenizer)
        if spec is own or spec is None:
            return shard_params
        try:
            self._grammars.check(spec, params.n, cancelled)
        except InvalidParameterError as error:
            has_tools = params.answer_format and params.answer_format.tools
            field = error.field if own else "thinking_token_budget"
            raise InvalidParameterError("tools" if has_tools else field, error.problem) from None
        return shard_params._replace(structured_outputs=spec)

    def _allowed_fingerprints(
        self, params: SamplingParams, weights: Provenance, has_grammar: bool
    ) -> dict[str, str]:
        """The fingerprint that the result would have on each device kind that it may run on."""
        # The library's release decides what a grammar allows.
        suffix = f"-{grammar_library()}" if has_grammar else ""
        allowed = self.rules.fingerprints.matching(params.device_kind, weights)
        if params.return_routed_experts:
            allowed = self.rules.fingerprints.reporting_experts(allowed)
        return {kind: weights.stamp(fingerprint) + suffix for kind, fingerprint in allowed.items()}

    def _encode(self, prompt: AnyPrompt, params: SamplingParams) -> EncodedPrompt:
        """A prompt that `truncate_prompt_tokens` cuts has no text any more."""
        rules = self.rules
        if params.truncate_prompt_tokens is None:
            return encode_prompt(
                prompt, rules.tokenizer, rules.vocab_size, self.rules.max_model_len
            )
        most = max(limits.MAX_UNTRUNCATED_TOKENS, 2 * self.rules.max_model_len)
        too_long = f"has over {most} tokens, which is too many even with truncate_prompt_tokens"
        try:
            encoded = encode_prompt(prompt, rules.tokenizer, rules.vocab_size, most)
        except PromptTooLongError as error:
            raise PromptTooLongError(error.field, too_long) from None
        token_ids = encoded.token_ids
        if len(token_ids) > most:
            raise PromptTooLongError("prompt", too_long)
        kept = kept_tokens(len(token_ids), params, self.rules.max_model_len)
        if len(token_ids) == kept:
            return encoded
        keeps_start = params.truncation_side == "right"
        return EncodedPrompt(None, token_ids[:kept] if keeps_start else token_ids[-kept:])

    def _max_tokens(self, params: SamplingParams, prompt_length: int) -> int:
        """The request's own limit, or else what max_model_len leaves, whichever is less."""
        if not prompt_length:
            raise InvalidParameterError("prompt", "is empty")
        room = self.rules.max_model_len - prompt_length
        only_scores = params.max_tokens == 0
        if room < (0 if only_scores else 1):
            fault = "do not fit" if only_scores else "leave no room for output"
            problem = (
                f"{prompt_length} tokens {fault} within max_model_len ({self.rules.max_model_len})"
            )
            raise PromptTooLongError("prompt", problem)
        # The model's own minimum gives way to the context's end, as it does in transformers.
        if params.min_tokens > max(room, self.rules.defaults.get("min_tokens", 0)):
            problem = f"{params.min_tokens} is more than the {room} that max_model_len leaves"
            raise InvalidParameterError("min_tokens", problem)
        return room if params.max_tokens is None else min(params.max_tokens, room)

    def _assign_seed(self, request_id: str | None) -> int:
        if self.rules.seed is None:
            return random_seed()
        key = f"arrival:{self.next_arrival()}" if request_id is None else f"id:{request_id}"
        return derive_seed(self.rules.seed, key)
