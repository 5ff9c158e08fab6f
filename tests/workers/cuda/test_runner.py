"""Steps that overlap, and what one of them costs the host."""

import pickle
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from cuda_shards import ThreadPeers, counting_waits, cuda_spec, needs_interpreter
from fake_shards import BLOCK, POISON, VOCAB, FakeShards
from hypothesis import given, settings
from hypothesis import strategies as st
from triton_compile import recorded

from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.cluster.messages import Admit, Release
from samplepool.sampling import SamplingParams, SamplingRequest, create_sampler
from samplepool.sampling.cuda.transfers import DeviceEvent
from samplepool.sampling.plugins import Plugins
from samplepool.sampling.vocabulary import Vocabulary
from samplepool.workers.cuda.runner import CudaRunner
from samplepool.workers.cuda.shard import start
from samplepool.workers.cuda.target import find_target
from samplepool.workers.messages import Join, Step
from samplepool.workers.model_files import open_model
from samplepool.workers.models.split import Split
from samplepool.workers.step.meter import StepMeter

pytestmark = [pytest.mark.slow, needs_interpreter]


class StagedOnHost:
    """The reference sampler, with the calls of a staged one."""

    def __init__(self, logits, snapshot):
        self._result = create_sampler("reference").sample(logits.numpy(), snapshot)
        self.token_ids = self._result.token_ids

    def launch(self):
        pass

    def start_download(self):
        return DeviceEvent(torch.device("cpu"))

    def result(self):
        return self._result


class OverlappingShards(FakeShards):
    """A step that has been submitted is there in time to overlap, with the chance `punctual`."""

    def __init__(self, limits, punctual):
        super().__init__(limits)
        self.sizes = []
        self.overlapped = 0
        self._punctual = punctual
        self._rng = np.random.default_rng(0)
        sampler = create_sampler("reference")
        sampler.stage = StagedOnHost
        self.runner = CudaRunner(
            self.spec,
            vocabulary=Vocabulary(VOCAB, VOCAB),
            plugins=Plugins(),
            backend=self,
            sampler=sampler,
            meter=StepMeter(),
        )
        self._replies = self.runner.replies(self)

    def arrives_within(self, seconds):
        return self.queue and self._rng.random() < self._punctual

    def take(self):
        return (pickle.loads(self.queue.popleft()),)

    def execute(self, batch, hidden=None):
        self.sizes.append(len(batch.token_ids))
        for index in np.flatnonzero(batch.token_ids < 0):
            batch.token_ids[index] = batch.drawn[~batch.token_ids[index]]
            self.overlapped += 1
        return torch.from_numpy(super().execute(batch))

    def collect(self):
        return next(self._replies)


def arrivals(seed):
    """Some rows draw the poison, and so fail with their next steps already under way."""
    rng = np.random.default_rng(seed)
    commands = defaultdict(list)
    for row in range(12):
        prompt = rng.integers(POISON, size=rng.integers(1, 12)).tolist()
        params = SamplingParams(
            seed=row, temperature=0.3, frequency_penalty=0.1, logprobs=1, prompt_logprobs=1
        )
        score_from = 1 if row % 4 == 0 else None
        request = SamplingRequest(params, prompt)
        arrival = rng.integers(20)
        commands[arrival].append(Admit(row, request, 20, frozenset([row]), score_from))
        if row % 5 == 0:
            commands[arrival + rng.integers(12)].append(Release(row))
    return commands


def run(shards, in_flight, commands):
    driver = Driver(Scheduler(shards.limits), shards, in_flight)
    reports = []
    while len(reports) <= max(commands) or reports[-1].busy:
        reports.append(driver.step(commands.get(len(reports), [])))
    return [report.progress for report in reports]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    in_flight=st.integers(2, 4),
    max_tokens=st.integers(3, 24),
    num_blocks=st.integers(10, 40),
    prefix_caching=st.booleans(),
    speculation=st.sampled_from([None, None, PromptLookup(3, 1, 2)]),
)
def test_overlap_changes_no_result_and_its_timing_changes_no_batch(seed, in_flight, **drawn):
    limits = SchedulerLimits(max_rows=6, max_logits=9, block_size=BLOCK, **drawn)
    expected = run(FakeShards(limits), in_flight, arrivals(seed))
    early, mixed, late = (OverlappingShards(limits, punctual) for punctual in (1, 0.5, 0))
    for shards in (early, mixed, late):
        assert run(shards, in_flight, arrivals(seed)) == expected
    # The shards of a stage would hang in their gathers otherwise.
    assert early.sizes == mixed.sizes == late.sizes
    assert early.overlapped > late.overlapped


class QueuedSteps(list):
    def arrives_within(self, seconds):
        return bool(self)

    def take(self):
        return (self.pop(0),)


@pytest.mark.parametrize(
    ("shards", "fields", "sampler_launches", "sampler_gathers"),
    [
        # A top-k of 3 is to these 211 ids as one of 50 is to a real vocabulary: it needs no search.
        (1, {"top_k": 3, "top_p": 0.9}, 5, 0),
        (2, {"top_k": 3, "top_p": 0.9}, 5, 1),
        (2, {}, 5, 2),
    ],
)
def test_launches_gathers_and_waits_of_a_decode_step(
    shards, fields, sampler_launches, sampler_gathers, tiny_model
):
    folder = tiny_model("llama")
    spec = cuda_spec(folder, shards)
    peers = ThreadPeers(shards)
    join = Join(row=0, request=SamplingRequest(SamplingParams(seed=1, **fields), [5]))

    def begin(rank, peer):
        model, source = open_model(spec, Split(rank, shards))
        runner = start(spec, 0, target=find_target("auto"), peers=peer, model=model, source=source)
        steps = QueuedSteps([Step(epoch=0, number=0, joined=[join], new_blocks={0: [1]})])
        steps += [Step(epoch=0, number=number) for number in (1, 2)]
        replies = runner.replies(steps)
        next(replies)
        return model.shape.layers, replies

    layers, replies = zip(*peers.on_all(begin), strict=True)
    gathers_before = peers.gathers
    order = []  # Of the forward passes that have been launched when the host waits.
    with recorded() as launches, counting_waits() as wait:
        wait.side_effect = lambda _: order.append(sum(x.name == "embed" for x in launches))
        peers.on_all(lambda rank, _: next(replies[rank]))
    in_model = Counter(".workers." in launch.module for launch in launches)
    # Around the layers: the last step's tokens, the embedding, the last norm and the logits.
    assert in_model[True] == shards * (8 * layers[0] + 4)
    assert in_model[False] == shards * sampler_launches
    layer_gathers = 1 + 4 * layers[0] if shards > 1 else 0
    assert peers.gathers - gathers_before == layer_gathers + sampler_gathers
    assert order == [shards] * shards
