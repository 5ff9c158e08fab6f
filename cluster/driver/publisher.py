"""Send each front end the tokens of its own rows, so that they never pass through the pool."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from samplepool.cluster.messages import OwnerReport, Report, RowOwner, Stamp
from samplepool.workers.transport.links import Link, LinkAddress

_MAX_UNSENT_BYTES = 256 << 20
# The pool notices a dead front end sooner, so its requests count as aborted and not as failed.
_COMPLAINT_SECONDS = 2


class _OwnerLink:
    """It connects in the background, since a node that is gone would hold up every row."""

    def __init__(self, address: LinkAddress) -> None:
        self.address = address
        self.broken_at: float | None = None
        self._link = Link(_MAX_UNSENT_BYTES)
        self._stamp: Stamp | None = None
        threading.Thread(target=self._watch, name="samplepool-link", daemon=True).start()

    def send(self, report: OwnerReport, stamp: Stamp) -> None:
        self._link.send(report if stamp is self._stamp else report._replace(stamp=stamp.content))
        self._stamp = stamp

    def _watch(self) -> None:
        with suppress(OSError):
            self._link.connect(self.address)
            self._link.receive()  # A front end sends nothing, so this waits for the end.
        self._link.close()
        self.broken_at = time.monotonic()


class Publisher:
    """`is_unfinished` tells whether the driver still has a row."""

    def __init__(self, is_unfinished: Callable[[int], bool]) -> None:
        self._is_unfinished = is_unfinished
        self._links: dict[LinkAddress, _OwnerLink] = {}
        self._owners: dict[int, tuple[_OwnerLink, RowOwner]] = {}  # By row.
        self._stamps: list[Stamp] = []  # The oldest first.

    def add(self, row: int, owner: RowOwner) -> None:
        if owner.address not in self._links:
            self._links[owner.address] = _OwnerLink(owner.address)
        self._owners[row] = self._links[owner.address], owner

    def remove(self, row: int) -> None:
        self._owners.pop(row, None)

    def add_stamp(self, stamp: Stamp) -> None:
        """A pool changes its weights again only once the change before has taken effect."""
        self._stamps = [*self._stamps[-1:], stamp]

    def publish(self, report: Report) -> Report:
        """Returns what is left for the pool."""
        if not self._links:
            return report
        parts: dict[_OwnerLink, OwnerReport] = defaultdict(lambda: OwnerReport(None, [], {}, {}))
        kept = []
        ended = []
        lengths = {}
        for progress in report.progress:
            if found := self._owners.get(progress.row):
                link, owner = found
                parts[link].progress.append((owner.key, *progress[1:]))
                if not self._is_unfinished(progress.row):
                    ended.append(progress.row)
                if owner.is_suspect:
                    lengths[progress.row] = progress.index + len(progress.token_ids)
            else:
                kept.append(progress)
        for row, start in report.started.items():
            if found := self._owners.get(row):
                link, owner = found
                parts[link].started[owner.key] = start._replace(waited=owner.queued + start.waited)
        experts = dict(report.routed_experts)
        for row in self._owners.keys() & experts.keys():
            link, owner = self._owners[row]
            parts[link].routed_experts[owner.key] = experts.pop(row)

        for link, part in parts.items():
            link.send(part, self._stamp_under(report.ran_under))
        return replace(
            report,
            progress=kept,
            routed_experts=experts,
            forwarded=len(report.progress) - len(kept),
            ended=ended,
            lengths=lengths,
            unreachable=self._drop_broken_links(),
        )

    def _stamp_under(self, control_number: int) -> Stamp:
        latest = self._stamps[-1]
        return latest if latest.since <= control_number else self._stamps[0]

    def _drop_broken_links(self) -> list[LinkAddress]:
        before = time.monotonic() - _COMPLAINT_SECONDS
        broken = [one.address for one in self._links.values() if (one.broken_at or before) < before]
        for address in broken:
            del self._links[address]
        return broken
