"""How kernels reach their rows: settings, state, tile summaries, and the logits after edits.

Whatever has one value for each row has the shape [rows, 1]. A step's logits are found through its
table, so a captured graph serves any tensor. They are never written: each read applies the patches
and the mask again.
"""

# mypy: disable-error-code="untyped-decorator"
from typing import NamedTuple

import triton
import triton.language as tl

from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.keys import ANY_ID, INFINITY, MASKED_ORDER

GROUP = tl.constexpr(formats.GROUP)
HEADER_BYTES = tl.constexpr(formats.HEADER_BYTES)
RECORD_BYTES = tl.constexpr(formats.RECORD.itemsize)
_FIELDS = dict(formats.RECORD.fields or ()) | dict(formats.STATE.fields or ())


class ProgramRows(NamedTuple):
    """The rows of one program, with pointers to each one's record and scratch."""

    number: tl.tensor
    live: tl.tensor  # A graph has programs for more rows than a step may have.
    record: tl.tensor
    scratch: tl.tensor


class LogitsView(NamedTuple):
    """All that `read` needs to produce the rows' edited logits."""

    raw: tl.tensor
    limit: tl.tensor
    mask: tl.tensor  # Its lowest bit is for the slice's first id.
    edits: tl.tensor  # The scratch that holds the patches. A report uses the draw's.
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
def rows_of(table: tl.tensor, scratch: tl.tensor, layout: tl.constexpr) -> ProgramRows:
    number = tl.program_id(0).to(tl.int64) * layout.rows + tl.arange(0, layout.rows)[:, None]
    live = number < tl.load(table.to(tl.pointer_type(tl.int32)))
    record = table + HEADER_BYTES + number * RECORD_BYTES
    return ProgramRows(
        number=number, live=live, record=record, scratch=scratch + number * layout.scratch_words
    )


@triton.jit
def get(rows: ProgramRows, name: tl.constexpr) -> tl.tensor:
    """A field of the record or the state, or 0 for a row that is not live."""
    start = rows.scratch.to(tl.pointer_type(tl.uint8)) if _is_state(name) else rows.record
    value = tl.load((start + _offset(name)).to(tl.pointer_type(_type(name))), rows.live, 0)
    return value != 0 if _is_flag(name) else value


@triton.jit
def put(rows: ProgramRows, name: tl.constexpr, value: tl.tensor, where: tl.tensor) -> None:
    """Write a field of the record or the state.

    One thread writes what all of them read, so a barrier must come between a `get` and its `put`.
    """
    start = rows.scratch.to(tl.pointer_type(tl.uint8)) if _is_state(name) else rows.record
    tl.store((start + _offset(name)).to(tl.pointer_type(_type(name))), value, where)


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def logits_of(rows: ProgramRows, scratch: tl.tensor, layout: tl.constexpr) -> LogitsView:
    raw = get(rows, "address").to(_pointer_to(layout.dtype))
    edits = scratch + get(rows, "source").to(tl.int64) * layout.scratch_words
    patched = get(rows, "patched")
    replaced = get(rows, "replaced")
    address = get(rows, "mask_address")
    any_patched = any_of(patched | replaced)
    mask = address.to(tl.pointer_type(tl.int64))
    masked = address != 0
    return LogitsView(
        raw=raw,
        limit=get(rows, "limit"),
        mask=mask,
        edits=edits,
        patched=patched,
        replaced=replaced,
        masked=masked,
        any_patched=any_patched,
        any_masked=any_of(masked),
    )


