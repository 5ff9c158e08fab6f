"""A pool refuses sleep, before anything changes, where vLLM could not wake up again."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.weights.updater import WeightUpdater

QUANTIZED = {"quantization_config": {"quant_method": "fp8"}}


def mixed_updater(device, model_config, engine):
    return WeightUpdater(
        model=SimpleNamespace(tensors=SimpleNamespace(config=model_config)),
        config=PoolConfig(),
        groups=[
            PoolConfig(device="cpu", backend="native"),
            PoolConfig(device=device, backend="vllm"),
        ],
        engine=engine,
        metrics=MagicMock(),
        stage=print,
        host="127.0.0.1",
    )


@pytest.mark.parametrize(
    ("device", "model_config", "cause"), [("cuda", {}, "on a GPU"), ("cpu", QUANTIZED, "quantized")]
)
def test_one_group_that_cannot_sleep_keeps_the_pool_awake(device, model_config, cause):
    engine = MagicMock(sleep_level=0)
    updater = mixed_updater(device, model_config, engine)
    with pytest.raises(InvalidParameterError, match=f"backend vllm cannot sleep .*{cause}"):
        updater.sleep(1)
    engine.set_sleep_level.assert_not_called()


def test_one_group_on_vllm_keeps_a_quantized_model_from_being_updated():
    with pytest.raises(InvalidParameterError, match="on backend vllm, the weights of a quantized"):
        mixed_updater("cpu", QUANTIZED, MagicMock()).update_weights({}, None, "finish", True)
