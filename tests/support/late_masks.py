"""A shard on which every third mask is late. Each shard of a stage picks other ones."""

import itertools

from samplepool.workers.messages import MASK_PENDING
from samplepool.workers.registry import load_shard

_late = []


def load(spec, rank, collective, stage):
    runner = load_shard(spec, rank, collective, stage)
    on_time = runner._masks.masks
    asked = itertools.count(rank)

    def masks(positions):
        made = [mask if next(asked) % 3 else MASK_PENDING for mask in on_time(positions)]
        _late.extend(mask for mask in made if mask is MASK_PENDING)
        return made

    runner._masks.masks = masks
    return runner


def count(runner):
    return len(_late)