@triton.jit
def read(
    logits: LogitsView,
    groups: tl.tensor,
    wanted: tl.tensor,
    ragged: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """The edited float32 logits and the ids of [rows, n] groups of 64, with -inf if not `wanted`.

    They come as [rows, n * 64]: the first run of each group, then the second of each, and so on.
    That order lets every thread load 16 bytes at once. Unless `ragged` is set, every group must end
    below the row's limit.
    """
    groups, wanted = tl.broadcast(groups, wanted & (groups * GROUP < layout.width))
    lane = tl.arange(0, layout.run)[None, None, :]
    # Triton makes a vector of a load only if it can see that its lanes share one condition.
    vector = lane // layout.vector * layout.vector
    offsets = tl.arange(0, GROUP.value // layout.run)[None, :, None] * layout.run
    starts = _runs(groups[:, None, :] * GROUP + offsets)
    present = wanted[:, None, :]
    present = _runs(present & (offsets >= 0))  # The comparison only broadcasts it over the runs.
    if layout.readable % GROUP.value != 0:
        present &= starts + vector < layout.readable
    pointers = tl.multiple_of(logits.raw[:, :, None] + (starts + lane), (1, 1, 16))
    values = tl.load(pointers, present, -INFINITY).to(tl.float32)
    if logits.any_patched:
        # An id whose `touched` bit is set takes its patch. In a replaced row, all ids do.
        words = (logits.edits + layout.touched).to(tl.pointer_type(tl.int64))
        word = tl.load(words + groups, wanted & logits.patched, 0)
        word = tl.where(wanted & logits.replaced, -1, word)
        touched = _runs((word[:, None, :] >> offsets).to(tl.int32))
        places = logits.edits[:, :, None] + (layout.patches + starts + lane)
        nearby = (touched & (((1 << layout.vector) - 1) << vector)) != 0
        patches = tl.load(tl.multiple_of(places, (1, 1, 16)), nearby, 0)
        has_patch = (touched & (1 << lane)) != 0
        values = tl.where(has_patch, patches.to(tl.float32, bitcast=True), values)
    if logits.any_masked | ragged:
        # The ids from the limit on are masked too.
        word = tl.load(logits.mask + groups, wanted & logits.masked, -1)
        below_limit = tl.maximum(logits.limit - groups * GROUP, 0).to(tl.int64)
        word &= tl.where(below_limit < GROUP, (1 << (below_limit % GROUP)) - 1, -1)
        allowed = _runs((word[:, None, :] >> offsets).to(tl.int32))
        values = tl.where((allowed & (1 << lane)) != 0, values, -INFINITY)
    shape: tl.constexpr = (layout.rows, groups.shape[1] * GROUP.value)
    return tl.reshape(values, shape), tl.reshape(starts + lane + layout.first_id, shape)


@triton.jit
def _runs(values: tl.tensor) -> tl.tensor:
    """[rows, runs, groups] as [rows, runs * groups, 1], to broadcast over a run's lanes."""
    return tl.reshape(values, (values.shape[0], values.shape[1] * values.shape[2]))[:, :, None]


@triton.jit
def read_from(
    logits: LogitsView,
    first: tl.tensor,
    count: tl.constexpr,
    wanted: tl.tensor,
    layout: tl.constexpr,
) -> tl.tuple:
    """The logits and ids of `count` neighbouring tiles."""
    each: tl.constexpr = layout.tile // GROUP.value
    return read(logits, first * each + tl.arange(0, count * each)[None, :], wanted, True, layout)


@triton.jit
def summaries(rows: ProgramRows, part: tl.constexpr, layout: tl.constexpr) -> tl.tensor:
    """[rows, tiles]: one of the scan's floats for each tile."""
    tile = tl.arange(0, layout.tiles)[None, :]
    words = tl.load(rows.scratch + part + tile, rows.live & (tile * layout.tile < layout.width), 0)
    return words.to(tl.float32, bitcast=True)


@triton.jit
def maxima_of(rows: ProgramRows, layout: tl.constexpr) -> tl.tensor:
    """[rows, tiles]: the order of each tile's largest logit."""
    tile = tl.arange(0, layout.tiles)[None, :]
    present = rows.live & (tile * layout.tile < layout.width)
    return tl.load(rows.scratch + layout.maxima + tile, present, MASKED_ORDER)


@triton.jit
def tile_keys(maxima: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """[rows, tiles]: a key that no token of the tile exceeds."""
    first_ids = layout.first_id + tl.arange(0, layout.tiles)[None, :] * layout.tile
    return (maxima.to(tl.int64) << 32) | (first_ids ^ ANY_ID)


@triton.jit
def list_tiles(rows: ProgramRows, chosen: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """Make the `chosen` tiles those that `visit` reads, and count them."""
    ones = chosen.to(tl.int32)
    tile = tl.arange(0, layout.tiles)[None, :]
    tl.debug_barrier()  # Other warps may still be reading the last list.
    tl.store(rows.scratch + (layout.listed - 1) + tl.cumsum(ones, 1), tile, chosen)
    tl.debug_barrier()
    return tl.sum(ones, 1, keep_dims=True)


@triton.jit
def visit(
    rows: ProgramRows,
    logits: LogitsView,
    listed: tl.tensor,
    start: tl.tensor,
    count: tl.constexpr,
    layout: tl.constexpr,
) -> tl.tuple:
    """The logits and ids of `count` tiles of the list. Past its end they are -inf."""
    each: tl.constexpr = layout.tile // GROUP.value
    group = tl.arange(0, count * each)[None, :]
    place = start + group // each
    tile = tl.load(rows.scratch + layout.listed + place, place < listed, 0)
    return read(logits, tile * each + group % each, place < listed, True, layout)
