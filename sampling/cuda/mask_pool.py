"""The device's copies of bitmasks. A mask that stays the same object is sent once."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.sampling.cuda.transfers import uploaded
from samplepool.sampling.vocabulary import Bitmask


class MaskPool:
    def __init__(self, span: range, rows: int, device: torch.device) -> None:
        self._words = slice(span.start // 32, span.stop // 32 + 1)
        shape = rows, self._words.stop - self._words.start
        self._pool = torch.empty(shape, dtype=torch.int32, device=device)
        self._places: dict[int, int] = {}  # By a mask's id, which holding the mask keeps its own.
        self._held: dict[int, Bitmask] = {}

    def addresses(self, masks: Mapping[int, Bitmask]) -> NDArray[np.int64]:
        """Where each row's mask lies on the device, until the next call."""
        ids = list(map(id, masks.values()))
        wanted = dict(zip(ids, masks.values(), strict=True))
        if new := list(wanted.keys() - self._places.keys()):
            kept = {known: place for known, place in self._places.items() if known in wanted}
            free = np.setdiff1d(np.arange(len(self._pool)), list(kept.values()))[: len(new)]
            words = np.stack([wanted[one].view(np.int32)[self._words] for one in new])
            self._places, device = kept, self._pool.device
            self._pool.index_copy_(
                0, uploaded(free, torch.int64, device), uploaded(words, torch.int32, device)
            )
            self._places, self._held = kept | dict(zip(new, free.tolist(), strict=True)), wanted
        places = np.fromiter(map(self._places.__getitem__, ids), np.int64)
        return self._pool.data_ptr() + places * 4 * self._pool.stride(0)
