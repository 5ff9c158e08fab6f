"""The real scheduler over real shards: no setting and no neighbour changes a bit."""

import functools
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from local_shards import LocalShards

from samplepool.cluster.driver.draft_policy import DraftModelLimits
from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.workers.messages import DraftSpec

CONTROLS = [
    {"temperature": 0},
    {"temperature": 0.3, "top_p": 0.9},
    {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3, "logit_bias": {7: 2.0}},
    {"temperature": 1.5, "frequency_penalty": 0.5, "logprobs_mode": "processed_logprobs"},
    {"allowed_token_ids": [3, 4, 5], "presence_penalty": 0.2},
    {"allowed_token_ids": [3, 4], "top_p": 0.99, "logprobs_mode": "temperature_logprobs"},
]


def requests():
    """256 of them. Some share a prefix, some are choices of one prompt, and some score theirs."""
    rng, made = np.random.default_rng(0), []
    stems = rng.integers(211, size=(3, 100)).tolist()
    for row in range(256):
        if row % 4 != 3:
            own = rng.integers(211, size=rng.integers(1, 12)).tolist()
            prompt = stems[row % 3][: rng.choice([0, 0, 20, 70, 100])] + own
        params = SamplingParams(**CONTROLS[row % 6], seed=row, logprobs=2, prompt_logprobs=2)
        request, scored = SamplingRequest(params, prompt, choice=row % 4), row % 5 == 0 or None
        made.append(Admit(row, request, int(rng.integers(20, 45)), frozenset(), scored and 1))
    return made


REQUESTS = requests()


def open_driver(
    folder, rows=1, tokens=256, blocks=8, caching=False, drafts=0, ahead=1, fill=None, **layout
):
    """With a `draft` model, `fill` is how far drafts may fill a step."""
    limits = {"max_num_seqs": rows, "max_num_batched_tokens": tokens}
    shards = LocalShards(folder, kv_cache_tokens=32 * blocks, **limits, **layout)
    stages, speculation = shards.spec.stages, PromptLookup(drafts, 1, 3) if drafts else None
    if draft := shards.spec.draft:
        speculation = DraftModelLimits(drafts, fill, draft.max_model_len, cost=0)
    limits = SchedulerLimits(
        max_rows=rows,
        max_tokens=tokens,
        max_logits=shards.spec.max_logits,
        block_size=32,
        num_blocks=blocks + 1,
        prefix_caching=caching,
        speculation=speculation,
        stages=stages,
    )
    return Driver(Scheduler(limits), shards, ahead + stages - 1)


def run(driver, arrivals):
    """Each row's (token, logprobs) and its prompt's logprobs; and the load at each step."""
    outputs, scores, loads = defaultdict(list), defaultdict(list), []
    while True:
        report = driver.step(arrivals.get(len(loads), []))
        loads.append(report.load)
        for news in report.progress:
            assert not news.error
            outputs[news.row] += zip(
                news.token_ids, (x.logprobs for x in news.details), strict=True
            )
            scores[news.row] += news.prompt_logprobs
        if not report.busy and len(loads) > max(arrivals):
            return {row: (outputs[row], scores[row]) for row in outputs}, loads


@functools.cache
def plain(folder):
    """One at a time, each prompt in one piece, on one thread of one shard."""
    return run(open_driver(folder), {0: REQUESTS})[0]


SETTINGS = {
    "shards": st.integers(1, 3),
    "stages": st.integers(1, 3),
    "threads": st.integers(1, 3),
    "rows": st.sampled_from([3, 17, 64, 256]),
    "tokens": st.sampled_from([13, 50, 256, 700]),
    "blocks": st.sampled_from([12, 60, 1400]),
    "caching": st.booleans(),
    "drafts": st.sampled_from([0, 0, 2, 8]),
    "ahead": st.integers(1, 3),
}


def arriving(seed, count, steps):
    rng, arrivals = np.random.default_rng(seed), defaultdict(list)
    for row in sorted(rng.choice(256, count, replace=False)):
        arrivals[int(rng.integers(steps))].append(REQUESTS[row])
    return arrivals


