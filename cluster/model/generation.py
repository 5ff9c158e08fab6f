"""What a model's files tell transformers' `generate`, sorted into what we apply and what we name.

docs/models.md has the table.
"""

import os
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.workers.weights.checkpoint import CONFIG, read_json

_FILE = "generation_config.json"

# The keys that become a request's defaults, and our names for them.
_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}
# These too, but a stored job's settings must not gain a default that does nothing.
_DEFAULTS_UNLESS_EMPTY = {"min_new_tokens": "min_tokens", "stop_strings": "stop"}
# The keys that hold for every request.
_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")

# The keys that we lack, each with the values at which it does nothing. Null is always one.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "do_sample": (True,),
    "max_length": (),
    "min_length": (0, 1),  # It counts the prompt, which has a token.
    "max_time": (),
    "num_return_sequences": (1,),
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "constraints": (),
    "force_words_ids": (),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "top_h": (),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "forced_bos_token_id": (),
    "force_bos_token_to_be_generated": (False,),
    "forced_eos_token_id": (),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "guidance_scale": (1,),
    "watermarking_config": (),
    "assistant_ensemble_weight": (),
}
_INSTEAD = {
    "do_sample": "temperature=0",
    "max_length": "max_tokens",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "sequence_bias": "logit_bias",
    # As defaults, these would change the tokens of stored seeds.
    **{key: key for key in ("typical_p", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size")},
}

# The keys that change no token, or do so only along with an unsupported one. Any other key of
# generation_config.json is named, since a later transformers may have given it a meaning.
_HARMLESS = frozenset(
    """
    transformers_version bos_token_id eos_token_id pad_token_id decoder_start_token_id
    early_stopping length_penalty diversity_penalty low_memory renormalize_logits
    use_cache cache_implementation cache_config max_cache_len return_legacy_cache
    compile_config disable_compile continuous_batching_config prefill_chunk_size
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
    prompt_lookup_num_tokens max_matching_ngram_size
    """.split()  # noqa: SIM905 (a name a line would fill a page)
)
# Old versions of transformers wrote these defaults into every config.json.
_BOILERPLATE = {
    "do_sample": False,
    "max_length": 20,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "repetition_penalty": 1,
}
_KNOWN = (*_DEFAULTS, *_DEFAULTS_UNLESS_EMPTY, *_BANS, *_UNSUPPORTED)


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    defaults: dict[str, Any] = field(default_factory=dict)  # Fields of SamplingParams.
    # Fields of Vocabulary, each sorted and none empty. Fingerprints are made from this.
    bans: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class StoredGenerationConfig:
    file: str  # Where `values` come from.
    values: Mapping[str, Any]  # None of them is null.
    overridden: Mapping[str, Any]  # What config.json has, if `file` takes its place.

    def end_token_ids(self, tokenizer: Tokenizer | None) -> frozenset[int]:
        listed = self.values.get("eos_token_id")
        candidates = [*listed] if isinstance(listed, list) else [listed]
        if tokenizer:
            candidates.append(tokenizer.eos_token_id)
        return frozenset(token for token in candidates if isinstance(token, int))

    def settings(
        self, vocab_size: int, max_model_len: int, tokenizer: Tokenizer | None
    ) -> GenerationSettings:
        """Raises InvalidParameterError for a value that we apply and cannot use."""
        try:
            defaults = self._defaults()
            bans = self._bans(vocab_size)
        except InvalidParameterError as error:
            problem = f"the model's defaults are invalid ({error}); set it to none"
            raise InvalidParameterError("generation_config", problem) from None
        warnings = list(self._warnings(max_model_len))
        if tokenizer is None and defaults.pop("stop", None):
            warnings.append(f"The stop_strings in {self.file} are not applied without a tokenizer.")
        return GenerationSettings(defaults=defaults, bans=bans, warnings=tuple(warnings))

    def _defaults(self) -> dict[str, Any]:
        values = self.values
        defaults = {ours: values[key] for key, ours in _DEFAULTS.items() if key in values}
        for key, ours in _DEFAULTS_UNLESS_EMPTY.items():
            if values.get(key):
                defaults[ours] = values[key]
        with_defaults(defaults, {})
        return defaults

    def _bans(self, vocab_size: int) -> dict[str, Any]:
        """An id outside the vocabulary is never drawn, so banning it does nothing."""
        known = range(vocab_size)
        bans: dict[str, Any] = {}
        for key in ("suppress_tokens", "begin_suppress_tokens"):
            tokens = _token_ids(key, self.values.get(key, []))
            bans[key] = {token for token in tokens if token in known}
        listed = self.values.get("bad_words_ids", [])
        if not isinstance(listed, list):
            raise InvalidParameterError("bad_words_ids", "should be a list of lists of token ids")
        words = {_token_ids("bad_words_ids", word) for word in listed}
        # transformers never bans an end token by itself.
        words -= {(), *((token,) for token in self.end_token_ids(None))}
        bans["bad_words_ids"] = {word for word in words if all(token in known for token in word)}
        return {key: tuple(sorted(banned)) for key, banned in bans.items() if banned}

    def _warnings(self, max_model_len: int) -> Iterator[str]:
        for key, value in self.values.items():
            if self._is_unapplied(key, max_model_len):
                advice = f"; requests can set {_INSTEAD[key]}" if key in _INSTEAD else ""
                yield f"{key}={reprlib.repr(value)} in {self.file} is not applied{advice}."
        for key in _KNOWN:
            value = self.overridden.get(key)
            idle: tuple[object, ...] = (None, [], _BOILERPLATE.get(key), *_UNSUPPORTED.get(key, ()))
            if key not in self.values and value not in idle:
                reason = f"as in transformers, {self.file} takes that file's place"
                yield f"{key}={reprlib.repr(value)} in {CONFIG} is not applied: {reason}."

    def _is_unapplied(self, key: str, max_model_len: int) -> bool:
        value = self.values[key]
        if key not in _UNSUPPORTED:
            is_understood = key in _KNOWN or key in _HARMLESS or key.startswith("_")
            return self.file == _FILE and not is_understood
        if key == "max_length" and isinstance(value, int) and value >= max_model_len:
            return False
        # In transformers, the limits on new tokens take the place of those on the whole length.
        if key.endswith("_length") and key.replace("length", "new_tokens") in self.values:
            return False
        return value not in _UNSUPPORTED[key]


def read_generation_config(folder: Path, model_config: Mapping[str, Any]) -> StoredGenerationConfig:
    """As in transformers, config.json counts only if there is no generation_config.json."""
    has_file = os.path.lexists(folder / _FILE)  # A broken link is an error, and not an absence.
    values = read_json(folder / _FILE) if has_file else model_config
    return StoredGenerationConfig(
        file=_FILE if has_file else CONFIG,
        values={key: value for key, value in values.items() if value is not None},
        overridden=model_config if has_file else {},
    )


def with_text_settings(model_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """As in transformers, a multimodal model's text_config supplies what the top level lacks."""
    text = model_config.get("text_config")
    if not isinstance(text, Mapping):
        return model_config
    return {**text, **{key: value for key, value in model_config.items() if value is not None}}


def with_defaults(defaults: Mapping[str, Any], fields: Mapping[str, Any]) -> SamplingParams:
    """`fields` over a model's `defaults`. The model's minimum length gives way to the maximum."""
    merged = {**defaults, **fields}
    if "min_tokens" in fields or "min_tokens" not in defaults:
        return SamplingParams(**merged)
    unlimited: dict[str, Any] = {"max_tokens": None, "min_tokens": merged.pop("min_tokens")}
    least = SamplingParams(**unlimited).min_tokens
    params = SamplingParams(**merged)
    if params.max_tokens is not None:
        least = min(least, params.max_tokens)
    return params._replace(min_tokens=least)


def once_ignored(applied: Collection[str]) -> list[str]:
    """The keys behind these defaults and bans that an earlier release did not apply."""
    keys = {key: key for key in _BANS} | _DEFAULTS_UNLESS_EMPTY
    return [key for key, ours in keys.items() if ours in applied]


def _token_ids(key: str, listed: object) -> tuple[int, ...]:
    if not isinstance(listed, list) or any(type(token) is not int for token in listed):
        raise InvalidParameterError(key, f"{reprlib.repr(listed)} should be a list of token ids")
    return tuple(listed)
