"""Rotary position embeddings and their scalings."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.models.config import ModelConfig

Frequencies = NDArray[np.float64]

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """Rotates the pairs (i, i + head_dim / 2) of each head."""

    frequencies: tuple[float, ...]
    amplitude: float
    max_positions: int

    def table(self, positions: int) -> NDArray[np.float32]:
        """[positions, 2, head_dim / 2]: cosines, then sines."""
        # Models are trained on angles that were rounded to float32.
        angles = np.outer(
            np.arange(positions, dtype=np.float32), np.array(self.frequencies, np.float32)
        )
        wide = angles.astype(np.float64)
        return np.asarray(np.stack([np.cos(wide), np.sin(wide)], 1) * self.amplitude, np.float32)


def _rope_options(config: ModelConfig, max_positions: int) -> ModelConfig:
    """The options of RoPE, from wherever any version of transformers has put them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise config.unsupported(
            "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        )
    original = config.get(_ORIGINAL) or given.get(_ORIGINAL) or max_positions
    return ModelConfig(
        {
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "rope_type": given.get("type", "default"),
            **given,
            _ORIGINAL: original,
        }
    )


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
    if scaling in (_linear, _yarn):  # Their configs often keep the length from before the scaling.
        unscaled = max_positions if scaling is _linear else options.size(_ORIGINAL)
        max_positions = max(max_positions, int(unscaled * options.number("factor")))
    return Rope(tuple(frequencies.tolist()), amplitude, max_positions)


def _plain(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    return frequencies / options.number("factor"), 1.0


def _llama3(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    turns = frequencies * options.size(_ORIGINAL) / math.tau
    low = options.number("low_freq_factor")
    high = options.number("high_freq_factor")
    return _blend(frequencies, options.number("factor"), 1 - (turns - low) / (high - low)), 1.0


def _yarn(options: ModelConfig, frequencies: Frequencies) -> tuple[Frequencies, float]:
    options.require("mscale")
    options.require("mscale_all_dim")
    options.require("truncate", True)
    factor = options.number("factor")
    pairs = len(frequencies)
    original = options.size(_ORIGINAL)

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(original / (turns * math.tau), options.number("rope_theta", 10_000))

    low = max(math.floor(pair_that_makes(options.number("beta_fast", 32))), 0)
    high = min(math.ceil(pair_that_makes(options.number("beta_slow", 1))), 2 * pairs - 1)
    slowed = (np.arange(pairs) - low) / (high - low or 0.001)
    amplitude = options.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return _blend(frequencies, factor, slowed), amplitude


def _blend(frequencies: Frequencies, factor: float, slowed: Frequencies) -> Frequencies:
    """Divide each frequency by `factor` where `slowed` is 1, keep it where 0, and mix between."""
    slowed = slowed.clip(0, 1)
    return frequencies * (1 - slowed + slowed / factor)