@pytest.mark.slow
@settings(max_examples=20)
@given(name=st.sampled_from(["deep", "deep-gpt2"]), seed=st.integers(0, 2**32), **SETTINGS)
def test_tokens_and_logprobs_keep_their_bits_under_any_settings(tiny_model, name, seed, **drawn):
    count = min(2 * drawn["rows"] + 6, drawn["blocks"] + 10, 4 * drawn["tokens"], 256)
    arrivals = arriving(seed, count, steps=20)
    results, loads = run(open_driver(tiny_model(name), **drawn), arrivals)
    expected = plain(tiny_model(name))
    assert results == {x.row: expected[x.row] for rows in arrivals.values() for x in rows}
    assert loads[-1].compilations == 0


def draft_spec(folder, length=256):
    return DraftSpec(model=str(folder), folder=str(folder), max_model_len=length)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    draft=st.sampled_from(["deep", "deep-gpt2", "llama"]),
    length=st.sampled_from([70, 256]),
    seed=st.integers(0, 2**32),
    fill=st.sampled_from([8, 40, 1000]),
    **SETTINGS | {"stages": st.just(1), "drafts": st.sampled_from([1, 3, 8])},
)
def test_they_keep_their_bits_with_any_draft_model(tiny_model, draft, length, seed, **drawn):
    arrivals = arriving(seed, min(2 * drawn["rows"], drawn["blocks"], 40), steps=20)
    draft = draft_spec(tiny_model(draft), length)
    results, loads = run(open_driver(tiny_model("deep"), draft=draft, **drawn), arrivals)
    expected = plain(tiny_model("deep"))
    assert results == {x.row: expected[x.row] for rows in arrivals.values() for x in rows}
    assert loads[-1].compilations == 0


@pytest.mark.slow
@pytest.mark.parametrize(("fill", "shards", "blocks"), [(8, 1, 200), (1000, 2, 9)])
def test_a_model_that_drafts_for_itself_is_never_wrong(tiny_model, fill, shards, blocks):
    """So the draft model has the right noise and filters, and no stale key in any block."""
    folder = tiny_model("deep")
    options = {"rows": 12, "tokens": 50, "caching": True, "drafts": 5, "ahead": 2, "fill": fill}
    driver = open_driver(folder, blocks=blocks, shards=shards, draft=draft_spec(folder), **options)
    for seed in range(3):
        results, loads = run(driver, arriving(seed, 16, steps=60))
        assert results.items() <= plain(folder).items()
    assert loads[-1].accepted == loads[-1].drafted > 100
    assert loads[-1].prefix_hits > 0
    assert (loads[-1].preemptions > 0) == (blocks == 9)


@pytest.mark.slow
def test_a_full_batch_and_then_a_starved_one_really_disturb_the_requests(tiny_model):
    folder, busy = tiny_model("deep"), {"rows": 256, "caching": True, "drafts": 4, "ahead": 2}
    driver = open_driver(folder, tokens=2048, blocks=1400, shards=2, **busy)
    cold, loads = run(driver, arriving(0, 256, steps=3))
    warm, later = run(driver, arriving(1, 256, steps=3))
    assert cold == warm == plain(folder)
    assert max(load.running for load in later) == 256
    assert later[-1].prefix_hits > 2 * loads[-1].prefix_hits > 0
    assert 0 < loads[-1].accepted < loads[-1].drafted

    starved, loads = run(open_driver(folder, blocks=60, stages=3, **busy), arriving(2, 256, 3))
    assert starved == plain(folder)
    assert loads[-1].preemptions > 10


@pytest.mark.slow
def test_scoring_a_finished_text_gives_the_logprobs_that_came_while_sampling_it(tiny_model):
    folder = tiny_model("deep")
    raw = [x for x in REQUESTS[:60] if x.request.params.logprobs_mode == "raw_logprobs"]
    outputs = {x.row: plain(folder)[x.row][0] for x in raw}
    texts = [[*x.request.prompt_token_ids, *(token for token, _ in outputs[x.row])] for x in raw]
    scoring = [
        Admit(x.row, SamplingRequest(x.request.params, text), 0, frozenset(), score_from=1)
        for x, text in zip(raw, texts, strict=True)
    ]
    results, _ = run(open_driver(folder, 16, 90, 200, shards=3, stages=2), {0: scoring})
    for row, output in outputs.items():
        assert results[row][1][-len(output) :] == [logprobs for _, logprobs in output]
