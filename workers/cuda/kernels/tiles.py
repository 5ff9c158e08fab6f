"""How a matrix product is cut up. Only `Segments` has a bearing on its bits."""

from typing import NamedTuple

from samplepool._integers import ceil_div
from samplepool.workers.cuda.target import Target

FEWEST_TOKENS = 16
_DEEPEST_TILE = 128
_ROUTER_SEGMENTS = 8
_ELEMENTS = 2048  # In an elementwise tile: one load of 16 bytes for each thread of 8 warps.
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
    """How to cut a layer's sums. It depends on the whole layer, never on the batch or the shard.

    With few tokens, a layer of 4,096 outputs has 64 tiles: too few for a GPU's processors.
    Segments can run side by side, and so give them more to do.
    """
    if outputs > 16_384 or depth < 1024:
        number = 1
    elif depth < 8192:
        number = 2
    else:
        number = 4
    return Segments(number, length=_DEEPEST_TILE * ceil_div(depth, number * _DEEPEST_TILE))


def router_segments(depth: int) -> Segments:
    """A router has only a tile or two of outputs, so its sums are cut finer."""
    length = _DEEPEST_TILE * ceil_div(depth, _ROUTER_SEGMENTS * _DEEPEST_TILE)
    return Segments(ceil_div(depth, length), length)


def elementwise_tile(width: int) -> tuple[int, int]:
    """The tokens and the columns that one program handles, where it sums nothing across them."""
    columns = min(1 << (width - 1).bit_length(), _ELEMENTS)
    return _ELEMENTS // columns, columns


def size_class(tokens: int) -> int:
    """Batches of one class get the same tiles, so a warm-up needs one batch of each."""
    return max(FEWEST_TOKENS, 1 << (tokens - 1).bit_length())


def choose_tile(target: Target, tokens: int, outputs: int, segments: int) -> Tile:
    """The fastest tile for a product. Outputs are the tensor cores' rows, and tokens their columns.

    Hopper's wgmma needs 64 rows but takes as few as 16 columns. So one token and a thousand run
    on the same instruction, and a small batch wastes no shared memory on rows of zeros.
    """
    tokens = size_class(tokens)
    processors = target.processors
    height, width, depth = _tile_shape(target, tokens, outputs, segments)
    tiles = _count_tiles(tokens, outputs, height, width)
    parallel = segments > 1 and tiles <= (processors if tokens <= 64 else processors // 2)
    programs = tiles * segments if parallel else tiles
    shares_processor = height == 64 and programs > processors
    return _pipelined(target, (height, width, depth), shares_processor, parallel)


def choose_expert_tile(target: Target, tokens: int, top_k: int, experts: int) -> Tile:
    """The tile for a layer of experts. Its columns are the tokens of one expert.

    It has room for twice an expert's even share, so that most experts need one tile and are read
    once. Until the tile is at its widest memory is the limit, and its padding costs nothing.
    """
    tokens = size_class(tokens)
    width = min(size_class(ceil_div(2 * tokens * top_k, experts)), tokens)
    shape = _narrow_shape(target, width) or (128, 128, 64)
    return _pipelined(target, shape, shares_processor=True, parallel=False)


def _pipelined(
    target: Target, shape: tuple[int, int, int], shares_processor: bool, parallel: bool
) -> Tile:
    """Where two programs share a processor, one loads while the other starts or ends."""
    height, width, depth = shape
    room = target.shared_bytes // 2 - _RESERVED_BYTES if shares_processor else target.shared_bytes
    stage_bytes = (height + width) * depth * target.dtype.itemsize
    return Tile(
        outputs=height,
        tokens=width,
        depth=depth,
        warps=4 if height == 64 else 8,
        stages=min(max(room // stage_bytes, 3), 6, target.shared_bytes // stage_bytes),
        parallel=parallel,
    )


def _narrow_shape(target: Target, tokens: int) -> tuple[int, int, int] | None:
    """The tile's shape where the tensor cores are not the limit."""
    if target.dtype.itemsize == 4:  # No tensor cores, so registers hold the operands too.
        return 64, min(tokens, 64), 32
    if tokens <= 64:  # Bound by memory: many programs, each with many bytes under way.
        return 64, tokens, _DEEPEST_TILE if tokens <= 32 else 64
    return None


def _tile_shape(target: Target, tokens: int, outputs: int, segments: int) -> tuple[int, int, int]:
    """A tile's outputs, tokens and inputs."""
    if shape := _narrow_shape(target, tokens):
        return shape
    if 2 * _count_tiles(tokens, outputs, 128, 128) * segments <= target.processors:
        return 64, 128, 64
    # With several segments, the two sums of so wide a tile would spill from the registers.
    if (
        tokens >= 256
        and segments == 1
        and _count_tiles(tokens, outputs, 128, 256) >= target.processors
    ):
        return 128, 256, 64
    return 128, 128, 64


def _count_tiles(tokens: int, outputs: int, height: int, width: int) -> int:
    return ceil_div(outputs, height) * (tokens // width)
