"""What the pool knows of a model without loading it: sizes, defaults, end ids and identity."""

import hashlib
import json
from pathlib import Path
from typing import Any

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.backend_choice import choose_backend
from samplepool.cluster.model.plugins import load_plugins
from samplepool.cluster.model.tokenizer import Tokenizer, load_tokenizer
from samplepool.cluster.routing.groups import blaming
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import NOISE_VERSION
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import ShardSpec
from samplepool.workers.weights.checkpoint import (
    SMALL_FILES,
    locate,
    locate_weights,
    read_json,
)
from samplepool.workers.weights.digests import stamp_model

# The keys of generation_config.json that become defaults, and our names for them.
_GENERATION_DEFAULTS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}


class Model:
    def __init__(self, name: str, config: PoolConfig) -> None:
        self.name = name
        self.plugins, self._shipped_plugins = load_plugins(config)
        if config.revision is not None and Path(name).expanduser().is_dir():
            raise InvalidParameterError("revision", "applies to a hub model, not to a folder")
        # The config comes first, so that a model is refused before its weights are downloaded.
        folder = locate(name, config.revision, SMALL_FILES)
        self._config = read_json(folder / "config.json")
        chosen, groups = {}, config.groups()
        for key, own in groups.items():
            with blaming(key, len(groups)):
                chosen[key] = choose_backend(self._config, own)
        self.groups = {key: choice.config for key, choice in chosen.items()}
        outlines = [choice.outline for choice in chosen.values()]
        self.vocab_size = outlines[0].vocab_size
        positions = min(outline.max_positions for outline in outlines)
        self.max_model_len = config.max_model_len or positions
        if self.max_model_len > positions:
            problem = f"{self.max_model_len} is more than the model's {positions}"
            raise InvalidParameterError("max_model_len", problem)

        # A hub folder is named after its commit. Pinning it keeps all nodes on the same weights.
        self._revision = folder.name
        self._folder = locate_weights(name, self._revision)
        self._stamps = stamp_model(self._folder)
        if config.tokenizer is not None:
            folder = locate(config.tokenizer, None, SMALL_FILES, "tokenizer")
        self.tokenizer: Tokenizer | None = load_tokenizer(folder, config.tokenizer is not None)
        self._token_limit = self.tokenizer.limit if self.tokenizer else None

        path = self._folder / "generation_config.json"
        generation = read_json(path) if path.exists() else self._config
        self.end_token_ids = self._end_token_ids(generation.get("eos_token_id"))
        self.vocabulary = self._vocabulary()
        self.defaults = _defaults(generation) if config.generation_config == "auto" else {}

    def shard_spec(self, config: PoolConfig, threads: int) -> ShardSpec:
        """`config` is a group's, and has been settled."""
        return ShardSpec(
            model=self.name,
            revision=self._revision,
            folder=str(self._folder),
            shards=config.shards,
            threads=threads,
            max_model_len=self.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            kv_cache_tokens=config.kv_cache_tokens,
            vocabulary=self.vocabulary.without_encoder(),
            plugins=self._shipped_plugins,
            stages=config.pipeline_parallel_size,
            stamps=self._stamps,
            device=config.device,
            backend=config.backend,
            dtype=config.dtype,
            devices=config.devices_per_shard or 1,
            gpu_memory_utilization=config.gpu_memory_utilization,
        )

    def fingerprint(self, device_kind: str) -> str:
        """Equal fingerprints mean equal bits, so the shard count and batch limits are not in it."""
        weights = [stamp.digest for name, stamp in self._stamps.items() if name != "config.json"]
        identity = json.dumps(
            [self._config, weights, self._token_limit, sorted(self.end_token_ids)], sort_keys=True
        )
        digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
        return f"{digest}-{device_kind}-noise{NOISE_VERSION}"

    def _vocabulary(self) -> Vocabulary:
        ends = [token for token in self.end_token_ids if 0 <= token < self.vocab_size]
        pretrained = self.tokenizer.pretrained if self.tokenizer else None
        return Vocabulary.of(self.vocab_size, ends, pretrained)

    def _end_token_ids(self, listed: object) -> frozenset[int]:
        ids = listed if isinstance(listed, list) else [listed]
        own = self.tokenizer and self.tokenizer.eos_token_id
        return frozenset(token for token in [*ids, own] if isinstance(token, int))


def _defaults(generation: dict[str, Any]) -> dict[str, Any]:
    given = {ours: generation.get(theirs) for theirs, ours in _GENERATION_DEFAULTS.items()}
    defaults = {name: value for name, value in given.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except InvalidParameterError as error:
        problem = f"the model's defaults are invalid ({error}); set it to none"
        raise InvalidParameterError("generation_config", problem) from None
    return defaults
