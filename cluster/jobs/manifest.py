"""All that decides a job's responses. It is a stored format, which docs/jobs.md describes."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from samplepool.cluster.client import PoolClient
from samplepool.cluster.config import PoolConfig, iso_date
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

FORMAT = "samplepool-job"
VERSION = 2  # It added chat_date.
_ADAPTER = "lora_modules."  # It starts the name of each adapter's setting.
REASONING = "reasoning"  # A job that began without this setting has reasoning in its texts.
_VLLM_KIND = re.compile(r"-vllm\d")  # Its device kinds have the version of vLLM.

JobSettings = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    seed: int
    model: str  # What responses call it. The same weights may lie elsewhere on the next cluster.
    request_settings: JobSettings
    pool_settings: JobSettings
    chat_date: str | None = None  # Only if the chat template reads the date.

    @property
    def began_on_cpus(self) -> bool:
        """A fingerprint is a digest, and then a device kind."""
        return str(self.pool_settings.get("model")).partition("-")[2].startswith("cpu-")

    @property
    def began_on_vllm(self) -> bool:
        return all(map(_VLLM_KIND.search, self.fingerprints[None]))

    @property
    def separates_reasoning(self) -> bool:
        return REASONING in self.pool_settings

    @property
    def fingerprints(self) -> dict[str | None, list[str]]:
        """By the `lora` of a request: one for each device kind."""
        stored: dict[str | None, Any] = {None: self.pool_settings.get("model")}
        for setting, value in self.pool_settings.items():
            if setting.startswith(_ADAPTER):
                stored[setting.removeprefix(_ADAPTER)] = value
        return {lora: str(value).split(" and ") for lora, value in stored.items()}

    def complete(self, options: dict[str, Any]) -> dict[str, Any]:
        """A pool's options, with what the job's first cluster decided in place of the defaults."""
        config = PoolConfig(**options)
        length = config.max_model_len or self.pool_settings["max_model_len"]
        if config.device == "auto" and not config.replica_groups and self.began_on_cpus:
            options = options | {"device": "cpu"}
        if self.began_on_vllm:  # Our own kernels may have gained the model since.
            options = _with_vllm_for_auto(options)
            if config.replica_groups:
                options["replica_groups"] = [
                    _with_vllm_for_auto(group) if "backend" in group else group
                    for group in config.replica_groups
                ]
        return options | {"max_model_len": length}

    def encode(self) -> bytes:
        """A job with no date is stored as version 1, which an earlier release can resume too."""
        stored = {"format": FORMAT, "version": VERSION, **vars(self)}
        if self.chat_date is None:
            del stored["chat_date"]
            stored["version"] = 1
        return json.dumps(stored, indent=2).encode()

    @classmethod
    def decode(cls, content: bytes, name: str) -> Self:
        """Raises InvalidParameterError, in which `name` stands for the file."""
        match _load(content, name):
            case {
                "format": "samplepool-job",
                "version": 1 | 2 as version,
                "seed": int(seed),
                "model": str(model),
                "request_settings": dict(requests),
                "pool_settings": {"max_model_len": int()} as pool,
            }:
                return cls(
                    seed=seed,
                    model=model,
                    request_settings=requests,
                    pool_settings=dict(pool),
                    chat_date=None if version == 1 else decode_chat_date(content, name),
                )
        raise _damaged(name)


def _with_vllm_for_auto(options: dict[str, Any]) -> dict[str, Any]:
    return options | ({"backend": "vllm"} if options.get("backend", "auto") == "auto" else {})


def encode_chat_date(chat_date: str) -> bytes:
    """The file that adds a date to a job of version 1, whose manifest can never change."""
    return json.dumps({"format": FORMAT, "version": VERSION, "chat_date": chat_date}).encode()


def decode_chat_date(content: bytes, name: str) -> str:
    """From that file, or from a manifest. Raises InvalidParameterError."""
    match _load(content, name):
        case {"format": "samplepool-job", "version": 2, "chat_date": chat_date}:
            with suppress(ValueError):
                return iso_date(chat_date)
    raise _damaged(name)


def _load(content: bytes, name: str) -> Any:
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        raise _damaged(name) from None
    match stored:
        case {"format": "samplepool-job", "version": int(version)} if version > VERSION:
            problem = f"has version {version}, and this samplepool reads up to {VERSION}"
            raise InvalidParameterError("output", f"{name} {problem}; upgrade to resume it")
    return stored


def _damaged(name: str) -> InvalidParameterError:
    problem = "is damaged or is not a job's, and is never overwritten"
    return InvalidParameterError("output", f"{name} {problem}")


def request_settings(identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> JobSettings:
    """What is known before a model is loaded: the input, and the sampling flags."""
    unlimited: JobSettings = {"max_tokens": None}
    params = SamplingParams(**unlimited | dict(defaults))
    names = defaults.keys() - {"priority", "cache_salt"}  # They change no token.
    return {**identity, **params.model_dump(mode="json", include=names, exclude_unset=True)}


def pool_settings(pool: PoolClient) -> JobSettings:
    """Shards, replicas, batch limits, caches and speculation change no token, and are left out."""
    identity = pool.identity()
    settings: JobSettings = {
        "model": " and ".join(identity.fingerprints),
        "tokenizer": identity.tokenizer,
        "generation_config": identity.sampling_defaults,
        "max_model_len": pool.info.max_model_len,
    }
    for name, fingerprints in sorted(identity.adapters.items()):
        settings[f"{_ADAPTER}{name}"] = " and ".join(fingerprints)
    if pool.tokenizer and pool.tokenizer.formats.reasoning:
        settings[REASONING] = "apart"
    if identity.logits_processors:
        settings["register_logits_processors"] = identity.logits_processors
    if identity.observers:
        settings["register_observers"] = identity.observers
    return settings


def refuse_changed(before: JobSettings, now: JobSettings, folder: str) -> None:
    """Raises InvalidParameterError for the first setting that differs, and names the others."""
    changed = [name for name in {**before, **now} if _as_text(before, name) != _as_text(now, name)]
    if not changed:
        return
    first, *others = changed
    old = _as_text(before, first)[:200]
    new = _as_text(now, first)[:200]
    problem = f"the job in {folder} began with {old}, and now has {new}"
    if others:
        problem += f" ({', '.join(others)} changed too)"
    raise InvalidParameterError(first, f"{problem}; restore it, or choose a new output")


def _as_text(settings: JobSettings, name: str) -> str:
    """Values are compared as text, since the order of a schema's properties shapes the output."""
    return json.dumps(settings[name]) if name in settings else "none"
