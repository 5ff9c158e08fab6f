"""`protocols.SliceRows` on the CPU's kernels."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from samplepool._integers import ceil_div
from samplepool.sampling.cpu.kernels import adaptive, draw, largest, mass, members, nucleus, scan
from samplepool.sampling.cpu.kernels.edits import EDITS
from samplepool.sampling.cpu.kernels.rows import BLOCK, Table
from samplepool.sampling.cpu.seen import SeenTokens
from samplepool.sampling.cpu.team import Team
from samplepool.sampling.primitives import ANY_ID, Cutoff, Peak
from samplepool.sampling.settings import SETTINGS

_LOGITS_PER_THREAD = 200_000  # Reading fewer takes less time than waking a thread.
_NOTHING_SEEN = SeenTokens(range(0))
_NO_COPIES = np.empty((1, 1), np.float32)


@dataclass
class CpuRows:
    """Rows of logits, held by address so that taking some of them copies no logit.

    `protocols.SliceRows` describes the methods, and kernels/rows.py the arrays.
    """

    team: Team
    span: range  # The slice's ids.
    width: int  # How many of them are tokens. The rest pad the output layer.
    addresses: Table
    settings: Table
    positions: Table
    maxima: Table
    peaks: Table
    # The arrays that `addresses` point into, which this keeps alive.
    owners: list[Table] = field(default_factory=list)

    @classmethod
    def over(
        cls, team: Team, span: range, width: int, logits: Table, settings: Table, positions: Table
    ) -> Self:
        """The rows of `logits`. Call `scan` before any query."""
        logits = logits if logits.strides[1] == logits.itemsize else logits.copy()
        addresses = logits.ctypes.data + np.arange(len(logits)) * logits.strides[0]
        maxima = np.empty((len(logits), ceil_div(width, BLOCK)), np.float32)
        peaks = np.empty((len(logits), 2))
        return cls(
            team=team,
            span=span,
            width=width,
            addresses=addresses,
            settings=settings,
            positions=positions,
            maxima=maxima,
            peaks=peaks,
            owners=[logits],
        )

    @classmethod
    def unedited(cls, team: Team, span: range, width: int, logits: Table) -> Self:
        """As `over`, at temperature 1 and with no penalties."""
        settings = np.zeros(len(logits), SETTINGS)
        settings["temperature"] = 1
        return cls.over(team, span, width, logits, settings, np.zeros(len(logits), np.int64))

    def scan(
        self,
        edits: Table | None = None,
        slots: Table | None = None,
        seen: SeenTokens = _NOTHING_SEEN,
        copies: Table = _NO_COPIES,
    ) -> Self:
        """Apply `edits` and the penalties, into `copies`, and find the block maxima and peaks."""
        rows = len(self.addresses)
        edits = np.zeros(rows, EDITS) if edits is None else edits
        slots = np.zeros(rows, np.int64) if slots is None else slots
        self._run(
            scan.scan,
            rows * self.width,
            self.settings,
            edits,
            slots,
            seen.entries,
            seen.sizes,
            copies,
            self.peaks,
        )
        self.owners = [*self.owners, copies]
        return self

    @cached_property
    def temperatures(self) -> Table:
        return self.settings["temperature"].copy()

    def take(self, rows: Table) -> Self:
        tables = ("addresses", "settings", "positions", "maxima", "peaks")
        return replace(self, **{name: getattr(self, name)[rows] for name in tables})

    def values(self) -> Table:
        values = np.empty((len(self.addresses), len(self.span)), np.float32)
        values[:, self.width :] = -np.inf
        for row, address in zip(values, self.addresses.tolist(), strict=True):
            ctypes.memmove(row.ctypes.data, address, self.width * row.itemsize)
        return values

    def replace(self, rows: Table, values: Table) -> None:
        new = self.unedited(self.team, self.span, self.width, values).scan()
        self.addresses[rows] = new.addresses
        self.maxima[rows] = new.maxima
        self.peaks[rows] = new.peaks
        self.owners = self.owners + new.owners

    def logits_of(self, token_ids: Table) -> Table:
        out = np.empty(token_ids.shape, np.float32)
        token_ids = np.ascontiguousarray(token_ids, np.int32)
        members.look_up(self.addresses, self.width, self.span.start, token_ids, out)
        return out

    def largest(self, counts: Table, most: int) -> Table:
        out = np.full((len(counts), most), -np.inf, np.float32)
        # A step of the heap costs about as much as reading eight blocks.
        self._run(largest.largest, out.size * 8 * BLOCK, counts, out)
        return out

    def draw(self, peak: Peak, cutoff: Cutoff, active: Table) -> Table:
        winners = np.zeros((len(active), 3))
        self._run(
            draw.draw,
            self._reads(active),
            self.settings,
            self.positions,
            peak.logit,
            peak.token_id,
            cutoff.logit,
            cutoff.last_id,
            active,
            winners,
        )
        return winners

    def masses(self, peak: Peak, floor: Table, inner: Cutoff, active: Table) -> Table:
        out = np.zeros((len(active), 2), np.int64)
        self._run(
            mass.masses,
            self._reads(active),
            self.temperatures,
            peak.logit,
            floor,
            inner.logit,
            inner.last_id,
            active,
            out,
        )
        return out

    def surely_inside(self, peak: Peak, share: Table, inner: Cutoff, active: Table) -> Table:
        sure = np.zeros(len(active), bool)
        self._run(
            nucleus.surely_inside,
            self._reads(active) // 4,
            self.temperatures,
            peak.logit,
            np.ascontiguousarray(share),
            inner.logit,
            inner.last_id,
            active,
            sure,
        )
        return sure

    def nucleus(self, peak: Peak, floor: Table, share: Table) -> tuple[Cutoff, Table]:
        rows = len(floor)
        ends = np.empty(rows, np.float32)
        found = np.empty((rows, 2), np.int64)
        buffers = np.empty((min(self.team.size, rows), self.width + nucleus.SAMPLE), np.float32)
        self._run(
            nucleus.find_end,
            2 * self._reads(np.ones(rows, bool)),
            self.temperatures,
            peak.logit,
            floor,
            share,
            np.zeros(1, np.int64),
            buffers,
            ends,
            found,
        )
        last_ids = np.full(rows, ANY_ID, np.int32)
        if len(cut := np.flatnonzero(found[:, 1])):
            last_ids[cut] = self.take(cut).nth_equal(ends[cut], found[cut, 1])
        return Cutoff(ends, last_ids), found[:, 0]

    def histogram(
        self,
        peak: Peak,
        floor: Table,
        prefix: Table,
        known: int,
        bits: int,
        by_mass: bool,
        centers: Table | None,
    ) -> Table:
        totals = np.empty((len(floor), 2**bits), np.int64)
        scratch = np.empty((len(floor), 3, BLOCK), np.int32)
        self._run(
            mass.histogram,
            len(floor) * self.width,
            self.temperatures,
            peak.logit,
            floor,
            prefix,
            known,
            bits,
            by_mass,
            np.zeros(0, np.float32) if centers is None else centers,
            scratch,
            totals,
        )
        return totals

    def spread(self, peak: Peak, scales: Table) -> tuple[Table, Table]:
        lowest = np.empty(len(scales), np.float32)
        sums = np.empty((len(scales), 3), np.int64)
        self._run(adaptive.spread, len(scales) * self.width, peak.logit, scales, lowest, sums)
        return lowest, sums

    def moments(self, peak: Peak) -> Table:
        sums = np.empty((len(peak.logit), 2), np.int64)
        self._run(adaptive.moments, len(sums) * self.width, self.temperatures, peak.logit, sums)
        return sums

    def keep(self, peak: Peak, cutoff: Cutoff, centers: Table, radii: Table, active: Table) -> None:
        self._run(
            adaptive.keep,
            len(active) * self.width,
            peak.logit,
            cutoff.logit,
            cutoff.last_id,
            centers,
            radii,
            active,
            self.peaks,
        )

    def count(self, cutoff: Cutoff) -> Table:
        found, _ = self._walk(cutoff)
        return found[:, :2]

    def nth_equal(self, logit: Table, numbers: Table) -> Table:
        last_ids = np.full(len(logit), ANY_ID, np.int32)
        found, _ = self._walk(Cutoff(logit, last_ids), numbers.astype(np.int32))
        return found[:, 2]

    def members(self, cutoff: Cutoff, most: int) -> Table:
        _, token_ids = self._walk(cutoff, most=most)
        return token_ids

    def _walk(
        self, cutoff: Cutoff, numbers: Table | None = None, most: int = 0
    ) -> tuple[Table, Table]:
        rows = len(self.addresses)
        found = np.empty((rows, 3), np.int32)
        ids = np.full((rows, most), ANY_ID, np.int32)
        numbers = np.zeros(rows, np.int32) if numbers is None else numbers
        least = np.ascontiguousarray(cutoff.logit)
        # Most walks end high in the ranking, and skip most blocks.
        self._run(members.walk, rows * self.width // 8, least, cutoff.last_id, numbers, found, ids)
        return found, ids

    def _reads(self, active: Table) -> int:
        """About how many logits a pass over the tokens that top-k keeps will read."""
        if self.team.size == 1 or len(active) == 1:
            return 0
        top_k = np.where(self.settings["top_p_after_top_k"], self.settings["top_k"], 0)
        return int(np.where(top_k > 0, np.minimum(top_k * BLOCK, self.width), self.width) @ active)

    def _run(self, kernel: Callable[..., None], reads: int, *arguments: object) -> None:
        """Run a kernel on as many threads as reading about `reads` logits is worth."""
        threads = min(len(self.addresses), reads // _LOGITS_PER_THREAD)
        claimed = np.zeros(1, np.int64)
        self.team.run(
            kernel,
            threads,
            claimed,
            self.addresses,
            self.maxima,
            self.width,
            self.span.start,
            *arguments,
        )
