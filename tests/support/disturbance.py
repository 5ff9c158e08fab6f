"""Streams that a fault interrupts, and what they have to give all the same."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from processes import wait_until

from samplepool import SamplingParams
from samplepool.cluster.routing import dispatcher
from samplepool.testing import freeze_shard, kill_driver, kill_shard

# It is long, so that the router keeps all the requests together on one replica.
PROMPT = "The river rose in the night, and the mill stood in the water. " * 36 + "By dawn"
COMMON = {"seed": 5, "max_tokens": 60, "ignore_eos": True, "logprobs": 2}
FAULTS = {
    "shard": lambda pool, replica: kill_shard(pool, replica.number, len(replica.shards) - 1),
    "driver": lambda pool, replica: kill_driver(pool, replica.number),
    "freeze": lambda pool, replica: freeze_shard(pool, replica.number),
}


def undisturbed(pool):
    """The requests, and each one's choices."""
    [free] = pool.generate(PROMPT, SamplingParams(**COMMON))[0].outputs
    # This stop is half matched from the third token until nearly the end.
    stop = "".join(next(iter(position.values())).decoded_token for position in free.logprobs[2:55])
    requests = [
        SamplingParams(**COMMON, n=4, top_p=0.9),
        SamplingParams(**COMMON, structured_outputs={"regex": "( [a-z]{2,6}){70}"}),
        SamplingParams(**COMMON, repetition_penalty=1.3, frequency_penalty=0.5, prompt_logprobs=0),
        SamplingParams(**COMMON, stop=stop),
    ]
    results = pool.generate([PROMPT] * len(requests), requests)
    assert results[-1].outputs[0].stop_reason == stop
    return [(params, joined([result])) for params, result in zip(requests, results, strict=True)]


def joined(chunks):
    choices = {}
    for output in (output for chunk in chunks for output in chunk.outputs):
        text, ids, logprobs, _ = choices.get(output.index, ("", [], [], None))
        choices[output.index] = (
            text + output.text,
            ids + output.token_ids,
            logprobs + output.logprobs,
            output.finish_reason,
        )
    return choices, [chunk.prompt_logprobs for chunk in chunks if chunk.prompt_logprobs]


def all_healthy(pool):
    return all(replica.state == "healthy" for replica in pool.status().replicas)


# On a slow machine, rows that wait for that long prompt would move to the idle replica.
@mock.patch.object(dispatcher, "_MOVE_AFTER_SECONDS", 600)
def disturb(pool, expected, fault):
    """Calls `fault(pool, replica)` while that replica is in the middle of every stream."""
    wait_until(lambda: all_healthy(pool), 120)
    received = [[] for _ in expected]
    with ThreadPoolExecutor(len(expected)) as threads:
        streams = [
            threads.submit(chunks.extend, pool.stream(PROMPT, params))
            for chunks, (params, _) in zip(received, expected, strict=True)
        ]
        wait_until(lambda: min(map(len, received)) >= 4, 120)
        [busy] = [replica for replica in pool.status().replicas if replica.running]
        assert busy.running == 7
        fault(pool, busy)
        for stream in streams:
            stream.result()
    assert [joined(chunks) for chunks in received] == [outcome for _, outcome in expected]
    # With the streams done, only a restart in their midst can have been counted.
    assert pool.status().replicas[busy.number].restarts == busy.restarts + 1
