"""Bias and penalties, at a cost that follows the tokens they touch and not the vocabulary.

Each slot has a list with an entry for every id of this slice that its row has seen or biases. Entry
0 holds only the list's length. layout.ENTRY_WORDS describes the others.
"""

# mypy: disable-error-code="untyped-decorator"
import triton
import triton.language as tl

from samplepool.sampling.cuda import layout as formats
from samplepool.sampling.cuda.kernels.rows import ProgramRows, get, logits_of, put, rows_of

ENTRY_WORDS = tl.constexpr(formats.ENTRY_WORDS)


@triton.jit
def _list_of(rows: ProgramRows, lists: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    return lists + get(rows, "slot").to(tl.int64) * ((layout.width + 1) * ENTRY_WORDS)


@triton.jit
def _new_tokens_of(rows: ProgramRows, table: tl.tensor) -> tl.tensor:
    return table.to(tl.pointer_type(tl.int32)) + get(rows, "new_tokens")


@triton.jit
def count_arrivals(
    table: tl.tensor, scratch: tl.tensor, lists: tl.tensor, layout: tl.constexpr
) -> None:
    """Add each slot's new output tokens to its list, and clear the row's `touched` bits.

    A draft token gets an entry with no count, so that `patch` visits it. Tokens are added one after
    another because two of them may be the same.
    """
    rows = rows_of(table, scratch, layout)
    word = tl.arange(0, layout.tiles * layout.tile // 32)[None, :]
    in_use = get(rows, "patched") & (word < layout.patches - layout.touched)
    tl.store(rows.scratch + layout.touched + word, 0, in_use)

    head = _list_of(rows, lists, layout)
    new_tokens = _new_tokens_of(rows, table)
    arrivals = get(rows, "arrivals")
    total = arrivals + get(rows, "proposed")
    size = tl.load(head, total > 0, 0)
    done = 0
    while done < tl.max(total):
        index = tl.load(new_tokens + done, done < total, -1) - layout.first_id
        ours = (index >= 0) & (index < layout.width)
        place = _find(head, tl.where(ours, size, 0), index, layout)
        new = ours & (place == 0)
        size += new.to(tl.int32)
        entry = head + tl.where(new, size, place) * ENTRY_WORDS
        # A tally holds twice the count, because its lowest bit says whether the prompt has the id.
        tally = tl.load(entry + 1, place > 0, 0) + tl.where(done < arrivals, 2, 0)
        tl.debug_barrier()
        tl.store(head, size, new)
        tl.store(entry, index, new)
        tl.store(entry + 1, tally, ours)
        tl.store(entry + 2, 0, new)
        tl.debug_barrier()
        done += 1
    # A second launch on the same table counts nothing twice.
    put(rows, "arrivals", 0, arrivals > 0)


@triton.jit
def _find(head: tl.tensor, size: tl.tensor, index: tl.tensor, layout: tl.constexpr) -> tl.tensor:
    """The place of the entry for `index`, from 1; or 0."""
    found = tl.zeros_like(size)
    start = 1
    while start <= tl.max(size):
        place = start + tl.arange(0, layout.visit_tiles * layout.tile)[None, :]
        matches = tl.load(head + place * ENTRY_WORDS, place <= size, -1) == index
        found += tl.sum(tl.where(matches & (place <= size), place, 0), 1, keep_dims=True)
        start += layout.visit_tiles * layout.tile
    return found


@triton.jit(do_not_specialize=["observing"])
def patch(
    table: tl.tensor,
    scratch: tl.tensor,
    lists: tl.tensor,
    observing: tl.tensor,
    layout: tl.constexpr,
) -> None:
    """Write the edited logit of each entry of the row's list, and set its `touched` bit."""
    block: tl.constexpr = layout.visit_tiles * layout.tile // 4
    rows = rows_of(table, scratch, layout)
    logits = logits_of(rows, scratch, layout)
    head = _list_of(rows, lists, layout)
    drafts = _new_tokens_of(rows, table)
    depth = get(rows, "depth")
    num_drafts = get(rows, "drafts")
    size = tl.load(head, logits.patched, 0)
    bias_last = get(rows, "bias_last")
    start = 1 + tl.program_id(1) * block
    while start <= tl.max(size):
        place = start + tl.arange(0, block)[None, :]
        entry = head + place * ENTRY_WORDS
        present = place <= size
        index = tl.load(entry, present, 0)
        tally = tl.load(entry + 1, present, 0)
        bias = tl.load(entry + 2, present, 0).to(tl.float32, bitcast=True)
        if tl.max(depth) > 0:
            tally += 2 * _times_drafted(drafts, num_drafts, depth, index + layout.first_id)
        logit = tl.load(logits.raw + index, present, 0).to(tl.float32)
        logit = _penalized(rows, tl.where(bias_last, logit, logit + bias), tally)
        if observing == 0:
            logit = tl.where(bias_last, logit + bias, logit)
        tl.store(rows.scratch + layout.patches + index, logit.to(tl.int32, bitcast=True), present)
        word = rows.scratch + layout.touched + (index >> 5)
        tl.atomic_or(word, 1 << (index & 31), present, sem="relaxed")
        start += tl.num_programs(1) * block


@triton.jit
def _times_drafted(
    drafts: tl.tensor, size: tl.tensor, depth: tl.tensor, token_ids: tl.tensor
) -> tl.tensor:
    """How often each id is among the first `depth` of the slot's `size` drafts.

    It bisects for the id's last draft up to that depth. histories.py describes `drafts`.
    """
    low = tl.zeros_like(token_ids)
    high = low + size
    longest = tl.max(size)
    while longest > 0:
        middle = (low + high) >> 1
        searching = low < high
        token = tl.load(drafts + middle, searching, 0)
        is_early = tl.load(drafts + size + middle, searching, 0) <= depth
        is_before = searching & ((token < token_ids) | ((token == token_ids) & is_early))
        low = tl.where(is_before, middle + 1, low)
        high = tl.where(is_before, high, middle)
        longest = longest >> 1
    found = tl.load(drafts + (low - 1), low > 0, -1) == token_ids
    return tl.load(drafts + 2 * size + (low - 1), found, 0)


@triton.jit
def _penalized(rows: ProgramRows, logit: tl.tensor, tally: tl.tensor) -> tl.tensor:
    repetition = tl.where(tally > 0, get(rows, "repetition_penalty"), 1.0)
    last = get(rows, "repetition_last")
    count = tally >> 1
    logit = tl.where(last, logit, _scaled(logit, repetition))
    logit -= get(rows, "frequency_penalty") * count.to(tl.float32)
    logit -= tl.where(count > 0, get(rows, "presence_penalty"), 0.0)
    return tl.where(last, _scaled(logit, repetition), logit)


@triton.jit
def _scaled(logit: tl.tensor, repetition: tl.tensor) -> tl.tensor:
    return tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
