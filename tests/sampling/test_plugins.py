import asyncio
import sys

import numpy as np
import pytest

from samplepool.sampling import SamplingBatch, SamplingParams, SamplingRequest, create_sampler


def run(sampler, rows, **plugins):
    params = [SamplingParams(temperature=0, **fields) for fields in rows]
    requests = [SamplingRequest(one, [row], [4, row]) for row, one in enumerate(params)]
    batch = SamplingBatch.from_requests(requests, 8, tokenizer=range(7), **plugins)
    logits = np.tile(np.float32([1, 0, 0, 0, 0, 0, 0, 9]), (len(rows), 1))
    logits.flags.writeable = False
    return sampler.sample(logits, batch)


def force(token):
    return {"name": "force", "args": {"token": token}}


def forcing(logits, rows):
    for values, row in zip(logits, rows, strict=True):
        values += 1
        values[row.args["token"]] = 50


def test_a_processor_is_called_once_on_its_own_rows_each_with_its_arguments():
    calls = []

    def spy(name, function):
        def plugin(logits, rows):
            calls.append((name, [(row.prompt_token_ids, row.output_token_ids) for row in rows]))
            return function(logits, rows)

        return plugin

    rolled = spy("roll", lambda logits, _: np.roll(logits, 1, 1))
    uses = [["roll"], [], [force(3), "roll"], [force(5)]]
    result = run(
        create_sampler("cpu"),
        [{"logits_processors": names} for names in uses],
        logits_processors={"roll": rolled, "force": spy("force", forcing)},
    )
    assert result.token_ids.tolist() == [1, 0, 4, 5]
    assert calls == [
        ("force", [((2,), (4, 2)), ((3,), (4, 3))]),
        ("roll", [((0,), (4, 0)), ((2,), (4, 2))]),
    ]


def test_each_row_keeps_its_own_order(sampler):
    processors = {"force": forcing, "roll": lambda logits, _: np.roll(logits, 1, 1)}
    rows = [{"logits_processors": order} for order in ([force(3), "roll"], ["roll", force(3)])]
    assert run(sampler, rows, logits_processors=processors).token_ids.tolist() == [4, 3]


def test_a_processor_cannot_bring_back_a_padding_id(sampler):
    rows = [{"logits_processors": [force(7)]}]
    assert run(sampler, rows, logits_processors={"force": forcing}).token_ids == [0]


def test_one_rows_bad_arguments_fail_that_row_alone(sampler):
    rows = [{"logits_processors": [force(token)], "logprobs": 0} for token in (2, 99, 3)]
    rows = [row | {"logprobs_mode": "temperature_logprobs"} for row in rows]
    result = run(sampler, rows, logits_processors={"force": forcing})
    assert result.token_ids.tolist() == [2, -1, 3]
    assert result.errors[1].code == "plugin_failed"
    assert result.errors[1].startswith("the logits processor 'force' failed: IndexError")
    # What the failed call had written by then has left no trace.
    assert (
        result.logprobs[0]
        == run(sampler, rows[:1], logits_processors={"force": forcing}).logprobs[0]
    )


def cancelled(logits, rows):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("kind", "function", "cause"),
    [
        ("logits_processors", lambda logits, _: logits[:, :3], "shape"),
        ("logits_processors", lambda logits, _: logits * np.nan, "NaN"),
        ("logits_processors", lambda *_: sys.exit(3), "SystemExit"),
        ("logits_processors", cancelled, "CancelledError"),
        ("observers", lambda logits, _: logits.fill(0), "read-only"),
        ("observers", lambda *_: [], "one value for each row"),
        ("observers", lambda *_: [print], "JSON data"),
    ],
)
def test_a_misbehaving_plugin_fails_only_its_own_rows(sampler, kind, function, cause):
    result = run(sampler, [{}, {kind: ["mine"]}], **{kind: {"mine": function}})
    assert result.token_ids.tolist() == [0, -1]
    assert cause in result.errors[1]


@pytest.mark.parametrize(("convention", "biased"), [("transformers", 2), ("sglang", 0)])
def test_an_observer_sees_the_penalized_row_before_the_masks(sampler, convention, biased):
    fields = {"presence_penalty": 0.5, "logit_bias": {1: 2}, "allowed_token_ids": [1, 4]}
    rows = [fields | {"observers": ["row"], "convention": convention}, fields]
    result = run(sampler, rows, observers={"row": lambda logits, _: logits})
    assert result.observations == {0: {"row": [0.5, biased, 0, 0, -0.5, 0, 0, 9]}}
    assert result.token_ids.tolist() == [1, 1]
