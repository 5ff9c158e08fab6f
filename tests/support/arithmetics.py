"""The settings of a CPU's arithmetic, by the device kind that each has."""

DEFAULT_KIND = "cpu-float32-kernels1"
_SIXTEEN_BITS = {"compute_dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
NARROW = {
    "cpu-float32-kv16-kernels1": {"kv_cache_dtype": "bfloat16"},
    "cpu-bfloat16-kernels1": {"compute_dtype": "bfloat16"},
    "cpu-bfloat16-kv16-kernels1": _SIXTEEN_BITS,
    "cpu-float32-int8-kernels1": {"quantization": "int8"},
    "cpu-bfloat16-int8-kv16-kernels1": {"quantization": "int8", **_SIXTEEN_BITS},
    "cpu-float32-int4-kernels2": {"quantization": "int4"},
    "cpu-bfloat16-int4-kv16-kernels2": {"quantization": "int4", **_SIXTEEN_BITS},
}
ARITHMETICS = {DEFAULT_KIND: {}, **NARROW}
# Between them, these use every narrow kernel.
FASTEST = [kind for kind, options in NARROW.items() if _SIXTEEN_BITS.items() <= options.items()]
