"""The form in which a forward pass is recorded, so that running it takes no Python."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

EMBED, NORM, LINEAR, ROPE, CACHE, ATTEND, SELECT, BARRIER, LORA_DOWN = range(9)
POINTWISE, SOFTCAP, JOIN_HEADS = range(9, 12)
ROUTE, SORT, DISPATCH, COMBINE = range(12, 16)  # See routing.py.
GROUP_LORA_DOWN, GROUP, MEMBER = range(16, 19)  # See grouped.py.
CONVOLVE, GATES, DELTA = range(19, 22)  # See delta.py.
NARROW = 22  # It rounds or quantizes a linear layer's inputs.
SCORE, SOFTMAX = range(23, 25)  # See split_attention.py.
EXACT, ROUNDED, INTEGERS = range(3)  # An instruction's `arithmetic`. See matrices/.
NO_ACTIVATION, SILU, GELU_TANH, GELU, SIGMOID, CLAMPED_SWIGLU = range(6)

Instruction = Any  # One record of INSTRUCTION.
# A program is [instructions, 1 + max_loras]. Each row has one instruction, as the model alone has
# it and then as each adapter does.
Variants = Any

INSTRUCTION = np.dtype(
    [
        ("kind", np.int64),
        ("sampled", np.bool_),  # It runs on the sampled tokens only.
        # Addresses of float32 tensors, each with the distance between its rows.
        ("x", np.int64),
        ("x_stride", np.int64),
        ("inputs", np.int64),  # LINEAR: x, or what NARROW has made of it.
        ("inputs_stride", np.int64),
        ("arithmetic", np.int64),
        ("y", np.int64),  # A residual to add, or 0. CACHE: the values, beside the keys in x.
        ("y_stride", np.int64),
        ("times", np.int64),  # POINTWISE: a factor, or 0. COMBINE: the experts' weights.
        ("times_stride", np.int64),
        ("gates", np.int64),  # DELTA: the output of GATES.
        ("gates_stride", np.int64),
        ("out", np.int64),
        ("out_stride", np.int64),
        ("width", np.int64),  # The columns of out, or for CACHE those of x.
        ("depth", np.int64),  # LINEAR, EMBED: a panel's lines. Else one group's or head's width.
        ("weights", np.int64),  # Panels, gains or RoPE's table.
        # The rest of a `packing.Packed`.
        ("weight_type", np.int64),
        ("plane_bytes", np.int64),
        ("bases", np.int64),
        ("rare", np.int64),
        ("weight_bits", np.int64),  # With INTEGERS, in place of those four.
        ("bias", np.int64),  # Or 0. EMBED: the table of positions. ATTEND: the sinks.
        ("activation", np.int64),
        ("gated", np.bool_),
        ("scalar", np.float32),  # A scale, NORM's epsilon or CLAMPED_SWIGLU's alpha.
        ("limit", np.float32),  # Of SOFTCAP and CLAMPED_SWIGLU.
        ("one_factor", np.bool_),  # POINTWISE: `times` has one column for all.
        ("one_gain", np.bool_),  # Likewise for `weights`.
        ("interleaved", np.bool_),  # ROPE
        ("rotated", np.int64),  # ROPE: how many of a head's columns turn.
        ("first_id", np.int64),  # EMBED: this shard's tokens.
        ("stop_id", np.int64),
        ("keys", np.int64),  # One layer's cache; see kv_cache.py. Or its states; see delta.py.
        ("values", np.int64),
        ("paired_cache", np.bool_),  # They are bfloat16.
        ("scores", np.int64),  # See split_attention.py.
        ("scores_stride", np.int64),
        ("kv_heads", np.int64),
        # [kv_heads + 1] where each one's query heads start. DELTA: each value head's key head.
        ("first_heads", np.int64),
        ("window", np.int64),  # CONVOLVE: its taps.
        ("in_window_pool", np.bool_),  # The cache's blocks are those of `window_tables`.
        ("value_dim", np.int64),  # The width of a head of values, or for JOIN_HEADS of y.
        ("members", np.int64),  # How many experts or heads there are.
        ("top_k", np.int64),
        ("ids", np.int64),  # [tokens, top_k] int32: the experts that ROUTE has chosen.
        ("sorting", np.int64),  # Or 0. See `routing.Sorting`.
        ("groups", np.int64),  # The rest of ROUTE's `models.ops.ExpertRouter`.
        ("top_groups", np.int64),
        ("renormalizes", np.bool_),
        ("low", np.int64),  # What LORA_DOWN writes, and its linear layer then reads.
        ("low_stride", np.int64),
        ("lora_rank", np.int64),  # Or 0. See lora.py for it and the next three.
        ("lora_down", np.int64),
        ("lora_up", np.int64),
        ("lora_bands", np.int64),
    ],
    align=True,
)


class CpuInputs(NamedTuple):
    """The fields of a FlatBatch, and what the kernels need beside them in one step."""

    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    slots: NDArray[np.int32]
    sampled: NDArray[np.int32]
    block_tables: NDArray[np.int32]
    window_tables: NDArray[np.int32]
    states: NDArray[np.int32]
    has_adapters: bool
    adapters: NDArray[np.int32]  # Each token's slot.
    sampled_adapters: NDArray[np.int32]
    spans: NDArray[np.int64]  # Where each of attention's runs of tokens starts, then the end.
    runs: NDArray[np.int64]  # Likewise for each row's tokens, if they have states.
    scratch: NDArray[np.float32]  # [threads, floats]
    arrivals: NDArray[np.int64]  # See `sync.barrier`.
    rank: int
