"""The choice of experts, and the loop over their tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samplepool.workers.models.ops import ExpertRouter
from samplepool.workers.models.weight import linear
from samplepool.workers.xla.experts import ExpertTiles, choose
from samplepool.workers.xla.sums import row_sums

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 3, "top_groups": 2}])
def test_among_equals_the_lower_id_wins_and_nan_still_picks_experts(options):
    router = ExpertRouter(logits=linear("gate", (6, 1), range(6)), top_k=3, **options)
    logits = np.array([[0] * 6, [0, 0, 1, 1, 1, 2], [np.nan] * 6], np.float32)
    routed = jax.jit(lambda x: choose(x, router, gains=None, choice_bias=None, sums=row_sums))
    tied, partly_tied, undefined = routed(logits).ids.tolist()
    assert tied == [0, 1, 2]
    assert partly_tied == [2, 3, 5]
    assert len(set(undefined) & set(range(6))) == 3


def test_only_the_experts_of_real_tokens_run_and_each_sees_all_of_its_tokens():
    ids = np.array([[1, 7]] * 5 + [[1, 4]] * 4 + [[0, 2]] * 3, np.int32)  # The last are padding.
    visited = []

    def tile(expert, tokens):
        jax.debug.callback(lambda expert: visited.append(int(expert)), expert, ordered=True)
        return (100 * expert + tokens)[:, None]

    @jax.jit
    def sums(ids, count):
        tiles = ExpertTiles(ids, count, experts=9, size=4)
        return tiles.token_sums(tiles.map(tile, tiles.sorted(jnp.arange(len(ids)))))

    found = np.asarray(sums(ids, 9))[:9, 0]
    jax.effects_barrier()
    assert visited == [1, 1, 1, 4, 7, 7]
    np.testing.assert_array_equal(found, 100 * ids[:9].sum(1) + 2 * np.arange(9))
