"""Compile the kernels for GPUs that are not here, and read what came out."""

import re
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from cuda_shards import cuda_spec, flat_batch
from random_llama import LLAMA_8B
from triton_compile import SHARED_MEMORY, compiled, recorded

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.cuda.backend import CudaBackend
from samplepool.workers.cuda.target import Target
from samplepool.workers.cuda.weights import CudaWeightStore
from samplepool.workers.models.split import Split
from samplepool.workers.models.supported import architecture_for

pytestmark = pytest.mark.slow

PROCESSORS = {80: 108, 86: 84, 90: 132, 100: 148}  # A100, A40, H100, B200.
ONE = torch.ones(1)
KERNELS = {"fill_in", "embed", "normalize", "multiply", "rotate_and_cache", "attend"}
MOE_KERNELS = {"choose_experts", "multiply_experts", "sum_experts"}
PRODUCTS = {"multiply", "multiply_experts"}
ON_TENSOR_CORES = PRODUCTS | {"attend", "project_down", "project_experts_down"}
MMA = "mma", "16", "16"
long = partial(pytest.param, marks=pytest.mark.long)

# Real models' sizes, with one layer of each kind.
LLAMA = LLAMA_8B | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
_GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "final_logit_softcapping": 30.0,
    "head_dim": 256,
    "global_head_dim": 512,
}
MODELS = {
    "Qwen3-30B-A3B": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gemma-4-26B-A4B": {
        **_GEMMA4,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gemma-4-E4B": {
        **_GEMMA4,
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 2,
        "num_attention_heads": 64,
        "num_experts": 32,
    },
    "pythia-2.8b": {
        "architectures": ["GPTNeoXForCausalLM"],
        "vocab_size": 50_304,
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_hidden_layers": 1,
        "num_attention_heads": 32,
    },
}


