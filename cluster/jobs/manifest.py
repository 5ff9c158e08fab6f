"""All that decides a job's responses. It is a stored format, which docs/jobs.md describes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from samplepool.cluster.client import PoolClient
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

FORMAT, VERSION = "samplepool-job", 1
Settings = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    seed: int
    model: str  # What responses call it. The same weights may lie elsewhere on the next cluster.
    request_settings: Settings
    pool_settings: Settings

    @property
    def began_on_cpus(self) -> bool:
        """A fingerprint is a digest, and then a device kind."""
        return str(self.pool_settings.get("model")).partition("-")[2].startswith("cpu-")

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **vars(self)}, indent=2).encode()

    @classmethod
    def decode(cls, content: bytes, name: str) -> Self:
        try:
            stored = json.loads(content)
        except (ValueError, RecursionError):
            stored = None
        match stored:
            case {"format": "samplepool-job", "version": int(version)} if version > VERSION:
                problem = f"has version {version}, and this samplepool reads up to {VERSION}"
                raise InvalidParameterError("output", f"{name} {problem}; upgrade to resume it")
            case {
                "format": "samplepool-job",
                "version": 1,
                "seed": int(seed),
                "model": str(model),
                "request_settings": dict(requests),
                "pool_settings": {"max_model_len": int()} as pool,
            }:
                return cls(seed, model, requests, dict(pool))
        problem = "is damaged or is not a job's, and is never overwritten"
        raise InvalidParameterError("output", f"{name} {problem}")


def request_settings(identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """What is known before a model is loaded: the input, and the sampling flags."""
    unlimited: Settings = {"max_tokens": None}
    params = SamplingParams(**unlimited | dict(defaults))
    return {**identity, **params.model_dump(mode="json", include={*defaults}, exclude_unset=True)}


def pool_settings(pool: PoolClient) -> Settings:
    """Shards, replicas, batch limits, caches and speculation change no token, and are left out."""
    identity = pool.identity()
    settings: Settings = {
        "model": " and ".join(identity.fingerprints),
        "tokenizer": identity.tokenizer,
        "generation_config": identity.sampling_defaults,
        "max_model_len": pool.info.max_model_len,
    }
    if identity.logits_processors:
        settings["register_logits_processors"] = identity.logits_processors
    if identity.observers:
        settings["register_observers"] = identity.observers
    return settings


def refuse_changed(before: Settings, now: Settings, folder: str) -> None:
    # As text, because the order of a schema's properties is the order of the output's.
    shown = {
        name: [json.dumps(side[name]) if name in side else "none" for side in (before, now)]
        for name in {**before, **now}
    }
    if changed := [name for name, (old, new) in shown.items() if old != new]:
        old, new = (text[:200] for text in shown[changed[0]])
        others = f" ({', '.join(changed[1:])} changed too)" if changed[1:] else ""
        problem = f"the job in {folder} began with {old}, and now has {new}{others}"
        raise InvalidParameterError(changed[0], f"{problem}; restore it, or choose a new output")
