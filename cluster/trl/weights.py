"""Keep a pool's weights and adapter equal to a trainer's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from samplepool.cluster.model.served import FINGERPRINT_DIGITS
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.pool import Pool, client_of
from samplepool.sampling.errors import InvalidParameterError

_ADAPTER_NAME = "trl"
_ADAPTER_PARTS = (".lora_", ".modules_to_save.")


class _Revision(NamedTuple):
    """It differs whenever some tensors may have changed, and needs no look at their values."""

    step: int | None  # None if they are all frozen. A fused optimizer's writes may go uncounted.
    # Each one's address and torch's count of writes to it, which show that a checkpoint was loaded.
    writes: list[tuple[int, int]]


class PolicySync:
    """The policy is the trainer's model, with its active adapter if it has one."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._model: Any = None
        self._sent_weights: _Revision | None = None
        self._sent_adapter: _Revision | None = None
        self._digests: dict[str | None, str] = {}  # By `lora`, what the pool had after our push.
        self.lora: str | None = None  # What a request names to get the policy.

    def push(self, model: Any, step: int) -> None:
        """Send what has changed, in the trainer or in the pool, as the version `step-N`."""
        self.lora = _ADAPTER_NAME if getattr(model, "peft_config", None) else None
        if self.lora and any(getattr(part, "merged_adapters", None) for part in model.modules()):
            problem = "has its adapter merged, so the pool would add it twice; unmerge it"
            raise InvalidParameterError("model", problem)
        served = self._served_digests()
        is_new_model = model is not self._model
        if is_new_model or served[None] != self._digests.get(None):
            self._sent_weights = None
        if is_new_model or served.get(self.lora) != self._digests.get(self.lora):
            self._sent_adapter = None

        version = f"step-{step}"
        weights, adapter = _split(model.state_dict(keep_vars=True))
        # The adapter goes first, so that a pool that refuses it is left as it was.
        if self.lora and (revision := _revision(adapter, step)) != self._sent_adapter:
            self._pool.load_lora(self.lora, model, version=version)
            self._sent_adapter = revision
        # Packed weights cannot be sent, so under QLoRA the pool keeps its own.
        is_packed = self.lora and getattr(model, "is_quantized", False)
        if not is_packed and (revision := _revision(weights, step)) != self._sent_weights:
            self._pool.update_weights(weights, version=version, complete=True)
            self._sent_weights = revision
        self._model = model
        self._digests = self._served_digests()

    def made(self, result: RequestOutput) -> bool:
        """Whether all of a result came from what was last pushed."""
        fingerprint = result.system_fingerprint
        is_mixed = fingerprint.endswith("-mixed")
        return fingerprint.startswith(self._digests[self.lora]) and not is_mixed

    def _served_digests(self) -> dict[str | None, str]:
        """Versions would not do: another trainer's weights are also called `step-N`."""
        identity = client_of(self._pool).identity()
        by_lora: dict[str | None, list[str]] = {None: identity.fingerprints}
        by_lora.update(identity.adapters.items())
        return {lora: own[0][:FINGERPRINT_DIGITS] for lora, own in by_lora.items()}


def _split(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's own tensors, and those that PEFT has added."""
    weights = {}
    adapter = {}
    for name, tensor in tensors.items():
        if any(part in name for part in _ADAPTER_PARTS):
            adapter[name] = tensor
        else:
            weights[name.replace(".original_module.", ".")] = tensor
    return weights, adapter


def _revision(tensors: Mapping[str, Any], step: int) -> _Revision:
    is_trained = any(tensor.requires_grad for tensor in tensors.values())
    return _Revision(
        step=step if is_trained else None,
        writes=[(tensor.data_ptr(), tensor._version) for tensor in tensors.values()],
    )
