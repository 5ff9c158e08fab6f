"""The driver, scheduler and runner, over a model that can be checked by hand."""

import pickle
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from fake_shards import BLOCK, POISON, VOCAB, FakeShards, next_token
from hypothesis import given, settings
from hypothesis import strategies as st

from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit, Flow, Release
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.sampling.results import GrammarFailure
from samplepool.workers.messages import Control, Step, StepResult, merge_results

SMALL = SchedulerLimits(max_rows=4, max_tokens=64, max_logits=4, block_size=BLOCK, num_blocks=9)


def make_driver(
    rows=8, tokens=64, blocks=64, caching=False, in_flight=2, spare=0, lookup=None, stages=1
):
    limits = SchedulerLimits(
        max_rows=rows,
        max_tokens=tokens,
        max_logits=rows + spare,
        block_size=BLOCK,
        num_blocks=blocks + 1,
        prefix_caching=caching,
        speculation=lookup,
        stages=stages,
    )
    shards = FakeShards(limits)
    return Driver(Scheduler(limits), shards, in_flight), shards


def admit(row, prompt, max_tokens, ends=(), output=(), scored=None, **fields):
    params = SamplingParams(temperature=0, logprobs=1, prompt_logprobs=1, **fields)
    return Admit(row, SamplingRequest(params, prompt, output), max_tokens, frozenset(ends), scored)


def expected_output(command):
    prompt, output = list(command.request.prompt_token_ids), []
    while len(output) < command.max_tokens and not command.end_token_ids.intersection(output):
        output.append(next_token(prompt + output))
    return output


def run(driver, commands_by_step, scores=None):
    """`scores` is filled with the likeliest token at each place of a prompt."""
    outputs, errors = defaultdict(list), {}
    for step in range(20_000):
        report = driver.step(commands_by_step.get(step, []))
        for progress in report.progress:
            assert progress.index == len(outputs[progress.row])
            outputs[progress.row] += progress.token_ids
            for token, details in zip(progress.token_ids, progress.details, strict=False):
                assert details.logprobs.top_token_ids == [token]
            assert len(progress.details) >= len(progress.token_ids)
            for index, logprobs in enumerate(progress.prompt_logprobs, progress.prompt_index):
                scores[progress.row].append((index, *logprobs.top_token_ids))
            if progress.error:
                errors[progress.row] = progress.error
        if not report.busy and step >= max(commands_by_step):
            assert (report.load.blocks_in_use, report.load.running, report.load.waiting) == (
                0,
                0,
                0,
            )
            return outputs, errors, report.load
    raise AssertionError("the driver never finished")


@pytest.mark.slow
@settings(max_examples=400)
@given(
    rows=st.integers(1, 8),
    tokens=st.integers(1, 24),
    blocks=st.integers(10, 30),
    caching=st.booleans(),
    in_flight=st.integers(1, 4),
    stages=st.sampled_from([1, 1, 2, 3]),
    spare=st.integers(0, 6),
    lookup=st.sampled_from([None, None, PromptLookup(1, 1, 1), PromptLookup(6, 1, 3)]),
    seed=st.integers(0, 2**32),
)
def test_every_request_gets_its_own_tokens_and_every_block_comes_back(seed, **limits):
    rng, commands, admitted, aborted = np.random.default_rng(seed), defaultdict(list), [], set()
    stem = rng.integers(POISON, size=16).tolist()
    for row in range(14):
        prompt = stem[: rng.integers(17)] + rng.integers(VOCAB, size=rng.integers(1, 4)).tolist()
        scored = int(rng.integers(1, len(prompt) + 1)) if rng.random() < 0.4 else None
        most = int(rng.integers(1, 22)) * (scored is None or rng.random() < 0.7)
        admitted.append(admit(row, prompt, most, ends=[rng.integers(VOCAB)], scored=scored))
        flow = Flow(int(rng.random() < 0.2), "ab"[rng.integers(2)], int(rng.integers(2)))
        admitted[-1] = replace(admitted[-1], flow=flow)
        commands[arrival := rng.integers(30)].append(admitted[-1])
        if rng.random() < 0.2:
            aborted.add(row)
            commands[arrival + rng.integers(12)].append(Release(row))
    paused_at = rng.integers(30)
    commands[paused_at].append(Control(number=1, paused=True))
    commands[paused_at + rng.integers(6)].append(Control(number=2, cache_salt=b"new"))

    scores = defaultdict(list)
    outputs, errors, _ = run(make_driver(**limits)[0], commands, scores)
    for command in admitted:
        row, prompt = command.row, command.request.prompt_token_ids
        places = range(command.score_from or len(prompt), len(prompt))
        sound = [(at, next_token(prompt[:at])) for at in places if POISON not in prompt[:at]]
        assert scores[row] == (sound[: len(scores[row])] if row in aborted else sound)
        poisoned = POISON in prompt if command.max_tokens else len(sound) < len(places)
        expected = [] if poisoned else expected_output(command)
        assert outputs[row] == (expected[: len(outputs[row])] if row in aborted else expected)
        assert row in aborted or (row in errors) == poisoned


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("lookup", [None, PromptLookup(6, 1, 3)])
def test_the_experts_of_every_token_are_reported_for_the_rows_that_ask(stages, lookup):
    driver, shards = make_driver(
        tokens=7, blocks=16, caching=True, spare=4, lookup=lookup, stages=stages
    )
    prompt = [3, 4, 5] * 5
    run(driver, {0: [admit(0, prompt, 1)]})
    first_wanted = {1: 0, 2: 0, 3: 9}
    asking = [
        replace(admit(row, prompt, 30, return_routed_experts=True), experts_from=first)
        for row, first in first_wanted.items()
    ]
    reports = [driver.step([*asking, admit(4, prompt, 30)])]
    while reports[-1].busy:
        reports.append(driver.step([]))

    seen = defaultdict(dict)
    for report in reports:
        for row, part in report.routed_experts.items():
            seen[row].update(enumerate(part.ids.tolist(), part.position))
    history = prompt + expected_output(asking[0])[:-1]
    expected = [[[token, at]] * stages for at, token in enumerate(history)]
    assert seen.keys() == first_wanted.keys()
    for row, first in first_wanted.items():
        assert [seen[row][at] for at in range(first, len(history))] == expected[first:]
    joins = [join for step in shards.steps for join in step.joined if join.row in first_wanted]
    assert next(join.computed for join in joins if join.row == 3) == 8
    # A preempted row takes from the prefix cache what it has reported.
    assert any(join.request.output_token_ids and join.computed > 8 for join in joins)


