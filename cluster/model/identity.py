"""All about a pool's model that decides a response. Jobs store it, so the digests never change."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.served import Served
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.sampling.plugins import Plugins

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
)


@dataclass(frozen=True, kw_only=True)
class ModelIdentity:
    fingerprints: list[str]  # One for each device kind, sorted.
    tokenizer: str | None  # A digest of its files, its chat template and the pool's parsers.
    sampling_defaults: dict[str, Any]  # With the tokens that the model's files ban.
    logits_processors: dict[str, str]  # By name, a digest of each one's source.
    observers: dict[str, str]
    adapters: dict[str, list[str]] = field(default_factory=dict)  # Each one's fingerprints.


class DescribedModel(Protocol):
    """What `identify` reads of a `description.ModelDescription`."""

    tokenizer_digest: str | None
    defaults: dict[str, Any]
    bans: dict[str, Any]
    plugins: Plugins


def identify(
    model: DescribedModel, fingerprints: Fingerprints, served: Served | None = None
) -> ModelIdentity:
    """Without `served`, it is of the weights that the pool started with."""
    by_lora = {
        lora: sorted(map(weights.stamp, fingerprints.by_kind.values()))
        for lora, weights in (served.provenances if served else {}).items()
    }
    return ModelIdentity(
        fingerprints=by_lora.pop(None, sorted(fingerprints.by_kind.values())),
        adapters={str(lora): own for lora, own in by_lora.items()},
        tokenizer=model.tokenizer_digest,
        sampling_defaults=dict(sorted({**model.defaults, **model.bans}.items())),
        logits_processors=_plugin_digests(model.plugins.logits_processors),
        observers=_plugin_digests(model.plugins.observers),
    )


def tokenizer_digest(tokenizer: Tokenizer | None) -> str | None:
    """Of its files, since what a library makes of them may be spelled anew in each release."""
    if tokenizer is None:
        return None
    pretrained = tokenizer.pretrained
    digest = hashlib.sha256(json.dumps(pretrained.chat_template, sort_keys=True).encode())
    for name in _TOKENIZER_FILES:
        path = Path(pretrained.name_or_path, name)
        digest.update(hashlib.sha256(path.read_bytes() if path.exists() else b"").digest())
    if any(tokenizer.parsers):  # A pool without them keeps the digest that its stored jobs have.
        digest.update(json.dumps(tokenizer.parsers).encode())
    return f"sha256:{digest.hexdigest()}"


def _plugin_digests(plugins: Mapping[str, Any]) -> dict[str, str]:
    return {name: _source_digest(plugins[name]) for name in sorted(plugins)}


def _source_digest(plugin: Any) -> str:
    """Its name and the file that defines it. A pickle would hold paths, which differ by cluster."""
    inner = inspect.unwrap(plugin.func if isinstance(plugin, partial) else plugin)
    code = getattr(inner, "__code__", None) or getattr(inner.__call__, "__code__", None)
    path = Path(code.co_filename if code else "")
    digest = hashlib.sha256(path.read_bytes() if path.is_file() else b"").hexdigest()
    return f"{getattr(inner, '__qualname__', type(inner).__qualname__)} sha256:{digest}"
