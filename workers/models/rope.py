"""Rotary position embeddings and their scalings."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.models.config import ModelConfig

Frequencies = NDArray[np.float64]

_TABLE_ROWS = 1024  # At a time. In one piece, Gemma 4's table would pass through 3 GB of float64.
_ORIGINAL = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL)
# The other keys that each kind of RoPE reads. They are those that transformers reads.
_KEYS = {
    "default": (),
    "dynamic": ("factor",),
    "linear": ("factor",),
    "proportional": ("factor",),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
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
        positions = np.arange(max_model_len, dtype=np.float32)
        table = np.empty((max_model_len, 2, len(frequencies)), np.float32)
        for start in range(0, max_model_len, _TABLE_ROWS):
            rows = slice(start, start + _TABLE_ROWS)
            # Models are trained on angles that were rounded to float32.
            angles = np.outer(positions[rows], frequencies).astype(np.float64)
            table[rows, 0] = np.cos(angles) * self.amplitude
            table[rows, 1] = np.sin(angles) * self.amplitude
        return table


def rope_options(config: ModelConfig, max_positions: int) -> ModelConfig:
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
    if options["rope_type"] in ("yarn", "longrope") and given.get("factor") is None:
        options["factor"] = max_positions / ModelConfig(options).size(_ORIGINAL)
    return ModelConfig(options)


def _warn_of_unused(config: ModelConfig, options: ModelConfig, also: Collection[str]) -> None:
    kind = options.get("rope_type")
    for name in sorted(options.values.keys() - {*_COMMON_KEYS, *_KEYS[kind], *also}):
        if options.get(name) is not None:
            options.warn(name, f"is not applied: {kind} RoPE has no such key in transformers")
    config.warnings += options.warnings
    if config.values.get("rope_theta") not in (None, options.get("rope_theta")):
        config.warn("rope_theta", "is not applied, since its RoPE options have their own")
    # A rope_scaling that is added to a newer config hides that config's rope_theta too.
    newer = config.get("rope_parameters")
    if newer and config.get("rope_scaling") and config.get("rope_scaling") != newer:
        config.warn("rope_parameters", "is not applied, since rope_scaling replaces all of it")


def read_rope(
    config: ModelConfig, head_dim: int, max_positions: int, also: Collection[str] = ()
) -> Rope:
    """Raises InvalidParameterError for a kind of RoPE that is not implemented.

    `also` names the keys and the kinds that only some families have in transformers.
    """
    options = rope_options(config, max_positions)
    for name in {"partial_rotary_factor", "mrope_section"}.difference(also):
        options.require(name, 1)
    config.require("rope_interleaved", False)
    # Dynamic scaling starts only past max_position_embeddings, and no request may go there:
    # its frequencies follow the length so far, so the bits would follow the chunking.
    scalings = {"default": _plain, "dynamic": _plain, "linear": _linear}
    scalings |= {"llama3": _llama3, "yarn": _yarn}
    rare = {"proportional": _proportional, "longrope": _longrope}
    scalings |= {kind: scaling for kind, scaling in rare.items() if kind in also}
    scaling = options.choose("rope_type", "default", scalings)

    share = options.number("partial_rotary_factor", 1)
    rotated = head_dim if scaling is _proportional else int(head_dim * share)
    if share > 1 or not rotated or (rotated % 2 and share < 1):
        raise options.unsupported("partial_rotary_factor")
    if rotated % 2:
        raise ModelConfig({"head_dim": head_dim}).unsupported("head_dim")
    theta = options.number("rope_theta", 10_000)
    unscaled = np.array([theta ** (-index / rotated) for index in range(0, rotated, 2)])
    frequencies, amplitude = scaling(options, unscaled)
    _warn_of_unused(config, options, also)
    if scaling in (_linear, _yarn):  # Their configs often keep the length from before the scaling.
        before = max_positions if scaling is _linear else options.size(_ORIGINAL)
        max_positions = max(max_positions, int(before * options.number("factor")))
    rope = Rope(tuple(frequencies.tolist()), amplitude, max_positions, head_dim)
    if scaling is not _longrope or options.get("long_factor") == options.get("short_factor"):
        return rope
    long = unscaled / _factors(options, "long_factor", len(unscaled))
    short_positions = options.size(_ORIGINAL)
    return replace(rope, short_positions=short_positions, long_frequencies=tuple(long.tolist()))


def _plain(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies / options.number("factor"), 1.0


def _proportional(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    """Only the first pairs turn, as fast as they would if all did."""
    turning = int(options.number("partial_rotary_factor", 1) * len(frequencies))
    slowed = frequencies / options.number("factor", 1)
    return np.where(np.arange(len(frequencies)) < turning, slowed, 0), 1.0


def _longrope(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    factor = max(options.number("factor"), 1)
    amplitude = math.sqrt(1 + math.log(factor, options.size(_ORIGINAL, least=2)))
    short = frequencies / _factors(options, "short_factor", len(frequencies))
    return short, options.number("attention_factor", amplitude)


def _factors(options: ModelConfig, name: str, pairs: int) -> Frequencies:
    factors = options.get(name)
    if not isinstance(factors, list) or len(factors) != pairs:
        raise InvalidParameterError("model", f"config {name} should list {pairs} numbers")
    return np.array([ModelConfig({name: factor}).number(name) for factor in factors])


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
