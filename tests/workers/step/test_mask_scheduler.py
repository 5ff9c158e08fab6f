"""A late mask holds up only its own row, and changes none of its tokens."""

import random
import threading
import time
from dataclasses import replace

import pytest
from local_shards import LocalShards
from tokenizers import Tokenizer, decoders, models

from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit, Release
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.sampling.grammar import grammar
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import MASK_PENDING
from samplepool.workers.step import mask_scheduler

AMBIGUOUS = {"grammar": "start: a\na: a a | /[a-z ]/"}


def three_letters():
    letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "<end>": 3}, []))
    letters.decoder = decoders.ByteLevel()
    letters.add_special_tokens(["<end>"])
    return Vocabulary(211, 4, frozenset({3}), (), letters.to_str())


def start(folder, shards=1, stages=1, in_flight=2, **limits):
    replica = LocalShards(folder, shards, stages=stages, vocabulary=three_letters())
    limits = {"max_rows": 64, "max_tokens": 128, "max_logits": 96, **limits}
    infos = [runner.info for runner in replica.all_runners]
    scheduler = Scheduler(replace(SchedulerLimits.of_shards(replica.spec, infos), **limits))
    return Driver(scheduler, replica, in_flight), scheduler


def admit(row, structure, tokens=8, prompt=(1,), seed=0, **fields):
    params = SamplingParams(structured_outputs=structure, seed=seed, **fields)
    score_from = 1 if "prompt_logprobs" in fields else None
    request = SamplingRequest(params, list(prompt), choice=row)
    return Admit(row, request, tokens, frozenset(), score_from)


def run(driver, commands, until=None):
    """Each row's tokens with their logprobs, its prompt's logprobs and its error."""
    outputs = {}
    while True:
        report = driver.step(commands)
        commands = []
        for news in report.progress:
            output = outputs.setdefault(news.row, {"tokens": [], "logprobs": [], "error": None})
            assert news.index == len(output["tokens"])
            output["tokens"] += news.token_ids
            output["logprobs"] += [*news.prompt_logprobs, *news.details]
            output["error"] = news.error
        if not report.busy or (until and until(outputs)):
            return outputs


def run_again(driver, commands, until=lambda outputs: False):
    """A driver never sees a row's number twice, so these run under others."""

    def by_old_number(outputs):
        return {row - 100: output for row, output in outputs.items()}

    renumbered = [replace(command, row=command.row + 100) for command in commands]
    return by_old_number(run(driver, renumbered, lambda outputs: until(by_old_number(outputs))))


def make_masks_late(monkeypatch, share):
    """Returns a list that gains an item for each late mask."""
    rng = random.Random(0)
    masks = mask_scheduler.MaskScheduler.masks
    late = []

    def sometimes_late(self, positions):
        made = [MASK_PENDING if rng.random() < share else mask for mask in masks(self, positions)]
        late.extend(mask for mask in made if mask is MASK_PENDING)
        return made

    monkeypatch.setattr(mask_scheduler.MaskScheduler, "masks", sometimes_late)
    return late


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        time.sleep(0)


@pytest.mark.parametrize("seeds", [[0] * 16, range(16)], ids=["one request", "16 requests"])
def test_other_rows_finish_while_sixteen_rows_wait_for_a_mask(tiny_model, monkeypatch, seeds):
    entered = threading.Event()
    release = threading.Event()
    mask_of = grammar.Grammar.mask_of

    def stuck(self, matcher):
        if "a a" in self._lark:
            entered.set()
            while not release.wait(0.001):
                spin(0.001)
        return mask_of(self, matcher)

    driver, _ = start(tiny_model("llama"))
    healthy = [admit(20, None), admit(21, {"regex": "[ab]*"})]
    quiet = run(driver, healthy)
    monkeypatch.setattr(grammar.Grammar, "mask_of", stuck)
    try:
        hostile = [admit(row, AMBIGUOUS, seed=seed) for row, seed in enumerate(seeds)]
        assert run(driver, hostile, until=lambda _: entered.is_set()) == {}
        assert run_again(driver, healthy, until=quiet.__eq__) == quiet
    finally:
        release.set()
    finished = run(driver, [Release(0)])
    assert {row: len(output["tokens"]) for row, output in finished.items()} == dict.fromkeys(
        range(1, 16), 8
    )