def test_a_preempted_row_joins_again_with_its_history():
    driver, shards = make_driver(blocks=10)
    commands = [admit(row, [row + 1] * 4, 30) for row in range(3)]
    outputs, _, load = run(driver, {0: commands})
    assert load.preemptions > 0
    assert any(join.request.output_token_ids for step in shards.steps for join in step.joined)
    assert [outputs[row] for row in range(3)] == [expected_output(c) for c in commands]


def test_drafts_save_steps_and_stop_at_the_limit():
    command = admit(0, [3, 4], 200)
    driver, shards = make_driver(spare=8, lookup=PromptLookup(6, 1, 3))
    outputs, _, load = run(driver, {0: [command]})
    assert outputs[0] == expected_output(command)
    assert 20 < load.accepted < load.drafted
    assert len(shards.steps) == 200 - load.accepted


def test_a_pipeline_keeps_a_micro_batch_in_each_stage():
    driver, shards = make_driver(rows=6, in_flight=4, stages=3)
    driver.step([admit(row, [row + 1], 30) for row in range(6)])
    for _ in range(20):
        assert len(driver.step([]).progress) == 2
        assert len(shards.queue) == 3


def test_a_row_waits_for_its_grammar_while_later_ones_run():
    scheduler = Scheduler(SMALL)
    for row in (0, 1):
        scheduler.add(admit(row, [1], 1, structured_outputs={"regex": "a"}))
    scheduler.add(admit(2, [1], 1))
    step = scheduler.schedule()
    assert (list(step.new_grammars), [join.row for join in step.joined]) == ([0, 1], [2])
    scheduler.update(StepResult(0, 0, tokens={2: [1]}))
    assert (scheduler.schedule().joined, scheduler.schedule(), scheduler.load.waiting) == (
        [],
        None,
        2,
    )

    # A grammar counts once every shard has it.
    states = {0: None, 1: None}, {1: GrammarFailure("no")}
    [failed] = scheduler.update(
        merge_results([StepResult(0, 1, compiled_grammars=x) for x in states])
    )
    step = scheduler.schedule()
    assert (failed.row, failed.error, step.dropped_grammars, step.joined) == (1, "no", [1], [])
    scheduler.update(StepResult(0, 2, compiled_grammars={0: None}))
    assert [join.row for join in scheduler.schedule().joined] == [0]


def test_a_row_admitted_with_output_goes_on_from_it():
    expected = expected_output(admit(0, [3, 4], 9))
    driver, _ = make_driver()
    [progress] = driver.step([admit(0, [3, 4], 9, output=expected[:5])]).progress
    assert (progress.index, progress.token_ids) == (5, expected[5:6])


def test_a_long_prompt_is_chunked_and_does_not_stall_a_decoding_row():
    driver, shards = make_driver(tokens=8, in_flight=1)
    driver.step([admit(0, [1], 30)])
    reports = [driver.step([admit(1, [2] * 70, 1)] if step == 0 else []) for step in range(10)]
    assert [step.chunks for step in shards.steps[1:]] == [{1: 7}] * 10
    assert [[p.row for p in report.progress] for report in reports] == [[0]] * 9 + [[0, 1]]


def test_a_decode_steps_message_does_not_grow_with_rows_or_histories():
    sizes = []
    for rows, length in ((1, 1), (8, 1001)):
        driver, shards = make_driver(tokens=10_000, blocks=3000)
        run(driver, {0: [admit(row, [1] * length, 3) for row in range(rows)]})
        sizes.append(len(pickle.dumps(shards.steps[1])))
    assert sizes[0] == sizes[1]


