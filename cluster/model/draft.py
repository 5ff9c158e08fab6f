"""Find a pool's draft model, and check that it can serve the pool's own."""

import logging
from collections.abc import Mapping
from typing import Any

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.tokenizer import Tokenizer, load_tokenizer
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.messages import DraftSpec
from samplepool.workers.models import architecture_for
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.models.drafting import draft_length, naming_draft
from samplepool.workers.models.split import Split
from samplepool.workers.weights.checkpoint import (
    is_local,
    locate_settings,
    locate_weights,
    read_config,
)

logger = logging.getLogger("samplepool")


def describe_draft(
    config: PoolConfig,
    target_config: Mapping[str, Any],
    tokenizer: Tokenizer | None,
    max_model_len: int,
) -> DraftSpec | None:
    """None if the pool has no draft model. Its weights are downloaded only once it has passed."""
    asked = config.speculative_config
    if asked is None or asked.model is None:
        return None
    name = asked.model
    target = _architecture(target_config)
    if target.log().states:
        problem = f"a draft model cannot serve {target.model_type}, which has recurrent layers"
        raise InvalidParameterError("speculative_config", f"{problem}; use the method ngram")

    with naming_draft(name):
        if asked.revision is not None and is_local(name):
            raise InvalidParameterError("revision", "applies to a hub model, not to a folder")
        folder = locate_settings(name, asked.revision)
        shards = max(group.tensor_parallel_size for group in config.groups().values())
        draft = _architecture(read_config(folder), shards)
        length = min(draft_length(draft), max_model_len)
        own_tokenizer = load_tokenizer(folder, required=False)
        if tokenizer and own_tokenizer:
            _require_same_tokens(own_tokenizer, tokenizer)
        elif draft.shape.vocab_size != target.shape.vocab_size:
            sizes = f"{draft.shape.vocab_size}, and the model's {target.shape.vocab_size}"
            problem = f"is {sizes}, with no pair of tokenizers to show that they match"
            raise InvalidParameterError("vocab_size", problem)
        revision = None if is_local(name) else folder.name
        folder = locate_weights(name, revision)
    if length < max_model_len:
        logger.warning("The draft model reads up to %d tokens. Longer rows get no drafts.", length)
    return DraftSpec(
        model=name,
        revision=revision,
        folder=str(folder),
        max_model_len=length,
        quantization=asked.quantization,
    )


def _architecture(config: Mapping[str, Any], shards: int = 1) -> Architecture:
    return architecture_for(config)(config, frozenset(), Split(0, shards))


def _require_same_tokens(own: Tokenizer, target: Tokenizer) -> None:
    own_tokens = _tokens_by_id(own)
    target_tokens = _tokens_by_id(target)
    if differences := own_tokens.items() ^ target_tokens.items():
        first, _ = min(differences)
        in_own, in_target = (
            repr(tokens[first]) if first in tokens else "missing"
            for tokens in (own_tokens, target_tokens)
        )
        problem = f"differs from the model's: its token {first} is {in_own}, and the model's"
        raise InvalidParameterError("tokenizer", f"{problem} is {in_target}")


def _tokens_by_id(tokenizer: Tokenizer) -> dict[int, str]:
    return {token_id: text for text, token_id in tokenizer.pretrained.get_vocab().items()}
