"""The pool knows a back end only by its description."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import ClassVar

import pytest

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.backend_choice import choose_backend
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.workers import registry
from samplepool.workers.description import BackendDescription
from samplepool.workers.models import Outline


@pytest.mark.parametrize("backend", registry.BACKENDS, ids=lambda backend: type(backend).__name__)
def test_every_back_end_is_found_on_each_of_its_devices_and_names_a_real_module(backend):
    assert find_spec(backend.shard_module)
    assert {registry.find_backend(backend.name, device) for device in backend.extras} == {backend}
    assert set(backend.checked_as.values()) <= set(backend.extras)


def test_torch_is_another_name_for_native():
    config = PoolConfig(backend="torch", replica_groups=[{}, {"backend": "torch"}])
    assert [group.backend for group in config.groups().values()] == ["native", "native"]
    fingerprints = Fingerprints([("a", config), ("b", PoolConfig(backend="jax"))], str.upper)
    assert fingerprints.matching("torch") == fingerprints.matching("native") == {"a": "A"}


def test_a_back_end_that_is_added_to_the_list_gets_the_models_that_we_lack(monkeypatch):
    class Other(BackendDescription):
        name = "vllm"  # The option's choices were read when its module was imported.
        extras: ClassVar[Mapping] = {"cpu": None}
        has_own_models = True

        def check_dtype(self, dtype):
            if dtype == "float32":
                raise InvalidParameterError("dtype", "is too wide")

        def outline(self, model_config, shards, stages):
            return Outline(vocab_size=7, max_positions=8, layers=shards)

    monkeypatch.setattr(registry, "BACKENDS", (registry.REFERENCE, Other()))
    model = {"architectures": ["Unheard"]}
    choice = choose_backend(model, PoolConfig(device="cpu", tensor_parallel_size=2))
    assert (choice.config.backend, choice.outline) == ("vllm", Outline(7, 8, 2))
    with pytest.raises(InvalidParameterError, match=r"Unheard is not one of .* dtype: is too wide"):
        choose_backend(model, PoolConfig(device="cpu", dtype="float32"))
