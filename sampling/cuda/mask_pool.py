"""The device's copies of bitmasks. A mask that stays the same object is sent once."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool._integers import ceil_div
from samplepool.sampling.cuda.layout import GROUP
from samplepool.sampling.cuda.transfers import uploaded
from samplepool.sampling.primitives import Bitmask


class MaskPool:
    def __init__(self, span: range, rows: int, device: torch.device) -> None:
        self._span = span
        self._pool = torch.empty(rows, ceil_div(len(span), GROUP), dtype=torch.int64, device=device)
        self._places: dict[int, int] = {}  # From a mask's `id` to its row of the pool.
        # The masks are kept alive, so that Python cannot give their `id` to another object.
        self._held: dict[int, Bitmask] = {}

    def addresses(self, masks: Mapping[int, Bitmask]) -> NDArray[np.int64]:
        """Where each row's mask lies on the device, until the next call."""
        ids = list(map(id, masks.values()))
        wanted = dict(zip(ids, masks.values(), strict=True))
        new = list(wanted.keys() - self._places.keys())
        if new:
            self._upload(new, wanted)
        places = np.fromiter(map(self._places.__getitem__, ids), np.int64)
        return self._pool.data_ptr() + places * 8 * self._pool.stride(0)

    def _upload(self, new: list[int], wanted: dict[int, Bitmask]) -> None:
        """Send the `new` masks, in place of any that are not `wanted`."""
        kept = {known: place for known, place in self._places.items() if known in wanted}
        free = np.setdiff1d(np.arange(len(self._pool)), list(kept.values()))[: len(new)]
        words = self._own_words([wanted[mask_id] for mask_id in new])
        self._places = kept  # Forget the places to be overwritten first, in case the copy fails.
        device = self._pool.device
        self._pool.index_copy_(
            0, uploaded(free, torch.int64, device), uploaded(words, torch.int64, device)
        )
        self._places = kept | dict(zip(new, free.tolist(), strict=True))
        self._held = wanted

    def _own_words(self, masks: list[Bitmask]) -> NDArray[np.int64]:
        """This slice's part of each mask, shifted so that its first id is in the lowest bit."""
        first, shift = divmod(self._span.start, GROUP)
        words = np.zeros((len(masks), self._pool.shape[1] + 1), np.uint64)
        own = np.stack([mask[8 * first :][: 8 * words.shape[1]] for mask in masks])
        words.view(np.uint8)[:, : own.shape[1]] = own
        if shift:
            return (words[:, :-1] >> shift | words[:, 1:] << (GROUP - shift)).view(np.int64)
        return words[:, :-1].view(np.int64)
