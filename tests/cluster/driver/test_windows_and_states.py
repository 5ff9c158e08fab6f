"""The pools of a sliding window and of recurrent states. The fake shards check every entry."""

import random
from collections import defaultdict
from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
from fake_shards import BLOCK, POISON, VOCAB, FakeShards, next_token
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit, Release
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.capacity import window_blocks
from samplepool.workers.messages import MASK_PENDING, Control

ANY_TEXT = {"regex": "[a-v]*"}
KINDS = pytest.mark.parametrize(
    "kind", [{"window": 9, "spare": 20}, {"states": 30}], ids=["window", "states"]
)


def letters():
    tokenizer = Tokenizer(models.BPE(dict(zip(ascii_lowercase, range(POISON), strict=False)), []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return Vocabulary(VOCAB, VOCAB, frozenset({POISON}), (), tokenizer.to_str())


class Replica:
    """`spare` is what the window's pool has beyond the least that a row needs."""

    def __init__(self, window=None, spare=0, states=0, blocks=200, in_flight=2, **limits):
        limits = SchedulerLimits(
            **{"max_rows": 8, "max_tokens": 16, "prefix_caching": True, **limits},
            max_logits=16,
            block_size=BLOCK,
            num_blocks=1 + blocks,
            window=window,
            num_window_blocks=1 + window_blocks(window, BLOCK) + spare if window else 0,
            num_states=states and 1 + states,
        )
        self.shards = FakeShards(limits, letters(), "cpu")  # The reference has no late masks.
        scheduler = Scheduler(limits)
        self.cache = scheduler._kv_cache
        self.driver = Driver(scheduler, self.shards, in_flight)
        self.held = []  # After each step: what rows hold of the window's pool, or of the states.

    def make_masks_late(self, seed, share):
        on_time = self.shards.runner._masks.masks
        rng = random.Random(seed)
        self.shards.runner._masks.masks = lambda positions: [
            MASK_PENDING if rng.random() < share else mask for mask in on_time(positions)
        ]

    def run(self, commands_by_step):
        """Each row's output, which is None if it failed."""
        outputs = defaultdict(list)
        for step in range(20_000):
            report = self.driver.step(commands_by_step.get(step, []))
            self.load = report.load
            self.held.append((self.cache.window or self.cache.states).pool.in_use)
            for news in report.progress:
                outputs[news.row] = None if news.error else [*outputs[news.row], *news.token_ids]
            if not report.busy and step >= max(commands_by_step):
                assert report.load.cache_usage == 0
                return outputs
        raise AssertionError("the driver never finished")

    def finish(self, *commands):
        """Run them to their ends. Returns how many tokens each one found in the prefix cache."""
        before = len(self.shards.steps)
        assert self.run({0: commands}) == {x.row: expected_output(x) for x in commands}
        return [join.computed for step in self.shards.steps[before:] for join in step.joined]


def admit(row, prompt, max_tokens, **fields):
    request = SamplingRequest(SamplingParams(temperature=0, **fields), prompt)
    return Admit(row, request, max_tokens, frozenset())


def expected_output(command):
    history = list(command.request.prompt_token_ids)
    for _ in range(command.max_tokens):
        history.append(next_token(history))
    return history[len(command.request.prompt_token_ids) :]


def text(seed, length):
    return np.random.default_rng(seed).integers(POISON, size=length).tolist()


def random_request(rng, row, stems):
    """Some share a prefix or all of a prompt, fail, have a grammar, or bring their output."""
    own = rng.integers(VOCAB, size=rng.choice([0, 1, 3])).tolist()
    prompt = stems[rng.integers(2)][: rng.choice([1, 8, 13, 21, 30])] + own
    grammar = ANY_TEXT if rng.random() < 0.3 else None
    command = admit(row, prompt, int(rng.integers(1, 25)), structured_outputs=grammar)
    if rng.random() < 0.3:
        output = [token if rng.random() < 0.9 else 0 for token in expected_output(command)]
        return replace(command, given_token_ids=output)
    return command


@pytest.mark.slow
@settings(max_examples=150)
@given(
    kind=st.sampled_from(["window", "states", "both"]),
    window=st.integers(1, 14),
    spare=st.sampled_from([0, 1, 3, 8, 30]),
    states=st.sampled_from([4, 5, 9, 25]),
    blocks=st.sampled_from([15, 25, 80]),
    max_rows=st.integers(1, 8),
    max_tokens=st.integers(1, 24),
    prefix_caching=st.sampled_from([True, True, False]),
    in_flight=st.integers(1, 4),
    stages=st.sampled_from([1, 1, 2, 3]),
    speculation=st.sampled_from([None, PromptLookup(1, 1, 1), PromptLookup(6, 1, 3)]),
    seed=st.integers(0, 2**32),
)
def test_every_token_finds_its_own_window_and_state(kind, window, states, seed, **limits):
    rng = np.random.default_rng(seed)
    stems = [text(seed, 30), text(seed + 1, 30)]
    requests = [random_request(rng, row, stems) for row in range(12)]
    commands = defaultdict(list)
    aborted = set()
    for command in requests:
        commands[arrival := rng.integers(40)].append(command)
        if rng.random() < 0.15:
            aborted.add(command.row)
            commands[arrival + rng.integers(12)].append(Release(command.row))
    commands[rng.integers(60)].append(Control(number=1, cache_salt=b"new"))
    window = None if kind == "states" else window
    replica = Replica(window=window, states=0 if kind == "window" else states, **limits)
    replica.make_masks_late(seed, share=0.25)

    outputs = replica.run(commands)
    for command in requests:
        output = outputs[command.row]
        if POISON in command.request.prompt_token_ids:
            assert output is None or (command.row in aborted and not output)
        else:
            expected = expected_output(command)
            assert output == (expected[: len(output)] if command.row in aborted else expected)


def test_a_long_row_holds_only_its_window_and_the_chunks_in_flight():
    replica = Replica(window=9, spare=150)
    replica.finish(admit(0, text(0, 300), 300))
    assert max(replica.held) <= 3 + 2 * 16 // BLOCK
    assert max(replica.held[-290:]) <= 4


def test_rows_whose_windows_just_fit_are_not_preempted():
    replica = Replica(window=9, spare=3 * 3, max_rows=4, in_flight=3)
    replica.finish(*(admit(row, text(row, 20 + row), 150) for row in range(4)))
    assert replica.load.preemptions == 0


def test_a_long_row_holds_two_states_and_leaves_two_snapshots():
    replica = Replica(states=30)
    replica.finish(admit(0, text(0, 301), 300))
    assert max(replica.held) == 2
    assert len(replica.cache.states.pool._evictable) == 2


def test_a_hit_needs_only_the_windows_last_blocks():
    replica = Replica(window=9, spare=2)
    prompt = text(0, 101)
    assert replica.finish(admit(0, prompt, 2)) == [0]
    assert replica.finish(admit(1, prompt, 2)) == [100]
    assert replica.finish(admit(2, prompt[:50], 2)) == [0]  # That window was evicted long ago.


@KINDS
def test_choices_compute_their_prompt_once(kind):
    choices = [admit(row, text(0, 43), 9) for row in range(5)]
    assert Replica(**kind).finish(*choices) == [0, 40, 40, 40, 40]


@KINDS
def test_a_chats_next_turn_goes_on_from_the_last_answer(kind):
    replica = Replica(**kind)
    first = admit(0, text(0, 10), 30)
    replica.finish(first)
    assert replica.finish(admit(1, text(0, 10) + expected_output(first) + [1, 2], 3)) == [36]


def test_the_second_row_with_a_system_prompt_leaves_its_state_for_the_rest():
    requests = [admit(row, text(9, 40) + [row] * 9, 3) for row in range(5)]
    assert Replica(states=30).finish(*requests) == [0, 0, 40, 40, 40]


@KINDS
def test_a_failed_rows_prefix_is_not_kept(kind):
    replica = Replica(**kind)
    assert replica.run({0: [admit(0, [5] * 16 + [POISON], 2)]}) == {0: None}
    assert replica.finish(admit(1, [5] * 18, 2)) == [0]


def test_given_output_that_holds_runs_once_and_in_few_steps():
    replica = Replica(states=4)
    command = admit(0, [3, 4], 100)
    replica.finish(replace(command, given_token_ids=expected_output(command)))
    assert len(replica.shards.steps) == 7
    assert not any(step.rewound for step in replica.shards.steps)


def test_refused_drafts_cost_a_state_no_step():
    replica = Replica(states=4, speculation=PromptLookup(6, 1, 3))
    replica.finish(admit(0, [3, 4], 200))
    assert 20 < replica.load.accepted < replica.load.drafted
    assert len(replica.shards.steps) == 200 - replica.load.accepted


def test_a_token_with_a_late_mask_goes_into_the_state_once():
    replica = Replica(states=4, in_flight=3)
    replica.make_masks_late(seed=0, share=0.5)
    replica.finish(admit(0, [3, 4], 40, structured_outputs=ANY_TEXT))
    assert replica.shards.pools.reruns > 20
