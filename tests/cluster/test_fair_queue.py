"""The order of turns, against the rules as they are written."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from samplepool.cluster.fair_queue import FairQueue, FlowCounts
from samplepool.cluster.messages import Flow

FLOWS = st.builds(Flow, st.integers(-1, 1), st.sampled_from("abc"), st.integers(0, 2))


def counts_of(flows, batch_size):
    counts = FlowCounts(batch_size)
    for flow in flows:
        counts.add(flow)
    return counts


@settings(max_examples=300, derandomize=True)
@given(st.lists(FLOWS, max_size=30), st.lists(FLOWS, max_size=30), st.integers(1, 4))
def test_the_next_row_is_of_the_best_priority_and_the_least_served_caller_and_call(
    held, queued, turn
):
    counts = counts_of(held, batch_size=2 * turn)
    queue = FairQueue(counts, run=8)
    waiting = dict(enumerate(queued))
    for item, flow in waiting.items():
        queue.append(item, flow)

    def rank(flow):
        return flow.priority, sum(other[:2] == flow[:2] for other in held)

    while waiting:
        item = queue.first()
        flow = waiting[item]
        assert rank(flow) == min(map(rank, waiting.values()))
        turns = [held.count(one) // turn for one in waiting.values() if one[:2] == flow[:2]]
        assert held.count(flow) // turn == min(turns)
        assert item == min(other for other in waiting if waiting[other] == flow)
        queue.take(item)
        held.append(waiting.pop(item))
        counts.add(flow)
    for flow in held:
        counts.remove(flow)
    assert (len(queue), queue._tree, counts._callers, counts._calls) == (0, {}, {}, {})


@settings(max_examples=300, derandomize=True)
@given(st.lists(FLOWS, min_size=1, max_size=30), st.lists(FLOWS, max_size=30), st.integers(1, 4))
def test_preemption_comes_to_rest(held, queued, turn):
    counts = counts_of(held, batch_size=2 * turn)
    queue = FairQueue(counts, run=8)
    waiting = dict(enumerate(queued))
    for item, flow in waiting.items():
        queue.append(item, flow)
    for number in range(100, 300):
        if not (queue and (victim := counts.yields_to(waiting[queue.first()]))):
            return
        counts.remove(victim)
        queue.put_first(number, victim)
        waiting[number] = victim
        item = queue.first()
        assert item != number
        queue.take(item)
        counts.add(waiting[item])
    raise AssertionError("rows went on taking each other's places")


def test_callers_take_turns_even_when_there_is_only_one_row():
    queue = FairQueue(FlowCounts(1), run=1)
    for number in range(30):
        queue.append(number, Flow(caller="abc"[number // 10]))
    served = Counter()
    for _ in range(9):
        item = queue.first()
        queue.take(item)
        served[item // 10] += 1
    assert served == {0: 3, 1: 3, 2: 3}


def test_the_choices_of_small_calls_stay_together():
    counts = FlowCounts(256)
    queue = FairQueue(counts, run=8)
    for number in range(64):
        queue.append(number, Flow(call=number // 8))
    for number in range(64):
        assert queue.first() == number
        queue.take(number)
        counts.add(Flow(call=number // 8))


def test_a_long_call_that_holds_no_rows_lets_others_pass_and_is_not_starved_by_them():
    """So it is when each prompt fills a step, or the KV cache."""
    queue = FairQueue(FlowCounts(256), run=16)
    for number in range(1000):
        queue.append(("long", number), Flow())
    for _ in range(16):
        queue.take(queue.first())
    order = []
    for number in range(1, 200):
        queue.append(("small", number), Flow(call=number))
        order.append(queue.first()[0])
        queue.take(queue.first())
    assert order[:2] == ["small", "long"]
    assert order.count("long") >= 10
