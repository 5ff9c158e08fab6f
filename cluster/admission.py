"""Validate a request, tokenize it and give it a seed. No work starts until this has passed."""

import hashlib
import itertools
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samplepool.cluster.model import Model
from samplepool.cluster.records import Record
from samplepool.cluster.tokenizer import Conversation, Tokenizer
from samplepool.sampling.batch import checked_ids
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import ASSIGNED_SEED_BITS, random_seed
from samplepool.sampling.params import SamplingParams

Prompt = str | Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    messages: Conversation
    variables: Mapping[str, Any] = field(default_factory=dict)


def derive_seed(pool_seed: int, key: str) -> int:
    """A stored format: jobs are replayed from a pool's seed, so this never changes."""
    message = (pool_seed % 2**64).to_bytes(8, "little") + key.encode(errors="surrogatepass")
    word = int.from_bytes(hashlib.sha256(message).digest()[:8], "little")
    return word % (1 << ASSIGNED_SEED_BITS)


class Admission:
    def __init__(
        self, model: Model, max_model_len: int, fingerprint: str, seed: int | None
    ) -> None:
        self._model = model
        self._max_model_len = max_model_len
        self._fingerprint = fingerprint
        self._seed = seed
        self._arrivals = itertools.count()

    def params(self, /, **fields: Any) -> SamplingParams:
        return SamplingParams(**{**self._model.defaults, **fields})

    def record(self, prompt: Prompt | Chat, params: object, request_id: str | None) -> Record:
        arrived, model = time.perf_counter(), self._model
        if not isinstance(request_id, str | None):
            raise InvalidParameterError("request_id", "should be a string")
        resolved = self.params() if params is None else SamplingParams.coerce(params)
        checked_ids("stop_token_ids", resolved.stop_token_ids, model.vocab_size)
        if resolved.stop:
            self._tokenizer("stop")
        text, token_ids = self._tokenize(prompt)
        room = self._max_model_len - len(token_ids)
        if not token_ids:
            raise InvalidParameterError("prompt", "is empty")
        if room < 1:
            problem = f"leave no room for output within max_model_len ({self._max_model_len})"
            raise InvalidParameterError("prompt", f"{len(token_ids)} tokens {problem}")

        seed = self._assign_seed(request_id) if resolved.seed is None else resolved.seed
        own_ends = frozenset() if resolved.ignore_eos else model.end_token_ids
        return Record(
            request_id=f"req-{uuid.uuid4().hex}" if request_id is None else request_id,
            prompt=text,
            prompt_token_ids=token_ids,
            params=resolved.model_copy(update={"seed": seed}),
            seed=seed,
            max_tokens=min(resolved.max_tokens or room, room),
            end_token_ids=own_ends.union(resolved.stop_token_ids),
            tokenizer=model.tokenizer,
            fingerprint=self._fingerprint,
            arrived=arrived,
        )

    def _assign_seed(self, request_id: str | None) -> int:
        if self._seed is None:
            return random_seed()
        key = f"arrival:{next(self._arrivals)}" if request_id is None else f"id:{request_id}"
        return derive_seed(self._seed, key)

    def _tokenize(self, prompt: Prompt | Chat) -> tuple[str | None, list[int]]:
        limit, vocab_size = self._max_model_len, self._model.vocab_size
        if isinstance(prompt, Mapping) and list(prompt) == ["prompt_token_ids"]:
            return None, checked_ids("prompt_token_ids", prompt["prompt_token_ids"], vocab_size)
        if isinstance(prompt, Mapping) and list(prompt) == ["prompt"]:
            prompt = prompt["prompt"]
        if isinstance(prompt, Chat):
            text = self._tokenizer("messages").render(prompt.messages, prompt.variables)
        elif isinstance(prompt, str):
            text = prompt
        else:
            raise InvalidParameterError("prompt", 'should be text or {"prompt_token_ids": [...]}')
        # A chat template writes its own special tokens.
        token_ids = self._tokenizer("prompt").encode(text, limit, not isinstance(prompt, Chat))
        return text, checked_ids("prompt", token_ids, vocab_size)

    def _tokenizer(self, needed_by: str) -> Tokenizer:
        if self._model.tokenizer is None:
            raise InvalidParameterError(needed_by, "needs a tokenizer, and the model has none")
        return self._model.tokenizer
