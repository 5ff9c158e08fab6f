"""What a step costs the host, and what may not change its results."""

from unittest import mock

import numpy as np
import pytest
import torch
from cuda_shards import counting_waits, needs_gpu
from sampling_cases import described, random_case, seeded_rows
from triton_compile import recorded

from samplepool.sampling import InvalidParameterError
from samplepool.sampling.cuda import transfers
from samplepool.sampling.cuda.layout import Tuning
from samplepool.sampling.cuda.sampler import CudaSampler

pytestmark = pytest.mark.slow

EVERYTHING = {
    "top_k": 100,
    "top_p": 0.9,
    "min_p": 0.01,
    "frequency_penalty": 0.5,
    "logit_bias": {3: 1},
    "allowed_token_ids": range(1, 190),
    "logprobs": 3,
    "return_sampling_mask": True,
}


def on_device(logits, dtype=torch.float32):
    return torch.tensor(logits, dtype=dtype, device=transfers.current_device())


def test_a_step_waits_once_for_its_results_and_sends_no_history_or_mask_again():
    sampler = CudaSampler()
    batch = seeded_rows(200, range(8), **EVERYTHING)
    logits = on_device(np.random.default_rng(0).normal(size=(8, 200)))
    batch.append(sampler.sample(logits, batch).token_ids)
    with (
        counting_waits() as wait,
        mock.patch("samplepool.sampling.cuda.histories.upload") as history,
        mock.patch("samplepool.sampling.cuda.mask_pool.uploaded") as mask,
    ):
        step = sampler.stage(logits, batch)
        step.launch()
        assert wait.call_count == 0
        result = step.result()
    assert (wait.call_count, history.call_count, mask.call_count) == (1, 0, 0)
    assert described(result) == described(CudaSampler().sample(logits, batch))


def test_more_rows_take_no_more_launches():
    def names(rows):
        logits = on_device(np.zeros((rows, 200)))
        batch = seeded_rows(200, range(rows), **EVERYTHING)
        with recorded(run=False) as launches:
            CudaSampler(graphs=False, tuning=Tuning()).stage(logits, batch).launch()
        return [launch.name for launch in launches]

    assert names(1) == names(300) != []


def test_only_a_step_that_asks_launches_the_adaptive_filters_or_names_tokens():
    def names(**fields):
        batch = seeded_rows(200, range(2), **EVERYTHING, **fields)
        with recorded(run=False) as launches:
            sampler.stage(on_device(np.zeros((2, 200))), batch).launch()
        return {launch.name for launch in launches}

    sampler = CudaSampler(graphs=False, tuning=Tuning())
    adaptive = {"open_mask", "add_up", "settle", "tally_distances", "pick_distance", "restrict"}
    assert names(typical_p=0.5) - names() == adaptive
    assert names(logprob_token_ids=[1]) - names() == {"find_named", "rank_named"}


def test_no_result_depends_on_how_work_is_dealt_out():
    logits, batch = random_case(2, 4, 9000)
    tunings = Tuning(), Tuning(rows=4, stride=2**14, programs=1)
    first, second = (CudaSampler(tuning=x).sample(on_device(logits), batch) for x in tunings)
    assert described(first) == described(second)
    assert first.errors == second.errors == {}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_and_unaligned_logits_give_what_their_float32_copy_does(dtype):
    logits, batch = random_case(3, 30, 211)
    narrow = on_device(np.pad(logits, [(0, 0), (1, 4)]), dtype)[:, 1:-4]
    sampler = CudaSampler()
    assert described(sampler.sample(narrow, batch)) == described(
        sampler.sample(narrow.float(), batch)
    )


def test_logits_on_another_device_are_refused():
    with pytest.raises(InvalidParameterError, match="are on meta"):
        CudaSampler().sample(torch.empty(1, 9, device="meta"), seeded_rows(9, [0]))


@needs_gpu
def test_a_callers_graph_replays_steps_and_nothing_before_the_result_waits():
    sampler = CudaSampler()
    plain = CudaSampler(graphs=False)
    graph = torch.cuda.CUDAGraph()
    batch = seeded_rows(5000, range(8), **EVERYTHING)
    sampler.warm_up(5000, 8, 8)
    first = sampler.stage(torch.zeros(8, 5000, device="cuda"), batch)
    with torch.cuda.graph(graph):
        first.launch()
    for _ in range(5):
        logits = torch.randn(8, 5000, device="cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            step = sampler.stage(logits, batch)
            graph.replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        result = step.result()
        assert step.key == first.key
        assert described(result) == described(plain.sample(logits, batch))
        batch.append(result.token_ids)
