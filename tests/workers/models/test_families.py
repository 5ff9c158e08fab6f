import numpy as np
import pytest
from families import FAMILIES, VARIANTS
from local_shards import LocalShards
from models import oracle_logits

TOKENS = np.random.default_rng(0).integers(211, size=150).tolist()


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_logits_match_transformers_with_the_same_bits_at_any_split(name, tiny_model):
    folder = tiny_model(name)
    whole = LocalShards(folder).prefill(TOKENS)
    np.testing.assert_allclose(whole, oracle_logits(folder, TOKENS), atol=1e-4, rtol=0)
    for shards, threads, over_tcp in (2, 2, False), (3, 1, True), (5, 1, False):
        split = LocalShards(folder, shards, threads, over_tcp)
        np.testing.assert_array_equal(split.prefill(TOKENS), whole)
