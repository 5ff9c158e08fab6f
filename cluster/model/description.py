"""What the pool knows of a model without loading it: sizes, defaults, end ids and identity."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from samplepool.cluster.answers.formats import Parsers
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import naming_group
from samplepool.cluster.model.backend_choice import (
    BackendChoice,
    DevicePicker,
    choose_backend,
    describe_unapplied_options,
)
from samplepool.cluster.model.draft import describe_draft
from samplepool.cluster.model.generation import (
    GenerationSettings,
    read_generation_config,
    with_text_settings,
)
from samplepool.cluster.model.identity import tokenizer_digest
from samplepool.cluster.model.plugins import load_plugins
from samplepool.cluster.model.served import FINGERPRINT_DIGITS
from samplepool.cluster.model.tokenizer import load_tokenizer, read_chat_template
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import NOISE_VERSION
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.length import choose_length
from samplepool.workers.weights.checkpoint import (
    CONFIG,
    is_local,
    locate_settings,
    locate_weights,
    read_config,
)
from samplepool.workers.weights.digests import digest_files, reading_unchanged
from samplepool.workers.weights.model_tensors import ModelTensors
from samplepool.workers.weights.source import FolderSource
from samplepool.workers.weights.unused_files import describe_unused_files

logger = logging.getLogger("samplepool")


class ModelDescription:
    """Finds or downloads the model `name`. Raises InvalidParameterError if it cannot be run.

    It logs a warning for whatever the model's files ask for that the pool does not do.
    """

    def __init__(
        self, name: str, config: PoolConfig, pick_device: DevicePicker | None = None
    ) -> None:
        self.name = name
        self.plugins, self._pickled_plugins = load_plugins(config)
        if config.revision is not None and is_local(name):
            raise InvalidParameterError("revision", "applies to a hub model, not to a folder")

        parsers = Parsers(config.tool_call_parser, config.reasoning_parser)
        parsers.check()
        template = (
            None if config.chat_template is None else read_chat_template(config.chat_template)
        )

        # The config comes first, so that a model is refused before its weights are downloaded.
        folder = locate_settings(name, config.revision)
        self._model_config = read_config(folder)
        choices = _choose_backends(self._model_config, config, pick_device)
        is_ours = any(choice.runs_our_model for choice in choices.values())
        self.group_configs = {group: choice.config for group, choice in choices.items()}
        outlines = [choice.outline for choice in choices.values()]
        self.vocab_size = outlines[0].vocab_size
        self._length = choose_length(outlines, config.max_model_len)
        self.max_model_len = self._length.max_model_len

        # A hub folder is named after its commit. Pinning it keeps all nodes on the same weights.
        self._revision = None if is_local(name) else folder.name
        self._folder = folder if is_local(name) else locate_weights(name, self._revision)
        self._file_digests = digest_files(self._folder)
        self.tensors = ModelTensors(self._model_config, FolderSource(self._folder), is_ours)
        tokenizer_folder = folder
        if config.tokenizer is not None:
            tokenizer_folder = locate_settings(config.tokenizer, None, "tokenizer")
        self.tokenizer = load_tokenizer(
            tokenizer_folder,
            required=config.tokenizer is not None or template is not None,
            chat_date=config.chat_date,
            parsers=parsers,
            chat_template=template,
        )
        # It is taken now, since the files may be overwritten while the pool runs.
        self.tokenizer_digest = tokenizer_digest(self.tokenizer)

        self._draft = describe_draft(config, self._model_config, self.tokenizer, self.max_model_len)

        generation = GenerationSettings()
        # Jobs that were stored on vLLM have fingerprints that leave text_config's settings out.
        settings = with_text_settings(self._model_config) if is_ours else self._model_config
        stored = read_generation_config(self._folder, settings)
        self.end_token_ids = stored.end_token_ids(self.tokenizer)
        if config.generation_config == "auto":
            generation = stored.settings(self.vocab_size, self.max_model_len, self.tokenizer)
        self.defaults = generation.defaults
        self.bans = generation.bans
        vocabulary = Vocabulary.of(
            self.vocab_size,
            [token for token in self.end_token_ids if 0 <= token < self.vocab_size],
            self.tokenizer.pretrained if self.tokenizer else None,
        )
        self.vocabulary = replace(vocabulary, **self.bans) if self.bans else vocabulary
        files = self._file_digests
        self.weights_digest = self.digest_with([files[x].digest for x in files if x != CONFIG])

        warnings = [*describe_unused_files(self._folder, tokenizer_folder, self._model_config)]
        for choice in choices.values():
            warnings += choice.warnings
            warnings += describe_unapplied_options(self._model_config, choice.config)
        warnings += [*self._length.warnings, *generation.warnings]
        for warning in dict.fromkeys(warnings):  # Several groups may give the same one.
            logger.warning("%s", warning)

    def fingerprint(self, device_kind: str) -> str:
        """Equal fingerprints mean equal bits, so the shard count and batch limits are not in it."""
        return f"{self.weights_digest[:FINGERPRINT_DIGITS]}-{device_kind}-noise{NOISE_VERSION}"

    def shard_spec(self, config: PoolConfig, threads: int) -> ShardSpec:
        """`config` is a group's, with its device and back end resolved."""
        return ShardSpec(
            model=self.name,
            revision=self._revision,
            folder=str(self._folder),
            file_digests=self._file_digests,
            vocabulary=self.vocabulary.without_encoder(),
            plugins=self._pickled_plugins,
            draft=self._draft,
            device=config.device,
            backend=config.backend,
            dtype=config.dtype,
            compute_dtype=config.compute_dtype,
            kv_cache_dtype=config.kv_cache_dtype,
            quantization=config.quantization,
            stages=config.pipeline_parallel_size,
            shards=config.shards,
            devices=config.devices_per_shard or 1,
            threads=threads,
            max_model_len=self.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            kv_cache_tokens=config.kv_cache_tokens,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_loras=config.adapter_slots,
            max_lora_rank=config.max_lora_rank,
        )

    @contextmanager
    def reading_weights(self) -> Iterator[FolderSource]:
        """Those that the pool started with. Raises ModelChangedError if the files have changed."""
        with reading_unchanged(self._folder, self._file_digests):
            yield FolderSource(self._folder)

    def digest_with(self, weights: object) -> str:
        """Of the weights and all else in the files that changes a token. It is a stored format.

        `weights` has the digests of a folder's files, or after an update those of the tensors.
        """
        token_limit = self.tokenizer.limit if self.tokenizer else None
        identity = [self._model_config, weights, token_limit, sorted(self.end_token_ids)]
        if self.bans:  # A model without any keeps the digest that its stored jobs have.
            identity.append(self.bans)
        if self._length.has_long_rope:
            identity.append("long RoPE")
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _choose_backends(
    model_config: Mapping[str, Any], config: PoolConfig, pick_device: DevicePicker | None
) -> dict[str, BackendChoice]:
    groups = config.groups()
    choices = {}
    for name, group_config in groups.items():
        with naming_group(name, len(groups)):
            choices[name] = choose_backend(model_config, group_config, pick_device)
    return choices
