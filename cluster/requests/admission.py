"""Validate a request, tokenize it and give it a seed. No work starts until this has passed."""

import hashlib
import itertools
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samplepool.cluster.model.description import Model
from samplepool.cluster.model.tokenizer import Conversation, Tokenizer
from samplepool.cluster.requests.grammar_validator import GrammarTrial
from samplepool.cluster.requests.state import Record
from samplepool.cluster.routing.groups import Offers
from samplepool.sampling.controls import Controls
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import ASSIGNED_SEED_BITS, random_seed
from samplepool.sampling.params import PluginCall, SamplingParams
from samplepool.sampling.structured import StructuredOutputsParams
from samplepool.sampling.vocabulary import checked_ids

Prompt = str | Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: Conversation
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False  # A chat template writes its own.


@dataclass(frozen=True)
class Text:
    text: str
    add_special_tokens: bool = True


class _LastChecked(threading.local):
    """One for each thread, or callers with many prompts would keep evicting each other's."""

    pair: tuple[SamplingParams, SamplingParams] | None = None


def derive_seed(pool_seed: int, key: str) -> int:
    """A stored format: jobs are replayed from a pool's seed, so this never changes."""
    message = (pool_seed % 2**64).to_bytes(8, "little") + key.encode(errors="surrogatepass")
    word = int.from_bytes(hashlib.sha256(message).digest()[:8], "little")
    return word % (1 << ASSIGNED_SEED_BITS)


class Admission:
    def __init__(self, model: Model, max_model_len: int, offers: Offers, seed: int | None) -> None:
        self.tokenizer, self.offers = model.tokenizer, offers
        self._model = model
        self._max_model_len = max_model_len
        self._seed = seed
        self._arrivals = itertools.count()
        self._grammars = GrammarTrial(model.vocabulary.without_encoder())
        self._last_checked = _LastChecked()

    def close(self) -> None:
        self._grammars.close()

    def params(self, /, **fields: Any) -> SamplingParams:
        return SamplingParams(**{**self._model.defaults, **fields})

    def record(
        self,
        prompt: Prompt | Chat | Text,
        params: object,
        request_id: str | None,
        arrived: float | None = None,
    ) -> Record:
        """`arrived` is the time.perf_counter() of a request that came some time before this."""
        arrived, model = arrived or time.perf_counter(), self._model
        if not isinstance(request_id, str | None):
            raise InvalidParameterError("request_id", "should be a string")
        resolved = self.params() if params is None else SamplingParams.coerce(params)
        for_workers = self._check(resolved)
        allowed = self.offers.matching(resolved.device_kind)
        text, token_ids = self.tokenize(prompt, self._max_model_len)
        room = self._max_model_len - len(token_ids)
        if not token_ids:
            raise InvalidParameterError("prompt", "is empty")
        only_scores = resolved.max_tokens == 0
        if room < (0 if only_scores else 1):
            problem = "do not fit" if only_scores else "leave no room for output"
            problem += f" within max_model_len ({self._max_model_len})"
            raise InvalidParameterError("prompt", f"{len(token_ids)} tokens {problem}")
        if resolved.min_tokens > room:
            problem = f"{resolved.min_tokens} is more than the {room} that max_model_len leaves"
            raise InvalidParameterError("min_tokens", problem)

        seed = self._assign_seed(request_id) if resolved.seed is None else resolved.seed
        filled_in = {"seed": seed}
        if only_scores and resolved.prompt_logprobs is None:
            filled_in["prompt_logprobs"] = resolved.logprobs or 0
        # The library's release decides what a grammar allows.
        masks = f"-{GrammarTrial.version()}" if resolved.structured_outputs else ""
        offers = {kind: fingerprint + masks for kind, fingerprint in allowed.items()}
        own_ends = frozenset() if resolved.ignore_eos else model.end_token_ids
        return Record(
            request_id=f"req-{uuid.uuid4().hex}" if request_id is None else request_id,
            prompt=text,
            prompt_token_ids=token_ids,
            params=resolved._replace(**filled_in),
            seed=seed,
            max_tokens=room if resolved.max_tokens is None else min(resolved.max_tokens, room),
            end_token_ids=own_ends.union(resolved.stop_token_ids),
            tokenizer=model.tokenizer,
            fingerprint=next(iter(offers.values())),
            arrived=arrived,
            worker_params=for_workers._replace(**filled_in),
            offers=offers if len(self.offers.all) > 1 else None,
        )

    def tokenize(self, prompt: Prompt | Chat | Text, limit: int) -> tuple[str | None, list[int]]:
        """Text that is far too long for `limit` tokens is refused unread."""
        vocab_size = self._model.vocab_size
        if isinstance(prompt, Mapping) and list(prompt) == ["prompt_token_ids"]:
            return None, checked_ids("prompt_token_ids", prompt["prompt_token_ids"], vocab_size)
        if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
            prompt = prompt["prompt"]
        if isinstance(prompt, Chat):
            text = self._tokenizer("messages").render(prompt.messages, prompt.variables)
            prompt = Text(text, prompt.add_special_tokens)
        elif isinstance(prompt, str):
            prompt = Text(prompt)
        elif not isinstance(prompt, Text):
            raise InvalidParameterError("prompt", 'should be text or {"prompt_token_ids": [...]}')
        token_ids = self._tokenizer("prompt").encode(prompt.text, limit, prompt.add_special_tokens)
        return prompt.text, checked_ids("prompt", token_ids, vocab_size)

    def detokenize(self, tokens: Any) -> str:
        token_ids = checked_ids("tokens", tokens, self._model.vocab_size)
        return self._tokenizer("tokens").decode(token_ids, skip_special_tokens=False)

    def _check(self, params: SamplingParams) -> SamplingParams:
        """Refuse what a shard could not apply. Returns plain `params`, with bad words as ids."""
        last = self._last_checked.pair  # One object often serves thousands of prompts.
        if last and last[0] is params:
            return last[1]
        if params.stop:
            self._tokenizer("stop")
        controls = Controls(params, self._model.vocabulary, self._model.plugins)
        if structure := params.structured_outputs:
            self._grammars.check(structure := StructuredOutputsParams._plain(structure))
        checked = SamplingParams._plain(params)._replace(
            bad_words=(),
            bad_words_token_ids=controls.bad_words,
            structured_outputs=structure,
            logits_processors=tuple(map(PluginCall._plain, params.logits_processors)),
            observers=tuple(map(PluginCall._plain, params.observers)),
        )
        self._last_checked.pair = params, checked
        return checked

    def _assign_seed(self, request_id: str | None) -> int:
        if self._seed is None:
            return random_seed()
        key = f"arrival:{next(self._arrivals)}" if request_id is None else f"id:{request_id}"
        return derive_seed(self._seed, key)

    def _tokenizer(self, needed_by: str) -> Tokenizer:
        if self._model.tokenizer is None:
            raise InvalidParameterError(needed_by, "needs a tokenizer, and the model has none")
        return self._model.tokenizer
