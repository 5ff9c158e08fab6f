"""The instructions that the kernels are compiled with. None of them changes a bit."""

from numba.core.registry import cpu_target

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")

AVX2 = "+avx2" in _FEATURES
AVX512 = "+avx512bw" in _FEATURES
AVX512_BF16 = "+avx512bf16" in _FEATURES
AVX512_VNNI = "+avx512vnni" in _FEATURES
VNNI = AVX512_VNNI or "+avxvnni" in _FEATURES
IS_AMD = "+sse4a" in _FEATURES  # No other maker's CPUs have it.
