"""The driver, scheduler and runner, over a model that can be checked by hand."""

import pickle
from collections import defaultdict, deque

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from samplepool.cluster.driver import Driver
from samplepool.cluster.messages import Admit, Release
from samplepool.cluster.scheduler import Limits, Scheduler
from samplepool.sampling import SamplingParams, SamplingRequest, create_sampler
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import ShardInfo, ShardSpec, StepResult
from samplepool.workers.runner import Runner

VOCAB, BLOCK, POISON = 23, 4, 22


def next_token(history):
    return sum(token * index for index, token in enumerate(history, 1)) % (VOCAB - 1)


class FakeShards:
    """Caches each token where its keys would go, so a mix-up of blocks changes the output."""

    def __init__(self, limits):
        self.limits, self.steps, self.queue = limits, [], deque()
        self.cache = np.full((limits.num_blocks, BLOCK), -1)
        self.info = ShardInfo("fake", BLOCK, limits.num_blocks, range(VOCAB), 0)
        spec = ShardSpec("", None, "", 1, 1, 4000, limits.max_rows, limits.max_tokens, None)
        self.runner = Runner(
            spec, Vocabulary(VOCAB, VOCAB), Plugins(), self, create_sampler("reference")
        )

    def execute(self, batch):
        assert len(batch.token_ids) <= self.limits.max_tokens
        blocks = batch.block_tables[batch.slots, batch.positions // BLOCK]
        assert blocks.all()
        self.cache[blocks, batch.positions % BLOCK] = batch.token_ids
        logits = np.zeros((len(batch.sampled), VOCAB))
        for row, at in enumerate(batch.sampled):
            history = self.cache[batch.block_tables[batch.slots[at]]].ravel()
            history = history[: batch.positions[at] + 1].tolist()
            logits[row, next_token(history)] = np.nan if POISON in history else 1
        return logits

    def submit(self, step):
        self.steps.append(step)
        self.queue.append(pickle.dumps(step))

    def collect(self):
        return self.runner.step(pickle.loads(self.queue.popleft()))

    def check(self):
        assert not self.queue


def make_driver(rows=8, tokens=64, blocks=64, caching=False, in_flight=2, spare=0, lookup=None):
    limits = Limits(rows, tokens, BLOCK, blocks + 1, caching, rows + spare, lookup)
    shards = FakeShards(limits)
    return Driver(Scheduler(limits), shards, in_flight), shards


def admit(row, prompt, max_tokens, ends=(), output=()):
    request = SamplingRequest(SamplingParams(temperature=0), prompt, output)
    return Admit(row, request, max_tokens, frozenset(ends))


def expected_output(command):
    prompt, output = list(command.request.prompt_token_ids), []
    while len(output) < command.max_tokens and not command.end_token_ids.intersection(output):
        output.append(next_token(prompt + output))
    return output


def run(driver, commands_by_step):
    outputs, errors = defaultdict(list), {}
    for step in range(20_000):
        report = driver.step(commands_by_step.get(step, []))
        for progress in report.progress:
            assert progress.index == len(outputs[progress.row])
            outputs[progress.row] += progress.token_ids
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


@settings(max_examples=300)
@given(
    rows=st.integers(1, 8),
    tokens=st.integers(1, 24),
    blocks=st.integers(10, 30),
    caching=st.booleans(),
    in_flight=st.integers(1, 4),
    seed=st.integers(0, 2**32),
)
def test_every_request_gets_its_own_tokens_and_every_block_comes_back(seed, **limits):
    rng, commands, admitted, aborted = np.random.default_rng(seed), defaultdict(list), [], set()
    stem = rng.integers(POISON, size=16).tolist()
    for row in range(14):
        prompt = stem[: rng.integers(17)] + rng.integers(VOCAB, size=rng.integers(1, 4)).tolist()
        admitted.append(admit(row, prompt, int(rng.integers(1, 22)), ends=[rng.integers(VOCAB)]))
        commands[arrival := rng.integers(30)].append(admitted[-1])
        if rng.random() < 0.2:
            aborted.add(row)
            commands[arrival + rng.integers(12)].append(Release(row))

    outputs, errors, _ = run(make_driver(**limits)[0], commands)
    for command in admitted:
        row, poisoned = command.row, POISON in command.request.prompt_token_ids
        expected = [] if poisoned else expected_output(command)
        assert outputs[row] == (expected[: len(outputs[row])] if row in aborted else expected)
        assert row in aborted or (row in errors) == poisoned


def test_a_preempted_row_joins_again_with_its_history():
    driver, shards = make_driver(blocks=10)
    commands = [admit(row, [row + 1] * 4, 30) for row in range(3)]
    outputs, _, load = run(driver, {0: commands})
    assert load.preemptions > 0
    assert any(join.request.output_token_ids for step in shards.steps for join in step.joined)
    assert [outputs[row] for row in range(3)] == [expected_output(c) for c in commands]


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
    scheduler = Scheduler(Limits(4, 64, BLOCK, 9, False, 4))
    scheduler.add(admit(0, [1] * 5, 9))
    steps = [scheduler.schedule(), scheduler.schedule()]
    scheduler.remove(0)
    for step, held in zip(steps, (2, 0), strict=True):
        assert scheduler.update(StepResult(step.epoch, step.number, {0: (1,)}, {})) == []
        assert scheduler.load.blocks_in_use == held


def test_a_stale_or_repeated_result_does_nothing():
    scheduler = Scheduler(Limits(4, 64, BLOCK, 9, False, 4), epoch=2)
    scheduler.add(admit(0, [1], 9))
    scheduler.schedule(), scheduler.schedule()
    results = [StepResult(epoch, 0, {0: (token,)}, {}) for epoch, token in ((1, 5), (2, 6), (2, 7))]
    assert [[p.token_ids for p in scheduler.update(r)] for r in results] == [[], [[6]], []]


def test_a_shared_prefix_is_computed_once_and_a_failed_rows_is_not_kept():
    for last, hits in ((1, 16), (POISON, 0)):
        commands = {0: [admit(0, [5] * 16 + [last], 2)], 9: [admit(1, [5] * 18, 2)]}
        outputs, _, load = run(make_driver(caching=True, tokens=8)[0], commands)
        assert load.prefix_hits == hits
        assert outputs[1] == expected_output(commands[9][0])
