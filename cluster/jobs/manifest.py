"""All that decides a job's responses. It is a stored format, which docs/jobs.md describes."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

if TYPE_CHECKING:
    from samplepool.cluster.pool import Pool

FORMAT, VERSION = "samplepool-job", 1
Settings = dict[str, Any]

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"]
_TOKENIZER_FILES += ["merges.txt", "added_tokens.json", "special_tokens_map.json"]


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


def pool_settings(pool: "Pool") -> Settings:
    """Shards, replicas, batch limits, caches and speculation change no token, and are left out."""
    from samplepool.cluster.requests.admission import Admission

    admission = pool._admission
    assert isinstance(admission, Admission), "a job runs on a pool of its own"
    model = admission._model
    plugins = {
        f"register_{kind}": {name: _source_digest(registered[name]) for name in sorted(registered)}
        for kind, registered in vars(model.plugins).items()
        if registered
    }
    return {
        "model": " and ".join(sorted(admission.offers.all.values())),
        "tokenizer": model.tokenizer and _tokenizer_digest(model.tokenizer.pretrained),
        "generation_config": dict(sorted(model.defaults.items())),
        "max_model_len": pool.status().max_model_len,
        **plugins,
    }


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


def _tokenizer_digest(pretrained: Any) -> str:
    """Of its files, since what a library makes of them may be spelled anew in each release."""
    digest = hashlib.sha256(json.dumps(pretrained.chat_template, sort_keys=True).encode())
    for path in (Path(pretrained.name_or_path, name) for name in _TOKENIZER_FILES):
        digest.update(hashlib.sha256(path.read_bytes() if path.exists() else b"").digest())
    return f"sha256:{digest.hexdigest()}"


def _source_digest(plugin: Any) -> str:
    """Its name and the file that defines it. A pickle would hold paths, which differ by cluster."""
    inner = inspect.unwrap(plugin.func if isinstance(plugin, partial) else plugin)
    code = getattr(inner, "__code__", None) or getattr(inner.__call__, "__code__", None)
    path = Path(code.co_filename if code else "")
    digest = hashlib.sha256(path.read_bytes() if path.is_file() else b"").hexdigest()
    return f"{getattr(inner, '__qualname__', type(inner).__qualname__)} sha256:{digest}"
