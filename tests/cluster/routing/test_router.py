from samplepool.cluster.routing.router import ROW_COST, Router, prefix_keys


def router(cache_tokens=10_000):
    made = Router()
    for name in "ab":
        made.add(name, cache_tokens)
    return made


def test_without_a_shared_prefix_the_lighter_replica_wins():
    assert router().choose(prefix_keys([1] * 100), {"a": 3, "b": 2}) == "b"


def test_a_cached_prefix_outweighs_load_only_as_far_as_it_saves_work():
    routes, stem = router(), list(range(10 * ROW_COST))
    assert routes.choose(prefix_keys(stem), {"a": 1, "b": 0}) == "b"
    assert routes.choose(prefix_keys([*stem, *[7] * 50]), {"a": 0, "b": 9}) == "b"
    assert routes.choose(prefix_keys([7, *stem[1:]]), {"a": 0, "b": 1}) == "a"
    assert routes.choose(prefix_keys(stem), {"a": 0, "b": 11}) == "a"


def test_a_prefix_is_forgotten_when_the_cache_would_have_dropped_it():
    routes, old = router(cache_tokens=256), prefix_keys([1] * 256)
    for keys in (old, prefix_keys([2] * 256)):
        routes.choose(keys, {"b": 0})
    assert routes.choose(old, {"a": 0, "b": 1}) == "a"
