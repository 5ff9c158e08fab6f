"""Where things lie in the device's memory, and how much of it one program takes on."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samplepool.sampling.settings import SETTINGS

# What the host says of a row. A table is a row count, its lines, and then new tokens.
LINE = np.dtype(
    [
        *((name, SETTINGS[name]) for name in SETTINGS.names or ()),
        ("address", np.int64),  # Of its logits.
        ("mask_address", np.int64),  # Or 0.
        ("source", np.int32),  # The row of the draw that it reports on; in a draw, itself.
        ("limit", np.int32),  # How many of the slice's ids count.
        ("position", np.uint32),
        ("slot", np.int32),
        ("news", np.int32),  # Where in the table its arrivals and then its drafts are, in words.
        ("arrivals", np.int32),  # Tokens that the slot has yet to count.
        ("proposed", np.int32),  # On a slot's first row: the drafts of all its rows.
        ("depth", np.int32),  # The drafts before this row.
        ("patched", np.bool_),  # It has a bias or penalties.
        ("replaced", np.bool_),  # Processors gave it other logits, which lie in its patches.
        ("failed", np.bool_),
        ("searched", np.bool_),  # search.py finds its cutoff.
        ("survivors_only", np.bool_),  # The report is of the tokens that the draw kept.
    ],
    align=True,
)
HEADER_BYTES = 16

# What kernels leave for each other, at the start of a row's room.
STATE = np.dtype(
    [
        *((name, np.int64) for name in ("top_k_end", "top_p_end", "measured", "floor", "high")),
        ("target", np.int64),
        ("searching", np.int32),
        ("listed", np.int32),
        ("noise_left", np.uint32),
        ("noise_right", np.uint32),
    ]
)
ENTRY_WORDS = 3  # Of a slot's list: an index, twice its count plus 1 if in the prompt, and a bias.
BINS = 256
# A line of a report: two keys, four totals, and then the `FOUND` likeliest keys in any order.
PEAK, CHOSEN, MASS, RANK, LAST_RANK, SIZE, FOUND, LISTED = range(8)

GROUP = 64  # Ids whose bits share a word. It is also the least tile.
_MOST_TILES = 2048
_FEW_TILES, _FEW_LOGITS = 64, 8192


@dataclass(frozen=True)
class Tuning:
    """How work is dealt out to programs. No result depends on it."""

    rows: int = 1  # The most of one program. The interpreter, slow to step, wants many.
    stride: int = 4096  # About how many logits of a row a program reads at a time.
    programs: int = 1024  # About how many share a launch whose work depends on the data.
    scan_warps: int = 4
    row_warps: int = 8  # Of a program that has a whole row to itself.


class Layout(NamedTuple):
    """The kernels' one compile-time argument. On a GPU no batch changes it.

    It is a tuple because Triton turns such arguments into JSON for any hook on compilation.
    """

    first_id: int
    width: int
    dtype: str
    vector: int  # Logits in 16 bytes.
    run: int  # Logits that four threads read together.
    readable: int  # The width, rounded up to whole vectors.
    rows: int  # Of one program.
    tile: int  # Ids that share a summary.
    tiles: int  # A power of two.
    few: int  # Tiles that fit in one program's registers.
    # Tiles that a program reads at a time: in passes that add up, and in those that do more.
    swept: int
    raced: int
    # The parts of a row's room, in words.
    maxima: int
    luck: int
    weights: int
    listed: int
    alive: int
    touched: int
    patches: int
    room: int
    formats: int = zlib.crc32(f"{LINE}{STATE}".encode())  # Keeps Triton's cache from going stale.

    @classmethod
    def of(cls, span: range, dtype: str, rows: int, stride: int) -> "Layout":
        padded = max(power_of_two(len(span)), GROUP)
        tile = max(padded // _MOST_TILES, GROUP)
        tiles, vector = padded // tile, 4 if dtype == "float32" else 8
        reads = min(_FEW_TILES * tile, _FEW_LOGITS), stride, stride // 2
        blocks = (min(max(size // tile, 1), tiles) for size in reads)
        sizes = [STATE.itemsize // 4, *[tiles] * 5, -(-len(span) // 32), len(span) + GROUP]
        offsets = np.cumsum([-(-size // 32) * 32 for size in sizes]).tolist()
        reading = dtype, vector, 4 * vector, -(-len(span) // vector) * vector
        return cls(span.start, len(span), *reading, rows, tile, tiles, *blocks, *offsets)

    @property
    def blocks(self) -> int:
        """How many programs scan a row."""
        return max(-(-self.width // (self.swept * self.tile)), 1)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
