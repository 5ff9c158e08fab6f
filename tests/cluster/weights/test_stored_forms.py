"""Jobs and results store the fingerprints of updates and adapters, so these never change."""

import numpy as np
from threaded_pool import ThreadedPool

from samplepool import SamplingParams
from samplepool.testing import make_tiny_model


def ramp(*shape):
    return (np.arange(np.prod(shape)).reshape(shape) % 23 - 11).astype(np.float32) / 37


def test_an_update_and_an_adapter_keep_their_fingerprints_and_bits(tmp_path):
    with ThreadedPool(make_tiny_model(tmp_path), max_loras=1) as pool:
        shapes = {name: x.shape for name, x in pool._client._model.tensors.headers.items()}
        outputs, inputs = shapes["model.layers.0.mlp.up_proj.weight"]
        module = "base_model.model.model.layers.0.mlp.up_proj"
        factors = {
            f"{module}.lora_A.weight": ramp(3, inputs),
            f"{module}.lora_B.weight": ramp(outputs, 3),
        }
        pool.update_weights({"model.norm.weight": 1 + ramp(inputs)})
        pool.load_lora("one", factors, config={"r": 3, "lora_alpha": 5, "use_rslora": True})
        each = [SamplingParams(seed=1, max_tokens=8, logprobs=0, lora=x) for x in (None, "one")]
        results = pool.generate(["stored"] * 2, each)
    found = [(x.system_fingerprint, x.outputs[0].cumulative_logprob.hex()) for x in results]
    assert found == [
        ("84d72a07e92016ef-cpu-float32-kernels1-noise1", "-0x1.173c402000000p+5"),
        ("e2ebbdbb3475d3bf-cpu-float32-kernels1-noise1", "-0x1.0cd6bf9000000p+5"),
    ]
