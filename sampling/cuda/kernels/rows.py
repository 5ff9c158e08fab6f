"""How kernels reach their rows: settings, state, tile summaries, and the logits after edits.

Whatever has one value for each row has the shape [rows, 1]. A step's logits are found through
its table, so a captured graph serves any tensor. They are never written: edits are laid over
them on each read.
"""

# mypy: disable-error-code="untyped-decorator"
from typing import NamedTuple

import triton
import triton.language as tl

from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.keys import ANY_ID, INFINITY, MASKED_ORDER

GROUP = tl.constexpr(formats.GROUP)
HEADER_BYTES = tl.constexpr(formats.HEADER_BYTES)
LINE_BYTES = tl.constexpr(formats.LINE.itemsize)
_FIELDS = dict(formats.LINE.fields or ()) | dict(formats.STATE.fields or ())


class Rows(NamedTuple):
    number: tl.tensor
    live: tl.tensor  # A graph has programs for more rows than a step may have.
    line: tl.tensor
    room: tl.tensor


class Logits(NamedTuple):
    raw: tl.tensor
    limit: tl.tensor
    mask: tl.tensor  # From the slice's first id.
    edits: tl.tensor  # The room that holds the patches.
    patched: tl.tensor
    replaced: tl.tensor
    masked: tl.tensor
    any_patched: tl.tensor
    any_masked: tl.tensor


@triton.constexpr_function
def _offset(name: str) -> int:
    return int(_FIELDS[name][1])


@triton.constexpr_function
def _is_state(name: str) -> bool:
    return name in (formats.STATE.names or ())


@triton.constexpr_function
def _is_flag(name: str) -> bool:
    return _FIELDS[name][0].name == "bool"


@triton.constexpr_function
def _type(name: str) -> tl.dtype:
    return getattr(tl, _FIELDS[name][0].name.replace("bool", "uint8"))


@triton.constexpr_function
def _pointer_to(dtype: str) -> tl.dtype:
    return tl.pointer_type(getattr(tl, dtype))


@triton.jit
def rows_of(table: tl.tensor, rooms: tl.tensor, layout: tl.constexpr) -> Rows:
    number = tl.program_id(0).to(tl.int64) * layout.rows + tl.arange(0, layout.rows)[:, None]
    live = number < tl.load(table.to(tl.pointer_type(tl.int32)))
    line = table + HEADER_BYTES + number * LINE_BYTES
    return Rows(number, live, line, rooms + number * layout.room)


@triton.jit
def get(rows: Rows, name: tl.constexpr) -> tl.tensor:
    """A field of the line or the state, or 0 for a row that is not live."""
    start = rows.room.to(tl.pointer_type(tl.uint8)) if _is_state(name) else rows.line
    value = tl.load((start + _offset(name)).to(tl.pointer_type(_type(name))), rows.live, 0)
    return value != 0 if _is_flag(name) else value


@triton.jit
def put(rows: Rows, name: tl.constexpr, value: tl.tensor, where: tl.tensor) -> None:
    """One thread writes what all read, so a barrier must come between a `get` and its `put`."""
    start = rows.room.to(tl.pointer_type(tl.uint8)) if _is_state(name) else rows.line
    tl.store((start + _offset(name)).to(tl.pointer_type(_type(name))), value, where)


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def logits_of(rows: Rows, rooms: tl.tensor, layout: tl.constexpr) -> Logits:
    raw = get(rows, "address").to(_pointer_to(layout.dtype))
    edits = rooms + get(rows, "source").to(tl.int64) * layout.room
    patched, replaced = get(rows, "patched"), get(rows, "replaced")
    address, somewhere = get(rows, "mask_address"), any_of(patched | replaced)
    mask, masked = address.to(tl.pointer_type(tl.int64)), address != 0
    return Logits(
        raw, get(rows, "limit"), mask, edits, patched, replaced, masked, somewhere, any_of(masked)
    )


