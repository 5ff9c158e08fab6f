"""Grammars must not hold up a shard's steps."""

import threading

from local_shards import LocalShards
from tokenizers import Tokenizer, decoders, models

from samplepool.cluster.driver.limits import SchedulerLimits
from samplepool.cluster.driver.loop import Driver
from samplepool.cluster.driver.scheduler import Scheduler
from samplepool.cluster.messages import Admit
from samplepool.sampling import SamplingParams, SamplingRequest
from samplepool.sampling.grammar import grammar
from samplepool.sampling.vocabulary import Vocabulary


def start(folder):
    letters = Tokenizer(models.BPE({"a": 0, "b": 1, "<end>": 2}, []))
    letters.decoder = decoders.ByteLevel()
    letters.add_special_tokens(["<end>"])
    shards = LocalShards(
        folder, vocabulary=Vocabulary(211, 3, frozenset({2}), (), letters.to_str())
    )
    limits = SchedulerLimits(max_rows=8, max_tokens=64, max_logits=8, block_size=32, num_blocks=65)
    return Driver(Scheduler(limits), shards, 2), shards.runners[0]


def admit(row, **fields):
    return Admit(row, SamplingRequest(SamplingParams(**fields), [1]), 4, frozenset())


def drain(driver, commands, until):
    outputs = {}
    while len(outputs.get(until, ())) < 4:
        for progress in driver.step(commands).progress:
            outputs.setdefault(progress.row, []).extend(progress.token_ids)
        commands = []
    return outputs


def test_other_rows_run_while_a_grammar_compiles_once(tiny_model, monkeypatch):
    release, built, build = threading.Event(), [], grammar.Grammars.build

    def slow_build(self, spec):
        built.append(spec.regex)
        assert spec.regex != "a+b" * 3 or release.wait(60)
        return build(self, spec)

    monkeypatch.setattr(grammar.Grammars, "build", slow_build)
    driver, _ = start(tiny_model("llama"))
    slow = [admit(row, structured_outputs={"regex": "a+b" * 3}) for row in range(20)]
    quick = admit(99, structured_outputs={"regex": "b{9}"})
    assert drain(driver, [*slow, quick], until=99) == {99: [1] * 4}
    release.set()
    assert drain(driver, [], until=19)[19][0] == 0
    assert sorted(built) == ["a+b" * 3, "b{9}"]


def test_masks_are_filled_in_one_call_during_the_forward_pass(tiny_model, monkeypatch):
    driver, runner = start(tiny_model("llama"))
    fill, execute = grammar.fill_masks, runner._backend.execute
    together, sizes = threading.Barrier(2, timeout=60), []

    def filling(places):
        sizes.append(len(places))
        together.wait()
        return fill(places)

    def executing(batch, hidden):
        if len(batch.token_ids) > 1:  # The plain row runs alone until the grammar is ready.
            together.wait()
        return execute(batch)

    monkeypatch.setattr(grammar, "fill_masks", filling)
    monkeypatch.setattr(runner._backend, "execute", executing)
    commands = [admit(row, structured_outputs={"regex": "a{9}"}) for row in range(3)]
    assert drain(driver, [*commands, admit(3)], until=2)[2] == [0] * 4
    assert sizes == [3] * 4
