"""Read a config's `quantization_config`, refusing by name what we do not implement.

It tells which schemes a checkpoint may use. The tensors tell which layer uses which, if any, so the
config's lists of layers to quantize or to leave alone are not read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig

CodeType = Literal["fp8", "fp4", "int8", "int4"]  # The floats are E4M3 and E2M1.
Block = tuple[int | None, int | None]

MXFP4_GROUP = 32
_KEY = "quantization_config"
_PER_TENSOR: Block = (None, None)


@dataclass(frozen=True)
class Scheme:
    """A weight is (its code - a zero point) * a scale."""

    code_type: CodeType
    block: Block  # The outputs and the inputs that share a scale and a zero point. None is all.
    has_zero_points: bool = False
    in_words: bool = False  # The codes are packed into 32-bit words.


def read_quantization(config: ModelConfig) -> tuple[Scheme, ...]:
    """The schemes of the model's quantized layers. A model that is not quantized has none.

    Raises InvalidParameterError for an option that is not implemented. It adds a warning to the
    config if that asks for quantized activations.
    """
    text_config = config.get("text_config")
    values = config.get(_KEY)
    if values is None and isinstance(text_config, Mapping):
        values = text_config.get(_KEY)
    if values is None:
        return ()
    options = _Options(_KEY, values, activations=[])
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "mxfp4": _mxfp4}
    schemes = readers[options.choose("quant_method", None, *readers)](options)
    options.refuse_unread()
    if options.activations:
        config.warnings.append(
            f"The config's {options.activations[0]} is not applied: activations and the KV "
            "cache are float32, unless the pool's own options say otherwise."
        )
    return tuple(dict.fromkeys(schemes))


class _Options:
    """One JSON object at `path`. It knows which of its keys have been read."""

    def __init__(self, path: str, values: Any, activations: list[str]) -> None:
        if not isinstance(values, Mapping):
            raise _unsupported(path, values)
        self.values = values
        self.activations = activations  # The paths of the options that quantize activations.
        self._path = path
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def choose(self, name: str, default: Any, *allowed: object) -> Any:
        value = self.get(name, default)
        if value not in allowed:
            raise self.unsupported(name)
        return value

    def block(self, name: str) -> Block:
        value = self.get(name)
        if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_count, value))):
            raise self.unsupported(name)
        return value[0], value[1]

    def inner(self, name: str) -> "_Options":
        return _Options(f"{self._path}.{name}", self.get(name), self.activations)

    def skip(self, *names: str) -> None:
        """These change no weight's value."""
        self._read.update(names)

    def note_activations(self, *names: str) -> None:
        self.activations += [f"{self._path}.{name}" for name in names if self.get(name)]

    def refuse_unread(self) -> None:
        for name, value in self.values.items():
            if name not in self._read and value not in (None, {}, []):
                raise self.unsupported(name)

    def unsupported(self, name: str) -> InvalidParameterError:
        return _unsupported(f"{self._path}.{name}", self.values.get(name))


def _unsupported(path: str, value: object) -> InvalidParameterError:
    return InvalidParameterError("model", f"config {path}={repr(value)[:100]} is not supported")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _mxfp4(options: _Options) -> list[Scheme]:
    options.skip("modules_to_not_convert", "dequantize")
    return [Scheme("fp4", (1, MXFP4_GROUP))]


def _fp8(options: _Options) -> list[Scheme]:
    options.skip("modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize")
    options.skip("weight_per_tensor", "act_per_tensor")
    options.choose("fmt", "e4m3", "e4m3")
    options.choose("expert_dtype", "fp8", "fp8")
    options.choose("scale_fmt", "float", "float", "ue8m0")
    options.choose("activation_scheme", "dynamic", "dynamic", "static")
    options.note_activations("activation_scheme", "kv_cache_scheme")
    if options.get("weight_block_size") is not None:
        return [Scheme("fp8", options.block("weight_block_size"))]
    # Without a block size, vLLM takes one scale for a tensor, and transformers these blocks.
    return [Scheme("fp8", _PER_TENSOR), Scheme("fp8", (128, 128))]


def _compressed_tensors(options: _Options) -> list[Scheme]:
    options.skip("ignore", "version", "global_compression_ratio")
    options.choose("quantization_status", "compressed", "compressed", "frozen")
    options.note_activations("kv_cache_scheme")
    if options.get("sparsity_config"):  # In the dense format, a pruned weight is a stored zero.
        options.inner("sparsity_config").choose("format", None, "dense")
    groups = options.inner("config_groups")
    schemes = []
    for group in map(groups.inner, groups.values):
        group.skip("targets", "format")
        group.note_activations("input_activations", "output_activations")
        if group.get("weights") is not None:
            formats = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
            stored_as = (group if group.get("format") else options).choose("format", None, *formats)
            schemes.append(_weights_scheme(group.inner("weights"), stored_as == "pack-quantized"))
        group.refuse_unread()
    if not schemes:
        raise options.unsupported("config_groups")
    options.skip("format")
    return schemes


def _weights_scheme(weights: _Options, in_words: bool) -> Scheme:
    weights.skip("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
    weights.choose("dynamic", False, False)
    # These orders only steer the calibration. With "group", a group's inputs are not neighbours.
    weights.choose("actorder", False, False, "weight", "static")
    code_type: CodeType
    if weights.choose("type", "int", "int", "int" if in_words else "float") == "float":
        weights.choose("num_bits", 8, 8)
        symmetric = weights.choose("symmetric", True, True)
        code_type = "fp8"
    else:
        bits = weights.choose("num_bits", 8, 4, 8)
        symmetric = weights.choose("symmetric", True, True, False)
        code_type = "int4" if bits == 4 and in_words else "int8"  # Otherwise a code has a byte.
    block = _weights_block(weights)
    weights.refuse_unread()
    return Scheme(code_type, block, has_zero_points=not symmetric, in_words=in_words)


def _weights_block(weights: _Options) -> Block:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.choose("strategy", implied, "tensor", "channel", "group", "block")
    if strategy == "block":
        return weights.block("block_structure")
    if strategy == "group":
        if not _is_count(size):
            raise weights.unsupported("group_size")
        return 1, size
    return (1, None) if strategy == "channel" else _PER_TENSOR