@pytest.mark.parametrize(
    "options",
    [
        {"in_flight": 3, "prefix_caching": True},
        {"num_blocks": 7, "prefix_caching": True, "max_tokens": 16},
        {"shards": 2},
        {"stages": 2},
        {"speculation": PromptLookup(4, 1, 3), "shards": 2},
    ],
    ids=["three steps in flight", "preemption", "two shards", "a pipeline", "drafts"],
)
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_masks_that_are_late_at_random_change_no_token_or_logprob(
    tiny_model, monkeypatch, name, options
):
    structures = [{"regex": "(ab|c)*"}, {"regex": "[ab]{9}c*"}, AMBIGUOUS, None]
    commands = [
        admit(
            row,
            structures[row % 4],
            tokens=[1, 2, 40][row % 3],
            prompt=[5] * (30 + row % 5),
            logprobs=2,
            min_tokens=30,
            max_tokens=40,
            **({"prompt_logprobs": 1} if row % 2 else {}),
        )
        for row in range(9)
    ]
    expected = run(start(tiny_model(name))[0], commands)
    assert not any(output["error"] for output in expected.values())
    late = make_masks_late(monkeypatch, share=0.2)
    driver, scheduler = start(tiny_model(name), **options)
    assert run(driver, commands) == expected
    assert run_again(driver, commands) == expected  # It reads what is left in the prefix cache.
    assert len(late) > 10
    assert scheduler.load.blocks_in_use == 0
    assert (scheduler.load.preemptions > 0) == ("num_blocks" in options)
    assert (scheduler.load.accepted > 0) == ("speculation" in options)


@pytest.mark.long
@pytest.mark.parametrize("options", [{"backend": "jax"}, {"device": "cuda"}], ids=["jax", "cuda"])
def test_late_masks_change_nothing_on_the_other_devices(tiny_model, monkeypatch, options):
    """These samplers keep each row's history on the device, where a late row must add nothing."""
    replica = LocalShards(
        tiny_model("llama"),
        vocabulary=three_letters(),
        max_num_seqs=4,
        max_num_batched_tokens=16,
        **options,
    )
    info = replica.runners[0].info
    limits = SchedulerLimits(
        max_rows=4,
        max_tokens=16,
        max_logits=4,
        num_blocks=info.num_blocks,
        block_size=info.block_size,
    )
    driver = Driver(Scheduler(limits), replica, 2)
    commands = [
        admit(row, structure, logprobs=2, frequency_penalty=1, logprobs_mode="processed_logprobs")
        for row, structure in enumerate([{"regex": "[abc]{9}"}, {"regex": "(ab|c){9}"}, None])
    ]
    expected = run(driver, commands)
    assert [len(output["tokens"]) for output in expected.values()] == [8, 8, 8]
    late = make_masks_late(monkeypatch, share=0.4)
    assert run_again(driver, commands) == expected
    assert len(late) > 3


def test_a_slow_grammar_draws_the_same_tokens(tiny_model, monkeypatch):
    commands = [admit(0, AMBIGUOUS, 12), admit(1, {"regex": "(ab|c)*"}, 12), admit(2, None, 12)]
    driver, _ = start(tiny_model("llama"), shards=2)
    expected = run(driver, commands)
    monkeypatch.setattr(mask_scheduler._MaskQueue, "is_slow", True)
    assert run_again(driver, commands) == expected


def test_rows_that_are_always_late_take_turns_beside_another(tiny_model, monkeypatch):
    hostile = [admit(row, AMBIGUOUS, 10) for row in range(16)]
    driver, scheduler = start(tiny_model("llama"))
    expected = run(driver, hostile)
    masks = mask_scheduler.MaskScheduler.masks
    asked = set()

    def late_at_first(self, positions):
        made = masks(self, positions)
        places = [(state, length) for state, _, length, _ in positions]
        made = [x if at in asked else MASK_PENDING for x, at in zip(made, places, strict=True)]
        asked.update(places)
        return made

    monkeypatch.setattr(mask_scheduler.MaskScheduler, "masks", late_at_first)
    schedule = scheduler.schedule
    retried = []

    def counting():
        step = schedule()
        if step:
            retried.extend([len(step.retried)] if 120 in scheduler._running else [])
        return step

    monkeypatch.setattr(scheduler, "schedule", counting)
    outputs = run_again(driver, [*hostile, admit(20, None, 60)])
    assert {row: outputs[row] for row in range(16)} == expected
    # All may come back at once the first time, when nothing shows yet that they are slow.
    assert sum(retried[20:]) > 5
    assert max(retried[20:]) == 1
