"""Routing and the grouped products, in the cases that tiny models never reach."""

from dataclasses import replace

import pytest
import torch
from cuda_shards import assert_same_bits, long_without_gpu

from samplepool.workers.cuda.kernels.experts import ExpertMatrices
from samplepool.workers.cuda.kernels.routing import ExpertChoice
from samplepool.workers.cuda.target import find_target
from samplepool.workers.models.ops import ExpertRouter
from samplepool.workers.models.weight import linear

NAN, INF = float("nan"), float("inf")


def choice(target, experts, top_k):
    """A function from logits, and which tokens are real, to their routes."""
    router = ExpertRouter(logits=linear("router", (experts, 1), range(experts)), top_k=top_k)
    choose = ExpertChoice(target, router)

    def route(logits, is_real=None):
        is_real = torch.tensor(is_real or [1] * len(logits), dtype=torch.int32)
        ids = target.zeros(len(logits), top_k, dtype=torch.int32)
        return choose(logits.to(target.device, copy=True), is_real.to(target.device), ids)

    return route


def listed_pairs(routes):
    """By expert, the pairs in its tiles."""
    pairs = {}
    for start, count in routes.tiles.tolist():
        assert 0 <= count <= routes.tile.tokens
        if count:
            expert = start // len(routes.ids)
            members = routes.members.flatten()[start : start + count].tolist()
            pairs[expert] = sorted(pairs.get(expert, []) + members)
    return pairs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under the interpreter.
def test_the_lower_id_wins_a_tie_and_broken_logits_reach_only_their_own_weights():
    logits = [[1, 2, 2, 2, 0], [0, 0, 0, 0, 1], [1, 2, 3, NAN, 0], [-INF] * 5, [NAN] * 5]
    routes = choice(find_target("auto"), 5, 2)(torch.tensor(logits))
    assert routes.ids.tolist() == [[1, 2], [0, 4], [2, 3], [0, 1], [0, 1]]
    expected = torch.tensor([[2.0, 2], [0, 1]]).softmax(1)
    torch.testing.assert_close(routes.weights[:2].cpu(), expected)
    assert routes.weights[2:].isnan().all()


def test_the_tiles_hold_each_pair_once_and_no_padding_however_uneven_the_routing():
    route = choice(find_target("auto"), 70, 3)
    generator = torch.Generator().manual_seed(0)
    for tokens, real, favour in [(100, 100, 9), (100, 33, 0), (24, 24, 0), (4, 1, 0), (1, 0, 0)]:
        logits = torch.randn(tokens, 70, generator=generator)
        logits[:, [5, 69]] += favour
        routes = route(logits, [7] * real + [0] * (tokens - real))
        ids = logits.topk(3).indices.sort().values
        assert routes.ids.tolist() == ids.tolist()
        expected = {}
        for pair, expert in enumerate(ids[:real].flatten().tolist()):
            expected.setdefault(expert, []).append(pair)
        assert listed_pairs(routes) == expected


@pytest.mark.parametrize(
    ("dtype", "tiles"),
    [
        ("bfloat16", 4),
        pytest.param("float16", 4, marks=long_without_gpu),
        pytest.param("float32", 3, marks=long_without_gpu),
    ],
)
def test_a_pair_has_the_same_bits_in_every_tile_and_unused_experts_do_not_count(dtype, tiles):
    target = find_target(dtype)
    generator = torch.Generator().manual_seed(0)
    weights, x, bias, logits = (
        torch.randn(shape, generator=generator)
        for shape in [(4, 72, 200), (130, 2, 200), (4, 72), (130, 4)]
    )
    logits[:, 1] = -9
    weights[1] = NAN
    weights, x = (tensor.to(target.device, target.dtype) for tensor in (weights, x))
    bias = bias.to(target.device)
    route = choice(target, 4, 2)
    # Results in float32 show every bit of the sums.
    wide = replace(target, dtype=torch.float32)
    multiply = ExpertMatrices(target=wide, weights=weights, bias=bias, width=72, activation=None)
    routes = route(logits)
    expected = multiply(x.flatten(1), routes)
    used = {routes.tile}
    for tokens in (40, 20, 1):
        fewer = route(logits[-tokens:])
        used.add(fewer.tile)
        assert_same_bits(multiply(x[-tokens:].flatten(1).clone(), fewer), expected[-tokens:])
    assert len(used) == tiles
    ids = routes.ids.long()
    exact = torch.einsum("tkri,tki->tkr", weights[ids].double(), x.double()) + bias[ids]
    torch.testing.assert_close(expected.double(), exact.flatten(1), atol=3e-3, rtol=0)
