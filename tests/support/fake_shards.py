"""The real runner over a model that can be checked by hand."""

import pickle
from collections import deque

import numpy as np

from samplepool.sampling import create_sampler
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.messages import ShardInfo, ShardSpec, merge_stages
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner

VOCAB = 23
BLOCK = 4
POISON = 22


def next_token(history):
    """It depends on the whole history, and often repeats, so that some drafts are right."""
    digest = sum(token * index for index, token in enumerate(history, 1))
    return history[-2] % POISON if len(history) > 1 and digest % 5 else digest % POISON


class CheckedPools:
    """One stage's window blocks and states. Each entry holds the whole history that made it."""

    def __init__(self, limits):
        self.window = limits.window
        self.has_states = limits.num_states > 0
        self.tokens = np.full((limits.num_blocks, BLOCK), -1)
        self.keys = [[None] * BLOCK for _ in range(limits.num_window_blocks)]
        self.states = [[], *[None] * (limits.num_states - 1)]
        self.reruns = 0

    def run(self, batch):
        if not (self.window or self.has_states):
            return
        blocks = batch.block_tables[batch.slots, batch.positions // BLOCK]
        self.tokens[blocks, batch.positions % BLOCK] = batch.token_ids
        histories = [
            self.tokens[batch.block_tables[slot]].ravel()[: position + 1].tolist()
            for slot, position in zip(batch.slots, batch.positions, strict=True)
        ]
        if self.window:
            self._attend(batch.window_tables[batch.slots], histories)
        if self.has_states and histories:
            self._recur(batch.slots.tolist(), batch.states.tolist(), histories)

    def _attend(self, tables, histories):
        """As in the kernels, all of a step's keys are written before any is read."""
        for table, history in zip(tables, histories, strict=True):
            index, offset = divmod(len(history) - 1, BLOCK)
            assert table[index]
            self.keys[table[index]][offset] = history
        for table, history in zip(tables, histories, strict=True):
            for seen in range(max(len(history) - self.window, 0), len(history)):
                assert self.keys[table[seen // BLOCK]][seen % BLOCK] == history[: seen + 1]

    def _recur(self, slots, pairs, histories):
        writers = {written: slot for slot, (_, written) in zip(slots, pairs, strict=True)}
        for slot, (read, written), history in zip(slots, pairs, histories, strict=True):
            # Rows run in any order, so none may touch a state that another one writes.
            assert all(writers.get(state, slot) == slot for state in (read, written) if state)
            assert self.states[read] == (history[:-1] if written else history)
            self.reruns += not written
            if written:
                self.states[written] = history


class FakeShards:
    """Caches each token where its keys would go, so a mix-up of blocks changes the output."""

    def __init__(self, limits, vocabulary=None, sampler="reference"):
        self.limits = limits
        self.pools = CheckedPools(limits)
        self.relay_pools = CheckedPools(limits)
        self.steps = []
        self.queue = deque()
        self.controls = []
        self.cache = np.full((limits.num_blocks, BLOCK), -1)
        self.info = ShardInfo(
            device_kind="fake",
            block_size=BLOCK,
            num_blocks=limits.num_blocks,
            window=limits.window,
            num_window_blocks=limits.num_window_blocks,
            num_states=limits.num_states,
            vocabulary=range(VOCAB),
            weight_bytes=0,
        )
        self.spec = spec = ShardSpec(
            model="",
            folder="",
            max_model_len=4000,
            max_num_seqs=limits.max_rows,
            max_num_batched_tokens=limits.max_tokens,
        )
        self.relay = StageRunner(spec, self, StepMeter()) if limits.stages > 1 else None
        self.runner = Runner(
            spec,
            vocabulary=vocabulary or Vocabulary(VOCAB, VOCAB),
            plugins=Plugins(),
            backend=self,
            sampler=create_sampler(sampler),
            meter=StepMeter(),
        )

    def execute(self, batch, hidden=None):
        self.last_batch = batch
        assert len(batch.token_ids) <= self.limits.max_tokens
        assert len(batch.sampled) <= self.limits.max_logits
        if hidden is not None:  # The first stage has to have run the very same tokens.
            assert hidden.tolist() == [*batch.token_ids, *batch.positions]
        elif self.relay:
            self.relay_pools.run(batch)
            return np.concatenate([batch.token_ids, batch.positions])
        self.pools.run(batch)
        blocks = batch.block_tables[batch.slots, batch.positions // BLOCK]
        assert blocks.all()
        self.cache[blocks, batch.positions % BLOCK] = batch.token_ids
        logits = np.zeros((len(batch.sampled), VOCAB), np.float32)
        for row, at in enumerate(batch.sampled):
            history = self.cache[batch.block_tables[batch.slots[at]]].ravel()
            history = history[: batch.positions[at] + 1].tolist()
            logits[row, next_token(history)] = np.nan if POISON in history else 1
        return logits

    def routed_experts(self, tokens):
        """A stage has one router, which picks the token's id and its position."""
        assert tokens == len(self.last_batch.token_ids)
        return np.stack([self.last_batch.token_ids, self.last_batch.positions], axis=1)[:, None]

    def submit(self, step):
        self.steps.append(step)
        self.queue.append(pickle.dumps(step))

    def collect(self):
        step = self.queue.popleft()
        if not self.relay:
            return self.runner.step(pickle.loads(step))
        hidden, earlier = self.relay.step(pickle.loads(step))
        return merge_stages(self.runner.step(pickle.loads(step), hidden), [earlier])

    def control(self, control):
        assert not self.queue, "a control message has to come between steps"
        for runner in filter(None, [self.relay, self.runner]):
            assert runner.control(control) == control.number
        self.controls.append(control)

    def check(self):
        assert not self.queue
