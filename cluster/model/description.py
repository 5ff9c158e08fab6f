"""What the pool knows of a model without loading it: sizes, defaults, end ids and identity."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import naming_group
from samplepool.cluster.model.backend_choice import BackendChoice, choose_backend
from samplepool.cluster.model.plugins import load_plugins
from samplepool.cluster.model.tokenizer import Tokenizer, load_tokenizer
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import NOISE_VERSION
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import ShardSpec
from samplepool.workers.weights.checkpoint import SMALL_FILES, locate, locate_weights, read_json
from samplepool.workers.weights.digests import digest_files

# The keys of generation_config.json that become defaults, and our names for them.
_GENERATION_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


class ModelDescription:
    """Finds or downloads the model `name`. Raises InvalidParameterError if it cannot be run."""

    def __init__(self, name: str, config: PoolConfig) -> None:
        self.name = name
        self.plugins, self._pickled_plugins = load_plugins(config)
        if config.revision is not None and Path(name).expanduser().is_dir():
            raise InvalidParameterError("revision", "applies to a hub model, not to a folder")

        # The config comes first, so that a model is refused before its weights are downloaded.
        folder = locate(name, config.revision, SMALL_FILES)
        self._model_config = read_json(folder / "config.json")
        choices = _choose_backends(self._model_config, config)
        self.group_configs = {group: choice.config for group, choice in choices.items()}
        outlines = [choice.outline for choice in choices.values()]
        self.vocab_size = outlines[0].vocab_size
        max_positions = min(outline.max_positions for outline in outlines)
        self.max_model_len = config.max_model_len or max_positions
        if self.max_model_len > max_positions:
            problem = f"{self.max_model_len} is more than the model's {max_positions}"
            raise InvalidParameterError("max_model_len", problem)

        # A hub folder is named after its commit. Pinning it keeps all nodes on the same weights.
        self._revision = folder.name
        self._folder = locate_weights(name, self._revision)
        self._file_digests = digest_files(self._folder)
        if config.tokenizer is not None:
            folder = locate(config.tokenizer, None, SMALL_FILES, "tokenizer")
        self.tokenizer = load_tokenizer(
            folder, required=config.tokenizer is not None, chat_date=config.chat_date
        )

        path = self._folder / "generation_config.json"
        generation_config = read_json(path) if path.exists() else self._model_config
        self.end_token_ids = _end_token_ids(generation_config, self.tokenizer)
        self.vocabulary = Vocabulary.of(
            self.vocab_size,
            [token for token in self.end_token_ids if 0 <= token < self.vocab_size],
            self.tokenizer.pretrained if self.tokenizer else None,
        )
        uses_defaults = config.generation_config == "auto"
        self.defaults = _sampling_defaults(generation_config) if uses_defaults else {}
        self.weights_digest = self._digest()

    def fingerprint(self, device_kind: str) -> str:
        """Equal fingerprints mean equal bits, so the shard count and batch limits are not in it."""
        return f"{self.weights_digest[:16]}-{device_kind}-noise{NOISE_VERSION}"

    def shard_spec(self, config: PoolConfig, threads: int) -> ShardSpec:
        """`config` is a group's, with its device and back end resolved."""
        return ShardSpec(
            model=self.name,
            revision=self._revision,
            folder=str(self._folder),
            file_digests=self._file_digests,
            vocabulary=self.vocabulary.without_encoder(),
            plugins=self._pickled_plugins,
            device=config.device,
            backend=config.backend,
            dtype=config.dtype,
            stages=config.pipeline_parallel_size,
            shards=config.shards,
            devices=config.devices_per_shard or 1,
            threads=threads,
            max_model_len=self.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            kv_cache_tokens=config.kv_cache_tokens,
            gpu_memory_utilization=config.gpu_memory_utilization,
        )

    def _digest(self) -> str:
        """Of the weights and all else in the files that changes a token. It is a stored format."""
        files = self._file_digests
        weights = [files[name].digest for name in files if name != "config.json"]
        token_limit = self.tokenizer.limit if self.tokenizer else None
        identity = [self._model_config, weights, token_limit, sorted(self.end_token_ids)]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _choose_backends(
    model_config: Mapping[str, Any], config: PoolConfig
) -> dict[str, BackendChoice]:
    groups = config.groups()
    choices = {}
    for name, group_config in groups.items():
        with naming_group(name, len(groups)):
            choices[name] = choose_backend(model_config, group_config)
    return choices


def _end_token_ids(
    generation_config: Mapping[str, Any], tokenizer: Tokenizer | None
) -> frozenset[int]:
    listed = generation_config.get("eos_token_id")
    candidates = [*listed] if isinstance(listed, list) else [listed]
    if tokenizer:
        candidates.append(tokenizer.eos_token_id)
    return frozenset(token for token in candidates if isinstance(token, int))


def _sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {
        ours: generation_config[theirs]
        for theirs, ours in _GENERATION_DEFAULTS.items()
        if generation_config.get(theirs) is not None
    }
    try:
        SamplingParams(**defaults)
    except InvalidParameterError as error:
        problem = f"the model's defaults are invalid ({error}); set it to none"
        raise InvalidParameterError("generation_config", problem) from None
    return defaults
