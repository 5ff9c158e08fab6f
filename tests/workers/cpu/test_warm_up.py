import subprocess
import sys

import pytest

# It needs a new process, since other tests have imported and compiled everything in this one.
LOAD_EACH = """
import sys
from samplepool.sampling.cpu.jit import compiled_kernels
from samplepool.workers.messages import ShardSpec
from samplepool.workers.registry import load_shard

limits = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
for folder in sys.argv[1:]:
    spec = ShardSpec(model=folder, folder=folder, shards=1, kv_cache_tokens=256, **limits)
    load_shard(spec, 0, None, 0)
    print("ml_dtypes" in sys.modules, compiled_kernels())
"""


@pytest.mark.slow
def test_a_float32_shard_has_the_kernels_of_bfloat16_without_its_slow_import(tiny_model):
    command = [sys.executable, "-c", LOAD_EACH, tiny_model("gpt2"), tiny_model("llama")]
    float32, bfloat16 = map(str.split, subprocess.check_output(command, text=True).splitlines())
    assert (float32[0], bfloat16[0]) == ("False", "True")
    assert float32[1] == bfloat16[1]
