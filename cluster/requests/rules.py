"""All that admission needs to know of a pool. A front end in another process gets a copy."""

from dataclasses import dataclass, replace
from typing import Any, Self

from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.requests.routed_experts import RoutingShape, routing_shape
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class AdmissionRules:
    max_model_len: int
    fingerprints: Fingerprints
    seed: int | None  # The pool's. With one, requests that bring no seed get a derived one.
    weights_digest: str
    vocab_size: int
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    end_token_ids: frozenset[int]
    defaults: dict[str, Any]
    plugins: Plugins  # Only their names. A front end need not be able to import them.
    routing_shape: RoutingShape | None

    @classmethod
    def of(
        cls,
        model: ModelDescription,
        max_model_len: int,
        fingerprints: Fingerprints,
        seed: int | None,
    ) -> Self:
        architecture = model.tensors.architecture
        return cls(
            max_model_len=max_model_len,
            fingerprints=fingerprints,
            seed=seed,
            weights_digest=model.weights_digest,
            vocab_size=model.vocab_size,
            vocabulary=model.vocabulary,
            tokenizer=model.tokenizer,
            end_token_ids=model.end_token_ids,
            defaults=model.defaults,
            plugins=Plugins(
                logits_processors=dict.fromkeys(model.plugins.logits_processors, _on_shards_only),
                observers=dict.fromkeys(model.plugins.observers, _on_shards_only),
            ),
            routing_shape=routing_shape(architecture) if architecture else None,
        )

    def __getstate__(self) -> dict[str, Any]:
        # A new vocabulary has none of the tables that this one has made for itself.
        return vars(self) | {"vocabulary": replace(self.vocabulary)}


def _on_shards_only(*_: object) -> None:
    raise NotImplementedError
