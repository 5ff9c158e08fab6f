"""Compile the sampler's kernels for GPUs that are not here, and read what came out."""

import functools
import re

import pytest
import torch
from sampling_cases import random_case
from triton_compile import compiled, recorded

from samplepool.sampling.cuda.layout import Tuning
from samplepool.sampling.cuda.sampler import CudaSampler
from samplepool.sampling.cuda.transfers import current_device

pytestmark = pytest.mark.slow

long = functools.partial(pytest.param, marks=pytest.mark.long)
DRAWING = {"count_arrivals", "patch", "key_noise", "scan", "find_peaks", "draw", "conclude"}
ADAPTIVE = {"open_mask", "add_up", "settle", "tally_distances", "pick_distance", "restrict"}
REPORTING = {"sum_up", "write_logits", "find_named", "rank_named"}
KERNELS = DRAWING | ADAPTIVE | REPORTING | {"begin", "tally", "narrow"}


def launches_of(vocab, dtype):
    """Those of a warm-up and of mixed steps after it, and how many are the warm-up's."""
    sampler = CudaSampler(graphs=False, tuning=Tuning())
    with recorded(run=False) as launches:
        sampler.warm_up(vocab, 64, 64, dtype)
        warm_up = len(launches)
        for rows in (1, 2, 17, 33):
            logits, batch = random_case(rows, rows, vocab)
            sampler.stage(
                torch.tensor(logits, dtype=dtype, device=current_device()), batch
            ).launch()
    return launches, warm_up


@pytest.mark.parametrize(
    ("capability", "vocab", "dtype"),
    [
        (80, 128_256, torch.bfloat16),
        (90, 128_256, torch.float32),
        long(80, 262_144, torch.float32),
        long(80, 32_000, torch.float32),
        long(86, 50_257, torch.float16),
        long(90, 128_256, torch.bfloat16),
        long(90, 211, torch.float32),
        long(100, 128_256, torch.float32),
    ],
)
def test_every_kernel_compiles_and_all_of_them_in_the_warm_up(capability, vocab, dtype):
    launches, warm_up = launches_of(vocab, dtype)
    binaries = compiled(launches, (capability,))
    assert {binary.name for binary in binaries} == KERNELS
    assert max(binary.launch for binary in binaries) < warm_up < len(launches)
    assert [binary[:2] for binary in binaries if binary.spilled_bytes] == []
    ptx = {binary.name: binary.ptx for binary in binaries}
    words = 2 if vocab <= 256 else 4  # The scan's 128 threads have only two such logits each.
    assert re.search(rf"ld\.global\S*\.v{words}\.b32", ptx["scan"])
    # The penalties have to round after each operation, as on the other devices.
    assert "fma.rn" not in ptx["patch"]
