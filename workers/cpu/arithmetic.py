"""What the options `compute_dtype`, `quantization` and `kv_cache_dtype` make of the kernels."""

from typing import NamedTuple

from samplepool._integers import ceil_div, round_up
from samplepool.workers.cpu.kernels.instructions import EXACT, INTEGERS, ROUNDED
from samplepool.workers.cpu.kernels.matrices.bfloat16 import ROUNDED_PER_WORD
from samplepool.workers.cpu.kernels.matrices.features import AVX512_BF16
from samplepool.workers.cpu.kernels.matrices.formats import PANEL
from samplepool.workers.cpu.kernels.matrices.integer_format import GROUP, GROUP_WORDS
from samplepool.workers.messages import ShardSpec

# By quantization. Raise a number with any change to its bits. Tests pin them to each kind's name.
_VERSIONS = {None: "kernels1", "int8": "kernels1", "int4": "kernels2"}
_WEIGHT_BITS = {"int8": 8, "int4": 4}


class Product(NamedTuple):
    """How a matrix is multiplied."""

    arithmetic: int = EXACT
    weight_bits: int = 0  # With INTEGERS.

    def input_words(self, depth: int) -> int:
        """The width of a row of narrowed inputs."""
        if self.arithmetic == INTEGERS:
            return ceil_div(depth, GROUP) * GROUP_WORDS
        return round_up(depth, PANEL) // ROUNDED_PER_WORD


EXACT_PRODUCT = Product()


def layer_product(spec: ShardSpec, is_sensitive: bool = False) -> Product:
    if spec.quantization:
        return Product(INTEGERS, 8 if is_sensitive else _WEIGHT_BITS[spec.quantization])
    return Product(ROUNDED if spec.compute_dtype == "bfloat16" else EXACT)


def table_product(spec: ShardSpec) -> Product:
    """That of the embedding and the output layer. Their errors go straight into the logits."""
    return layer_product(spec, is_sensitive=True)


def attention_arithmetic(spec: ShardSpec) -> int:
    return ROUNDED if spec.compute_dtype == spec.kv_cache_dtype == "bfloat16" else EXACT


def cache_itemsize(spec: ShardSpec) -> int:
    return 2 if spec.kv_cache_dtype == "bfloat16" else 4


def device_kind(spec: ShardSpec) -> str:
    floats = "bfloat16" if spec.compute_dtype == "bfloat16" else "float32"
    cache = "kv16" if spec.kv_cache_dtype == "bfloat16" else None
    version = _VERSIONS[spec.quantization]
    return "-".join(filter(None, ["cpu", floats, spec.quantization, cache, version]))


def speed_advice(spec: ShardSpec) -> str:
    """Which options are the fastest on this CPU."""
    options = "kv_cache_dtype=bfloat16"
    if AVX512_BF16:
        options = f"compute_dtype=bfloat16 and {options}"
    advice = f"The kernels are {device_kind(spec)}. This CPU is fastest with {options}."
    if spec.compute_dtype == "bfloat16" and not AVX512_BF16:
        advice += " It has no bfloat16 instructions, so compute_dtype gains nothing."
    if not spec.quantization:
        advice += " Adding quantization=int8 or int4 is faster still."
    return f"{advice} Each option changes the tokens."
