"""Rotary position embeddings and their scalings."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.models.config import ModelConfig

Frequencies = NDArray[np.float64]

_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL)
# The other keys that each kind of RoPE reads. They are those that transformers reads.
_KEYS = {
    "default": (),
    "dynamic": ("factor",),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "mscale",
        "mscale_all_dim",
        "truncate",
    ),
}


@dataclass(frozen=True)
class Rope:
    """With n frequencies, it rotates the pairs (i, i + n) among each head's first 2n columns."""

    frequencies: tuple[float, ...]
    amplitude: float
    max_positions: int
    head_dim: int  # Any columns past the first 2n pass through.
    interleaved: bool = False  # The pairs are (2i, 2i + 1). Only latent attention has that.
    # LongRoPE: a pool whose max_model_len is above `short_positions` has other frequencies.
    short_positions: int | None = None
    long_frequencies: tuple[float, ...] = ()

    def table(self, max_model_len: int) -> NDArray[np.float32]:
        """[positions, 2, n]: cosines, then sines."""
        is_long = max_model_len > (self.short_positions or max_model_len)
        frequencies = np.array(self.long_frequencies if is_long else self.frequencies, np.float32)
        # Models are trained on angles that were rounded to float32.
        angles = np.outer(np.arange(max_model_len, dtype=np.float32), frequencies)
        wide = angles.astype(np.float64)
        return np.asarray(np.stack([np.cos(wide), np.sin(wide)], 1) * self.amplitude, np.float32)


def _rope_options(config: ModelConfig, max_positions: int) -> ModelConfig:
    """The options of RoPE, from wherever any version of transformers has put them."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(name) or {}
    # Nested options are for each kind of layer, which these architectures do not tell apart.
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise config.unsupported(name)
    original = config.get(_ORIGINAL) or given.get(_ORIGINAL) or max_positions
    options = {
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "rope_type": given.get("type", "default"),
        **given,
        _ORIGINAL: original,
    }
    if options["rope_type"] == "yarn" and given.get("factor") is None:
        options["factor"] = max_positions / ModelConfig(options).size(_ORIGINAL)
    return ModelConfig(options)


def _warn_of_unused(config: ModelConfig, options: ModelConfig) -> None:
    kind = options.get("rope_type")
    for name in sorted(options.values.keys() - {*_COMMON_KEYS, *_KEYS[kind]}):
        if options.get(name) is not None:
            options.warn(name, f"is not applied: {kind} RoPE has no such key in transformers")
    config.warnings += options.warnings
    if config.get("rope_theta") not in (None, options.get("rope_theta")):
        config.warn("rope_theta", "is not applied, since its RoPE options have their own")
    # A rope_scaling that is added to a newer config hides that config's rope_theta too.
    newer = config.get("rope_parameters")
    if newer and config.get("rope_scaling") and config.get("rope_scaling") != newer:
        config.warn("rope_parameters", "is not applied, since rope_scaling replaces all of it")


def read_rope(config: ModelConfig, head_dim: int, max_positions: int) -> Rope:
    """Raises InvalidParameterError for a kind of RoPE that is not implemented."""
    options = _rope_options(config, max_positions)
    options.require("partial_rotary_factor", 1)
    options.require("mrope_section")
    config.require("rope_interleaved", False)
    if head_dim % 2:
        raise ModelConfig({"head_dim": head_dim}).unsupported("head_dim")
    theta = options.number("rope_theta", 10_000)
    frequencies = np.array([theta ** (-index / head_dim) for index in range(0, head_dim, 2)])
    scaling = options.choose(
        "rope_type",
        "default",
        # Dynamic scaling starts only past max_position_embeddings, and no request may go there:
        # its frequencies follow the length so far, so the bits would follow the chunking.
        {"default": _plain, "dynamic": _plain, "linear": _linear, "llama3": _llama3, "yarn": _yarn},
    )
    frequencies, amplitude = scaling(options, frequencies)
    _warn_of_unused(config, options)
    if scaling in (_linear, _yarn):  # Their configs often keep the length from before the scaling.
        unscaled = max_positions if scaling is _linear else options.size(_ORIGINAL)
        max_positions = max(max_positions, int(unscaled * options.number("factor")))
    return Rope(tuple(frequencies.tolist()), amplitude, max_positions, head_dim)


def _plain(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies / options.number("factor"), 1.0


def _llama3(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    turns = frequencies * options.size(_ORIGINAL) / math.tau
    low = options.number("low_freq_factor")
    high = options.number("high_freq_factor")
    if high < low:
        raise options.unsupported("high_freq_factor")
    return _blend(frequencies, options.number("factor"), 1 - (turns - low) / (high - low)), 1.0


def _yarn(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    factor = options.number("factor")
    pairs = len(frequencies)
    original = options.size(_ORIGINAL)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), options.number("rope_theta", 10_000))

    low = pair_that_makes(options.number("beta_fast") if options.get("beta_fast") else 32)
    high = pair_that_makes(options.number("beta_slow") if options.get("beta_slow") else 1)
    truncates = options.get("truncate", True)
    if truncates is None:  # transformers reads a null as false here, and as the default elsewhere.
        raise options.unsupported("truncate")
    if truncates:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * pairs - 1)
    slowed = (np.arange(pairs) - low) / (high - low or 0.001)
    return _blend(frequencies, factor, slowed), _yarn_amplitude(options, factor)


def _yarn_amplitude(options: ModelConfig, factor: float) -> float:
    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    default = amplitude(1)
    if options.get("mscale") and options.get("mscale_all_dim"):
        default = amplitude(options.number("mscale")) / amplitude(options.number("mscale_all_dim"))
    elif options.get("mscale"):
        options.warn("mscale", "is not applied without mscale_all_dim, as in transformers")
    elif options.get("mscale_all_dim"):
        options.warn("mscale_all_dim", "is not applied without mscale, as in transformers")
    return options.number("attention_factor", default)


def _blend(frequencies: Frequencies, factor: float, slowed: Frequencies) -> Frequencies:
    """Divide each frequency by `factor` where `slowed` is 1, keep it where 0, and mix between."""
    slowed = slowed.clip(0, 1)
    return frequencies * (1 - slowed + slowed / factor)
