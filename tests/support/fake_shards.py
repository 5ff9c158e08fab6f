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


class FakeShards:
    """Caches each token where its keys would go, so a mix-up of blocks changes the output."""

    def __init__(self, limits):
        self.limits = limits
        self.steps = []
        self.queue = deque()
        self.controls = []
        self.cache = np.full((limits.num_blocks, BLOCK), -1)
        self.info = ShardInfo(
            device_kind="fake",
            block_size=BLOCK,
            num_blocks=limits.num_blocks,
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
            vocabulary=Vocabulary(VOCAB, VOCAB),
            plugins=Plugins(),
            backend=self,
            sampler=create_sampler("reference"),
            meter=StepMeter(),
        )

    def execute(self, batch, hidden=None):
        self.last_batch = batch
        assert len(batch.token_ids) <= self.limits.max_tokens
        assert len(batch.sampled) <= self.limits.max_logits
        if hidden is not None:  # The first stage has to have run the very same tokens.
            assert hidden.tolist() == [*batch.token_ids, *batch.positions]
        elif self.relay:
            return np.concatenate([batch.token_ids, batch.positions])
        blocks = batch.block_tables[batch.slots, batch.positions // BLOCK]
        assert blocks.all()
        self.cache[blocks, batch.positions % BLOCK] = batch.token_ids
        logits = np.zeros((len(batch.sampled), VOCAB))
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