@triton.jit
def read(
    logits: Logits, groups: tl.tensor, wanted: tl.tensor, ragged: tl.tensor, layout: tl.constexpr
) -> tl.tuple:
    """The float32 logits and the ids of [rows, n] groups of 64, with -inf where not `wanted`.

    They come as [rows, n * 64]: the first run of each group, then the second of each, and so on.
    Unless `ragged`, every group ends below the limit.
    """
    groups, wanted = tl.broadcast(groups, wanted & (groups * GROUP < layout.width))
    lane = tl.arange(0, layout.run)[None, None, :]
    # Triton makes a vector of a load only if it can see that its lanes share one condition.
    vector = lane // layout.vector * layout.vector
    offsets = tl.arange(0, GROUP.value // layout.run)[None, :, None] * layout.run
    starts, present = _runs(groups[:, None, :] * GROUP + offsets), wanted[:, None, :]
    present = _runs(present & (offsets >= 0))
    if layout.readable % GROUP.value != 0:
        present &= starts + vector < layout.readable
    pointers = tl.multiple_of(logits.raw[:, :, None] + (starts + lane), (1, 1, 16))
    values = tl.load(pointers, present, -INFINITY).to(tl.float32)
    if logits.any_patched:
        words = (logits.edits + layout.touched).to(tl.pointer_type(tl.int64))
        word = tl.load(words + groups, wanted & logits.patched, 0)
        word = tl.where(wanted & logits.replaced, -1, word)
        touched = _runs((word[:, None, :] >> offsets).to(tl.int32))
        places = logits.edits[:, :, None] + (layout.patches + starts + lane)
        nearby = touched & (((1 << layout.vector) - 1) << vector) != 0
        patches = tl.load(tl.multiple_of(places, (1, 1, 16)), nearby, 0)
        values = tl.where(touched & (1 << lane) != 0, patches.to(tl.float32, bitcast=True), values)
    if logits.any_masked | ragged:
        word = tl.load(logits.mask + groups, wanted & logits.masked, -1)
        room = tl.maximum(logits.limit - groups * GROUP, 0).to(tl.int64)
        word &= tl.where(room < GROUP, (1 << (room % GROUP)) - 1, -1)
        allowed = _runs((word[:, None, :] >> offsets).to(tl.int32))
        values = tl.where(allowed & (1 << lane) != 0, values, -INFINITY)
    shape: tl.constexpr = (layout.rows, groups.shape[1] * GROUP.value)
    return tl.reshape(values, shape), tl.reshape(starts + lane + layout.first_id, shape)


@triton.jit
def _runs(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, (values.shape[0], values.shape[1] * values.shape[2]))[:, :, None]


@triton.jit
def read_from(
    logits: Logits, first: tl.tensor, count: tl.constexpr, wanted: tl.tensor, layout: tl.constexpr
) -> tl.tuple:
    """The logits and ids of `count` neighbouring tiles."""
    each: tl.constexpr = layout.tile // GROUP.value
    return read(logits, first * each + tl.arange(0, count * each)[None, :], wanted, True, layout)


@triton.jit
def summaries(rows: Rows, part: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """[rows, tiles]: one of the scan's floats for each tile."""
    tile = tl.arange(0, layout.tiles)[None, :]
    words = tl.load(rows.room + part + tile, rows.live & (tile * layout.tile < layout.width), 0)
    return words.to(tl.float32, bitcast=True)


@triton.jit
def maxima_of(rows: Rows, layout: tl.constexpr) -> tl.tensor:
    """[rows, tiles]: the order of each tile's largest logit."""
    tile = tl.arange(0, layout.tiles)[None, :]
    present = rows.live & (tile * layout.tile < layout.width)
    return tl.load(rows.room + layout.maxima + tile, present, MASKED_ORDER)


@triton.jit
def tile_keys(maxima: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """No token of a tile has a larger key."""
    first_ids = layout.first_id + tl.arange(0, layout.tiles)[None, :] * layout.tile
    return (maxima.to(tl.int64) << 32) | (first_ids ^ ANY_ID)


@triton.jit
def list_tiles(rows: Rows, chosen: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Make the `chosen` tiles those that `visit` reads, and count them."""
    ones = chosen.to(tl.int32)
    tile = tl.arange(0, layout.tiles)[None, :]
    tl.debug_barrier()  # Other warps may still be reading the last list.
    tl.store(rows.room + (layout.listed - 1) + tl.cumsum(ones, 1), tile, chosen)
    tl.debug_barrier()
    return tl.sum(ones, 1, keep_dims=True)


@triton.jit
def visit(
    rows: Rows,
    logits: Logits,
    listed: tl.tensor,
    start: tl.tensor,
    count: tl.constexpr,
    layout: tl.constexpr,
) -> tl.tuple:
    """The logits and ids of `count` tiles of the list. Past its end they are -inf."""
    each: tl.constexpr = layout.tile // GROUP.value
    group = tl.arange(0, count * each)[None, :]
    place = start + group // each
    tile = tl.load(rows.room + layout.listed + place, place < listed, 0)
    return read(logits, tile * each + group % each, place < listed, True, layout)