def launches_of(capability, config=LLAMA, dtype=torch.bfloat16, most=8192, sizes=(), loras=0):
    """Those of a warm-up and of steps of `sizes` after it, and how many are the warm-up's."""
    limits = capability, PROCESSORS[capability], SHARED_MEMORY[capability]
    target = Target(torch.device("meta"), dtype, *limits, chained=capability >= 90)
    source = SimpleNamespace(names=frozenset())
    model = architecture_for(config)(config, source.names, Split())
    spec = cuda_spec("", max_num_batched_tokens=most, max_model_len=most, max_loras=loras)
    with (
        recorded(run=False) as launches,
        # A meta tensor takes no values, and has none to bring to the host.
        mock.patch.object(CudaWeightStore, "fill"),
        mock.patch("torch.Tensor.cpu", return_value=ONE),
    ):
        backend = CudaBackend(spec, target, model, source, None, range(model.shape.layers))
        backend.compile()
        warm_up = len(launches)
        for size in sizes:
            for adapters in (None, [loras]) if loras else (None,):
                batch = flat_batch([(0, 0, [0] * size)], [[1] * (most // 64)], adapters)
                backend.execute(batch._replace(sampled=batch.sampled[: size % spec.max_logits]))
    return launches, warm_up


def check(launches, capability):
    """Shared memory is checked as they compile."""
    binaries = compiled(launches, (capability,))
    for binary in binaries:
        options = launches[binary.launch].kwargs
        # Fused here and not there, a product and a sum would round differently between tiles.
        # The library's erf has fused steps of its own, which are the same everywhere.
        if binary.name in PRODUCTS and options["ACTIVATION"] != "gelu":
            assert "fma.rn" not in binary.ptx
        # Attention keeps a few addresses on the stack, outside its loop over the keys.
        allowed = 0 if binary.name != "attend" else 256 if options["DIMS"] <= 128 else 384
        assert binary.spilled_bytes <= allowed, binary[:3]
        if capability >= 90 and binary.name != "fill_in":
            early = binary.ptx[: binary.ptx.index("griddepcontrol.wait")]
            assert not re.search(r"(ld|st|atom|cp\.async)\S*\.global", early)
        if binary.name in ON_TENSOR_CORES:
            is_cramped = binary.name == "attend" and options["DIMS"] > 128 and capability == 86
            assert is_cramped or "cp.async" in binary.ptx
            expected = {90: ("wgmma", "64", "16"), 100: "f16"}.get(capability, MMA)
            if options.get("ROWS", 64) < 64:  # Attention over wide heads, which has one tile only.
                expected = MMA
            assert tensor_core_steps(binary.ptx) == {expected}, binary[:3]
    return binaries


def tensor_core_steps(ptx):
    """Their names, rows and inputs. Blackwell's of the kind f16 always take 16 inputs."""
    older = re.findall(r"\b(wgmma|mma)\S*\.m(\d+)n\d+k(\d+)\S*\.f32\.bf16", ptx)
    return {*older, *re.findall(r"tcgen05\.mma\S*\.kind::(\w+)", ptx)}


def names(binaries):
    return {binary.name for binary in binaries}


@pytest.mark.parametrize("capability", [80, long(86), 90, long(100)])
def test_each_kernel_compiles_at_llama_8b_shapes_onto_one_tensor_core_instruction(capability):
    launches, _ = launches_of(capability)
    products = [launch for launch in launches if launch.name == "multiply"]
    # The smallest tile with its segments side by side, and the largest with a gate.
    largest = max(products, key=lambda x: (x.kwargs["TOKENS"], x.kwargs["GATED"]))
    chosen = [*{x.name: x for x in launches[::-1]}.values(), largest]
    assert names(check(chosen, capability)) == KERNELS


@pytest.mark.parametrize("capability", [long(80), long(86), 90, long(100)])
def test_the_kernels_of_adapters_compile_onto_that_instruction_too(capability):
    launches, _ = launches_of(capability, loras=4)
    products = [launch for launch in launches if launch.kwargs.get("MAX_RANK")]
    largest = max(products, key=lambda x: (x.kwargs["TOKENS"], x.kwargs["GATED"]))
    down = next(launch for launch in launches if launch.name == "project_down")
    assert len(check([down, products[0], largest], capability)) == 3


@pytest.mark.long
@pytest.mark.parametrize("capability", PROCESSORS)
def test_every_tile_compiles_and_all_of_them_in_the_warm_up(capability):
    sizes = [*range(1, 70), 127, 129, 255, 383, 385, 513, 1000, 2049, 8191, 8192]
    launches, warm_up = launches_of(capability, sizes=sizes, loras=4)
    binaries = check(launches, capability)
    assert names(binaries) == KERNELS | {"project_down"}
    assert max(binary.launch for binary in binaries) < warm_up < len(launches)


@pytest.mark.long
@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.parametrize(
    ("dtype", "head_dim"), [(torch.float32, 128), (torch.float16, 256), (torch.bfloat16, 18)]
)
def test_other_types_and_ragged_shapes_compile(dtype, head_dim, capability):
    sizes = {"vocab_size": 50_257, "hidden_size": 1100, "intermediate_size": 3001}
    config = LLAMA | sizes | {"head_dim": head_dim, "attention_bias": True, "mlp_bias": True}
    launches, _ = launches_of(capability, config, dtype, most=512, loras=1)
    assert names(compiled(launches, (capability,))) == KERNELS | {"project_down"}


def test_the_kernels_of_experts_and_of_wide_heads_compile_at_gemma_4s_shapes():
    launches, _ = launches_of(90, MODELS["gemma-4-26B-A4B"], most=16)
    wanted = MOE_KERNELS | {"map_elements", "attend"}
    last_of_each = {x.name: x for x in launches if x.name in wanted}
    assert last_of_each["attend"].kwargs["HEAD_DIM"] == 512
    assert names(check(list(last_of_each.values()), 90)) == wanted


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *product(["Qwen3-30B-A3B", "gemma-4-26B-A4B"], PROCESSORS),
        *product(["gemma-4-E4B", "gpt-oss-20b"], [80, 90, 100]),
        ("pythia-2.8b", 90),
    ],
)
def test_every_kernel_of_todays_models_compiles_and_all_of_them_in_the_warm_up(name, capability):
    sizes = [1, 2, 3, 16, 17, 63, 65, 129, 255, 385, 513, 1000, 2049, 4096]
    loras = 2 if name == "Qwen3-30B-A3B" else 0
    launches, warm_up = launches_of(capability, MODELS[name], most=4096, sizes=sizes, loras=loras)
    binaries = check(launches, capability)
    assert max(binary.launch for binary in binaries) < warm_up < len(launches)
    assert (names(binaries) > MOE_KERNELS) == ("num_experts" in MODELS[name])
    assert ("project_experts_down" in names(binaries)) == bool(loras)
    # The compiler orders this kernel's sums, so every batch has to get the same one.
    assert sum(binary.name == "choose_experts" for binary in binaries) <= 1


@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
def test_experts_and_wide_heads_compile_in_float32(capability):
    launches, _ = launches_of(capability, MODELS["gemma-4-26B-A4B"], torch.float32, most=512)
    chosen = [launch for launch in launches if launch.name in MOE_KERNELS | {"attend"}]
    assert names(compiled(chosen, (capability,))) > MOE_KERNELS


def test_heads_that_are_too_wide_for_a_gpus_shared_memory_are_refused():
    with pytest.raises(InvalidParameterError, match=r"dtype.*float32, heads of 512.*bfloat16"):
        launches_of(86, MODELS["gemma-4-26B-A4B"], torch.float32, most=16)
