from samplepool.cluster.replicas.nodes import choose_nodes


def test_stages_spread_over_the_nodes_that_have_every_resource():
    free = {"big": {"CPU": 64, "GPU": 4}, "small": {"CPU": 2, "GPU": 2}, "plain": {"CPU": 99}}
    bundle = {"CPU": 2, "GPU": 2}
    assert choose_nodes(bundle, 1, free, {}) == ["big"]
    assert choose_nodes(bundle, 1, free, {"big": 1}) == ["small"]
    assert choose_nodes(bundle, 3, free, {}) == ["big", "small", "big"]
    assert choose_nodes(bundle, 4, free, {}) is None
