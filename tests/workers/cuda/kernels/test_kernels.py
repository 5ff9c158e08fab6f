"""The paths that tiny models are too small for: segments of a sum, and long rows of keys."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_shards import assert_same_bits, cuda_spec, flat_batch, long_without_gpu

from samplepool.workers.cuda.inputs import Uploader
from samplepool.workers.cuda.kernels.attention import AttentionScratch, PagedAttention
from samplepool.workers.cuda.kernels.cache import CudaKVCache
from samplepool.workers.cuda.kernels.linear import Matrix
from samplepool.workers.cuda.kernels.tiles import choose_tile, segments_of
from samplepool.workers.cuda.schedule import FIELDS, AttentionSchedule
from samplepool.workers.cuda.target import find_target
from samplepool.workers.models.ops import AttentionLayer


def normal(target, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(target.device, target.dtype)


@pytest.mark.parametrize(
    ("depth", "dtype", "tiles"),
    [
        (1100, "bfloat16", 7),
        (200, "bfloat16", 5),
        pytest.param(1088, "bfloat16", 7, marks=long_without_gpu),  # Only some tiles need a mask.
        pytest.param(8192, "bfloat16", 7, marks=long_without_gpu),
        pytest.param(1024, "float16", 7, marks=long_without_gpu),
        pytest.param(1100, "float32", 4, marks=long_without_gpu),
    ],
)
def test_a_product_has_the_same_bits_in_every_tile(depth, dtype, tiles):
    gpu, segments, used = find_target(dtype), segments_of(72, depth), set()
    weights, x, bias = normal(gpu, 72, depth), normal(gpu, 130, depth), normal(gpu, 72).float()
    expected = None
    for tokens, processors in [(130, 1), (130, 4), (130, 64), (40, 1), (20, 4), (3, 1), (1, 4)]:
        target = replace(gpu, processors=processors)
        used.add(choose_tile(target, tokens, 72, segments.number)._replace(stages=0))
        arrivals = target.zeros(processors, dtype=torch.int32)
        matrix = Matrix(
            target=target,
            weights=weights,
            bias=bias,
            width=72,
            segments=segments,
            activation=None,
            gated=False,
            dtype=torch.float32,
            arrivals=arrivals,
        )
        found = matrix(x[-tokens:].clone())
        expected = found if expected is None else expected
        assert_same_bits(found, expected[-tokens:])
        assert not arrivals.any()
    assert len(used) >= tiles
    exact = x.double() @ weights.double().T + bias
    torch.testing.assert_close(expected.double(), exact, atol=2e-4 * depth**0.5, rtol=0)


@pytest.mark.parametrize(
    ("length", "window", "dtype", "head_dim", "has_sinks"),
    [
        (600, None, "bfloat16", 32, False),
        (600, 400, "float32", 24, False),
        (860, 400, "bfloat16", 300, True),  # A wide head, and a segment behind the window.
        # Past 5,120 keys, segments grow.
        pytest.param(6000, None, "float32", 32, True, marks=long_without_gpu),
        pytest.param(6000, 4096, "bfloat16", 128, False, marks=long_without_gpu),
        pytest.param(600, None, "float16", 256, False, marks=long_without_gpu),
        pytest.param(600, None, "float32", 512, False, marks=long_without_gpu),
    ],
)
def test_attention_matches_torch_and_has_the_same_bits_split_or_whole(
    length, window, dtype, head_dim, has_sinks
):
    target, heads, blocks = find_target(dtype), (0, 0, 0, 1), -(-length // 64)
    layer = AttentionLayer(0, head_dim, heads, head_dim**-0.5, window)
    schedule = AttentionSchedule(layer, 132, length)
    cache = CudaKVCache(target, [layer], None)
    stored = normal(target, 2, blocks + 1, 2, 64, head_dim)
    cache.layers[0] = tuple(stored)
    table = np.random.default_rng(0).permutation(blocks) + 1
    queries = normal(target, 20, 4 * head_dim)
    sinks = normal(target, 4).float() + 5 if has_sinks else None
    scratch = AttentionScratch(target, schedule, head_dim)
    attend = PagedAttention(target=target, layer=layer, cache=cache, scratch=scratch, sinks=sinks)
    uploader = Uploader(target, cuda_spec(""), [schedule])

    def run(first, count):
        """Also gives the number of parts that the first item is split into."""
        batch = flat_batch([(0, length - 20 + first, [0] * count)], [table])
        work = uploader.upload(batch, count).paging[schedule].work
        return attend(queries[first : first + count].clone(), work), work[2 * FIELDS - 1]

    whole, parts = run(0, 20)
    assert parts == 1
    for first, count in [(19, 1), (6, 5)]:
        found, parts = run(first, count)
        assert parts >= 3
        assert_same_bits(found, whole[first : first + count])

    keys, values = stored.cpu().double()[:, table].transpose(1, 2).flatten(2, 3)[:, list(heads)]
    behind = torch.arange(length - 20, length)[:, None] - torch.arange(blocks * 64)
    mask = torch.where((behind >= 0) & (behind < (window or length)), 0, -torch.inf).double()
    if has_sinks:  # One more key and value of zeros, whose score comes from the mask.
        keys, values = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (keys, values))
        scores = sinks.cpu().double()[:, None, None].expand(4, 20, 1)
        mask = torch.cat([mask.expand(4, -1, -1), scores], 2)
    exact = torch.nn.functional.scaled_dot_product_attention(
        queries.cpu().double().view(20, 4, -1).transpose(0, 1), keys, values, mask
    )
    exact = exact.transpose(0, 1).flatten(1)
    tolerance = max(torch.finfo(target.dtype).eps, 1e-5) * exact.abs().max().item()
    torch.testing.assert_close(whole.cpu().double(), exact, atol=tolerance, rtol=0)
