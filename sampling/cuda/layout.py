"""Where things lie in the device's memory, and how much of it one program takes on.

table    What the host uploads: a row count, a RECORD for each row, and then new tokens.
scratch  A row's working memory on the device: its STATE, tile summaries and patches.
tile     Consecutive ids that share one summary, such as their largest logit.
patch    A logit after bias and penalties. Kernels read it in place of the model's.
report   The totals and listed tokens behind a row's logprobs or sampling mask.
"""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samplepool._integers import ceil_div, round_up
from samplepool.sampling.settings import SETTINGS

# What the host tells the kernels about a row of logits. It starts with the row's SETTINGS.
RECORD = np.dtype(
    [
        *((name, SETTINGS[name]) for name in SETTINGS.names or ()),
        ("address", np.int64),  # Of its logits.
        ("mask_address", np.int64),  # 0 if it has no mask.
        ("first_mask_address", np.int64),  # The same before adaptive.py gave it a mask of its own.
        ("source", np.int32),  # In a report, the row of the draw. In a draw, the row itself.
        ("limit", np.int32),  # How many of the slice's ids count.
        ("position", np.uint32),
        ("forced_token", np.int32),
        ("slot", np.int32),
        ("new_tokens", np.int32),  # The word of the table at which its arrivals and drafts start.
        ("arrivals", np.int32),  # Tokens that the slot has yet to count.
        ("proposed", np.int32),  # On a slot's first row: the drafts that its list may lack.
        ("drafts", np.int32),  # On its other rows: the drafts of all of them.
        ("depth", np.int32),  # The drafts before this row.
        ("named", np.int32),  # How many ids it has in `logprob_token_ids`.
        ("patched", np.bool_),  # It has a bias or penalties.
        ("replaced", np.bool_),  # Processors gave it other logits, which lie in its patches.
        ("failed", np.bool_),
        ("forced", np.bool_),  # It draws nothing, and gets `forced_token`.
        ("searched", np.bool_),  # search.py finds its cutoff.
        ("survivors_only", np.bool_),  # The report is of the tokens that the draw kept.
    ],
    align=True,
)
HEADER_BYTES = 16

# What kernels leave for each other, at the start of a row's scratch.
STATE = np.dtype(
    [
        ("top_k_end", np.int64),  # The cutoffs that the searches found.
        ("top_p_end", np.int64),
        ("measured", np.int64),  # The cutoff of the tokens that top-p takes its share of.
        ("floor", np.int64),  # A search has narrowed to the keys from `floor` to `high`.
        ("high", np.int64),
        ("target", np.int64),  # The count or mass that it still has to reach among them.
        ("searching", np.int32),
        ("listed", np.int32),  # How many tiles its next round reads.
        ("noise_left", np.uint32),  # The two words of `noise.stream_key`.
        ("noise_right", np.uint32),
        ("spread_scale", np.float32),  # Turns a gap to the peak into the steps of top-n-sigma.
        ("center", np.float32),  # Typical-p's band. The radius is a float's bits.
        ("radius", np.int32),
    ]
)
# An entry of a slot's list of tokens has three words: the token's index in the slice, twice its
# count in the output plus 1 if the prompt has it, and its bias.
ENTRY_WORDS = 3
BINS = 256
SUMS = 3  # How many sums an adaptive filter takes.

# The columns of a report. A shard's totals and counts are over its own slice.
PEAK = 0  # The peak's key.
CHOSEN = 1  # The key of the token that is reported on.
MASS = 2  # The mass of the tokens that count.
RANK = 3  # How many of them are at least as likely as the chosen one.
LAST_RANK = 4  # The same for the last listed token.
SIZE = 5  # How many tokens count.
FOUND = 6  # How many keys follow.
LISTED = 7  # From here on, the likeliest tokens' keys in any order.

GROUP = 64  # The ids whose mask bits share one int64. No tile is smaller.
_MOST_TILES = 2048
_REGISTER_TILES = 64
_REGISTER_LOGITS = 8192


@dataclass(frozen=True)
class Tuning:
    """How work is dealt out to programs. No result depends on it."""

    rows: int = 1  # The most for one program. The interpreter is faster with many.
    stride: int = 4096  # About how many logits of a row a program reads at a time.
    programs: int = 1024  # About how many share a launch whose work depends on the data.
    scan_warps: int = 4
    row_warps: int = 8  # Of a program that has a whole row to itself.


class SamplerLayout(NamedTuple):
    """The kernels' one compile-time argument. On a GPU no batch changes it.

    It is a tuple because Triton turns such arguments into JSON for any hook on compilation.
    """

    first_id: int
    width: int
    dtype: str
    vector: int  # Logits in 16 bytes.
    run: int  # Logits that four threads read together.
    readable: int  # The width, rounded up to whole vectors.
    rows: int  # How many one program takes.
    tile: int  # Ids that share a summary.
    tiles: int  # A power of two.
    register_tiles: int  # Tiles that fit in one program's registers.
    sweep_tiles: int  # Tiles that a program reads at a time in a pass that only adds up.
    visit_tiles: int  # The same in a pass that needs more registers for each logit.
    # Where each part of a row's scratch starts, in 32-bit words.
    maxima: int  # Each tile's largest logit.
    score_bounds: int  # A bound on each tile's best score plus noise.
    weights: int  # Each tile's approximate mass.
    listed: int  # The numbers of the tiles to visit.
    last_round: int  # For each tile, the last round of a search that found a key in it.
    touched: int  # A bit for each id that has a patch.
    patches: int
    scratch_words: int  # The size of the whole.
    # Triton's cache cannot see these formats, so a change to them has to change this argument.
    formats: int = zlib.crc32(f"{RECORD}{STATE}".encode())

    @classmethod
    def of(cls, span: range, dtype: str, rows: int, stride: int) -> "SamplerLayout":
        width = len(span)
        padded = max(power_of_two(width), GROUP)
        tile = max(padded // _MOST_TILES, GROUP)
        tiles = padded // tile
        vector = 4 if dtype == "float32" else 8

        def tiles_in(logits: int) -> int:
            return min(max(logits // tile, 1), tiles)

        # Each part starts on a multiple of 32 words.
        per_tile = round_up(tiles, 32)
        maxima = round_up(STATE.itemsize // 4, 32)
        touched = maxima + 5 * per_tile
        patches = touched + round_up(ceil_div(width, 32), 32)
        return cls(
            first_id=span.start,
            width=width,
            dtype=dtype,
            vector=vector,
            run=4 * vector,
            readable=round_up(width, vector),
            rows=rows,
            tile=tile,
            tiles=tiles,
            register_tiles=tiles_in(min(_REGISTER_TILES * tile, _REGISTER_LOGITS)),
            sweep_tiles=tiles_in(stride),
            visit_tiles=tiles_in(stride // 2),
            maxima=maxima,
            score_bounds=maxima + per_tile,
            weights=maxima + 2 * per_tile,
            listed=maxima + 3 * per_tile,
            last_round=maxima + 4 * per_tile,
            touched=touched,
            patches=patches,
            scratch_words=patches + round_up(width + GROUP, 32),
        )

    @property
    def blocks(self) -> int:
        """How many programs scan a row."""
        return max(ceil_div(self.width, self.sweep_tiles * self.tile), 1)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
