"""How a matrix product is cut up. Only `Segments` has a bearing on its bits."""

from typing import NamedTuple

from samplepool.workers.cuda.target import Target

FEWEST_TOKENS = 16
_DEEPEST_TILE = 128
_RESERVED_BYTES = 1024  # Of shared memory, for each resident program.


class Segments(NamedTuple):
    """A sum over the inputs is made in parts, which are then added from first to last."""

    number: int
    length: int


class Tile(NamedTuple):
    outputs: int
    tokens: int
    depth: int
    warps: int
    stages: int
    parallel: bool  # Each segment has a program of its own.


def segments_of(outputs: int, depth: int) -> Segments:
    """It goes by the whole layer's shape, and never by the batch or by a shard's part.

    With few tokens, a layer of 4,096 outputs has 64 tiles: too few for a GPU's processors.
    """
    number = 1 if outputs > 16_384 or depth < 1024 else 2 if depth < 8192 else 4
    return Segments(number, _DEEPEST_TILE * -(-depth // (number * _DEEPEST_TILE)))


def size_class(tokens: int) -> int:
    """Batches of one class get the same tiles, so a warm-up needs one batch of each."""
    return max(FEWEST_TOKENS, 1 << (tokens - 1).bit_length())


def choose_tile(target: Target, tokens: int, outputs: int, segments: int) -> Tile:
    """Outputs are the tensor cores' rows, and tokens their columns.

    Hopper's wgmma needs 64 rows but takes as few as 16 columns. So one token and a thousand run
    on the same instruction, and a small batch wastes no shared memory on rows of zeros.
    """
    tokens, processors = size_class(tokens), target.processors

    def count(height: int, width: int) -> int:
        return -(-outputs // height) * (tokens // width)

    if target.dtype.itemsize == 4:  # No tensor cores, so registers hold the operands too.
        height, width, depth = 64, min(tokens, 64), 32
    elif tokens <= 64:  # Bound by memory: many programs, each with many bytes under way.
        height, width, depth = 64, tokens, _DEEPEST_TILE if tokens <= 32 else 64
    elif 2 * count(128, 128) * segments <= processors:
        height, width, depth = 64, 128, 64
    elif tokens >= 256 and segments == 1 and count(128, 256) >= processors:
        height, width, depth = 128, 256, 64  # With segments, the two sums would spill.
    else:
        height, width, depth = 128, 128, 64

    tiles = count(height, width)
    parallel = segments > 1 and tiles <= (processors if tokens <= 64 else processors // 2)
    # Where two programs can share a processor, one loads while the other starts or ends.
    shared = height == 64 and tiles * (segments if parallel else 1) > processors
    room = target.shared_bytes // 2 - _RESERVED_BYTES if shared else target.shared_bytes
    stage_bytes = (height + width) * depth * target.dtype.itemsize
    stages = min(max(room // stage_bytes, 3), 6, target.shared_bytes // stage_bytes)
    return Tile(height, width, depth, 4 if height == 64 else 8, stages, parallel)