def test_blocks_stay_held_until_their_last_step_has_returned():
    scheduler = Scheduler(SMALL)
    scheduler.add(admit(0, [1] * 5, 9))
    steps = [scheduler.schedule(), scheduler.schedule()]
    scheduler.remove(0)
    for step, held in zip(steps, (2, 0), strict=True):
        assert scheduler.update(StepResult(step.epoch, step.number, tokens={0: (1,)})) == []
        assert scheduler.load.blocks_in_use == held


def test_a_stale_or_repeated_result_does_nothing():
    scheduler = Scheduler(SMALL, epoch=2)
    scheduler.add(admit(0, [1], 9))
    scheduler.schedule(), scheduler.schedule()
    results = [
        StepResult(epoch, 0, tokens={0: (token,)}) for epoch, token in ((1, 5), (2, 6), (2, 7))
    ]
    assert [[p.token_ids for p in scheduler.update(r)] for r in results] == [[], [[6]], []]


def test_a_shared_prefix_is_computed_once_and_a_failed_rows_is_not_kept():
    for last, hits in ((1, 16), (POISON, 0)):
        commands = {0: [admit(0, [5] * 16 + [last], 2)], 9: [admit(1, [5] * 18, 2)]}
        outputs, _, load = run(make_driver(caching=True, tokens=8)[0], commands)
        assert load.prefix_hits == hits
        assert outputs[1] == expected_output(commands[9][0])


def test_choices_that_arrive_together_compute_and_hold_their_prompt_once():
    prompt, (driver, shards) = list(range(20)) * 2 + [3], make_driver(caching=True, tokens=16)
    choices, stranger = [admit(row, prompt, 3) for row in range(6)], admit(6, [9, 9], 3)
    reports = [driver.step([*choices, stranger])]
    while reports[-1].busy:
        reports.append(driver.step([]))
    joins = [(join.row, join.computed) for step in shards.steps for join in step.joined]
    assert joins == [(0, 0), (6, 0), *((row, 40) for row in range(1, 6))]
    assert max(report.load.blocks_in_use for report in reports) <= 40 // BLOCK + 7


def test_a_choice_goes_on_when_the_one_that_it_waits_for_is_aborted():
    choices = [admit(row, list(range(20)) * 2, 3) for row in range(3)]
    outputs, _, load = run(make_driver(caching=True, tokens=8)[0], {0: choices, 1: [Release(0)]})
    assert [outputs[1], outputs[2]] == [expected_output(choices[0])] * 2
    assert load.prefix_hits >= 36


def test_a_control_message_waits_for_the_steps_in_flight_and_reaches_every_stage():
    driver, shards = make_driver(in_flight=3, stages=2)
    driver.step([admit(row, [row + 1], 30) for row in range(4)])
    submitted, pause = len(shards.steps), Control(number=1, paused=True)
    assert shards.queue
    reports = [driver.step([pause])]
    while reports[-1].busy:
        reports.append(driver.step([]))
    assert [report.acknowledged for report in reports] == [0] * (len(reports) - 1) + [1]
    assert (len(shards.steps), list(shards.queue), shards.controls) == (submitted, [], [pause])
    for runner in (shards.relay, shards.runner):
        with pytest.raises(RuntimeError, match="while the shard was paused"):
            runner.step(Step(epoch=0, number=submitted))


@pytest.mark.slow
@settings(max_examples=200)
@given(at=st.integers(1, 40), blocks=st.integers(10, 40), in_flight=st.integers(1, 3))
def test_no_block_from_before_a_new_salt_is_shared_after_it(at, blocks, in_flight):
    """The rows may be prefilling, decoding, preempted or finished when the salt changes."""
    driver, shards = make_driver(caching=True, tokens=6, blocks=blocks, in_flight=in_flight)
    rows = [admit(row, [5] * 13 + [row % 2], 24) for row in range(4)]
    written_since, is_salted = set(), False
    execute, control, submit = shards.execute, shards.control, shards.submit

    def noting_writes(batch, hidden):
        if is_salted:
            positions = batch.positions[batch.positions % BLOCK == 0]
            slots = batch.slots[batch.positions % BLOCK == 0]
            written_since.update(batch.block_tables[slots, positions // BLOCK].tolist())
        return execute(batch, hidden)

    def noting_salt(message):
        nonlocal is_salted
        is_salted = True
        control(message)

    def checking_joins(step):
        for join in step.joined if is_salted else ():
            assert written_since.issuperset(step.new_blocks[join.row][: join.computed // BLOCK])
        submit(step)

    shards.execute, shards.control, shards.submit = noting_writes, noting_salt, checking_joins
    commands = {0: rows[:2], at: [Control(number=1, cache_salt=b"new")], at + 8: rows[2:]}
    outputs, _, _ = run(driver, commands)
    assert [outputs[row] for row in range(4)] == list(map(expected_output, rows))
