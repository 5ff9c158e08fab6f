"""A result counts the tokens of its prompt that the prefix cache had when it first started."""

from fake_shards import BLOCK

PROMPT = list(range(1, 2 * BLOCK + 3))


def test_a_repeated_prompt_counts_its_full_blocks_until_the_cache_is_reset(world):
    pool = world()
    assert [pool.send(PROMPT)().num_cached_tokens for _ in range(2)] == [0, 2 * BLOCK]
    assert pool.send([*PROMPT[:BLOCK], 7, 7])().num_cached_tokens == BLOCK
    pool.engine.reset_prefix_cache()
    assert pool.send(PROMPT)().num_cached_tokens == 0


def test_what_a_requests_choices_share_with_each_other_is_no_hit(world):
    pool = world()
    assert pool.send(PROMPT, n=3)().num_cached_tokens == 0
    assert pool.total("prefix_cache_hits_total") == 2 * 2 * BLOCK
    assert pool.send(PROMPT, n=3)().num_cached_tokens == 2 * BLOCK


def test_a_preempted_request_does_not_count_its_own_blocks(world):
    pool = world()
    pool.engine.set_paused(True)
    results = [pool.send([number + 1, *PROMPT], 150) for number in range(4)]
    pool.engine.set_paused(False)
    assert [result().num_cached_tokens for result in results] == [0] * 4
    assert pool.replicas.status().preemptions > 0


def test_the_count_outlives_the_replica(world):
    pool = world()
    pool.send(PROMPT)()
    causes = ["worker"]

    def crash_once(histories):
        return causes and any(len(one) > len(PROMPT) + 10 for one in histories) and causes.pop()

    pool.crash = crash_once
    result = pool.send(PROMPT)()
    assert (causes, result.error, result.num_cached_tokens) == ([], None, 2 * BLOCK)
