"""`samplepool check` has to notice each way in which a device's model kernels can be wrong."""

from dataclasses import replace

import pytest

from samplepool.cluster.checks import shard as shard_check
from samplepool.cluster.checks.devices import check_here
from samplepool.workers.cpu.description import NativeCpu
from samplepool.workers.step.meter import StepMeter

pytestmark = pytest.mark.slow


def failed(monkeypatch, spoil):
    return [finding.case for finding in findings(monkeypatch, spoil) if finding.problem]


def findings(monkeypatch, spoil):
    """The CPU's kernels stand in for the device's, with `spoil(logits, batch)` after them."""
    load, loaded = shard_check.load_shard, []

    def load_spoiled(spec):
        loaded.append(runner := load(spec))
        if len(loaded) == 1:
            execute = runner._backend.execute
            runner._backend.execute = lambda batch, hidden: spoil(execute(batch, hidden), batch)
        return runner

    monkeypatch.setattr(shard_check, "load_shard", load_spoiled)
    return shard_check.check_shard(shard_check.shard_spec("cpu", "native"))


@pytest.mark.parametrize(
    ("spoil", "cases"),
    [
        (lambda logits, _: logits, []),
        (lambda logits, _: logits * 1.2, ["agrees with the CPU"]),
        (lambda x, batch: x * (1 + 1e-6 * len({*batch.slots})), ["the same alone and in a batch"]),
        (
            lambda x, batch: x * (1 + 1e-6 * (len(batch.slots) == 1503)),
            ["the same after a restart"],
        ),
        (lambda logits, _: logits * float("nan"), ["runs"]),
    ],
)
def test_wrong_logits_fail_the_case_that_they_should(monkeypatch, spoil, cases):
    assert failed(monkeypatch, spoil) == cases


def test_a_late_compilation_fails(monkeypatch):
    monkeypatch.setattr(StepMeter, "new_compilations", lambda _: 1)
    assert failed(monkeypatch, lambda logits, _: logits) == ["compiles nothing after warm-up"]


def test_a_start_that_saw_other_bits_fails(monkeypatch):
    def load_warning(spec, load=shard_check.load_shard):
        runner = load(spec)
        runner.info = replace(runner.info, warnings=("other bits",))
        return runner

    monkeypatch.setattr(shard_check, "load_shard", load_warning)
    assert failed(monkeypatch, lambda logits, _: logits) == ["the same alone and in a batch"]


def test_under_an_interpreter_what_it_cannot_show_is_skipped_and_a_fault_still_fails(monkeypatch):
    monkeypatch.setattr(NativeCpu, "emulates_device", lambda _: True)
    found = findings(monkeypatch, lambda x, batch: x * (1 + 1e-6 * len({*batch.slots})))
    assert [(x.case, bool(x.problem), bool(x.skipped)) for x in found] == [
        ("agrees with the CPU", False, False),
        ("the same alone and in a batch", True, False),
        ("the same after a restart", False, True),
        ("compiles nothing after warm-up", False, True),
    ]


@pytest.mark.long
@pytest.mark.parametrize("device", ["xla", "cuda"])
def test_a_device_passes_the_whole_check(device):
    found = check_here(device)
    assert len(found[f"{device} model"]) == 4
    assert [x for verdicts in found.values() for x in verdicts if x.problem] == []
