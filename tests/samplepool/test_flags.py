"""Replica groups as users write them in YAML and in flags."""

from pathlib import Path

import pytest

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.flags import split_options

EXAMPLE = Path(__file__).parents[2] / "examples/mixed-pool.yaml"


def groups(config=None, **flags):
    found = PoolConfig(**split_options(config, flags, "request")[0]).groups()
    return {name: (x.device, x.data_parallel_size, x.max_num_seqs) for name, x in found.items()}


def test_the_example_and_the_flag_give_their_groups():
    assert groups(EXAMPLE) == {"gpus": ("cuda", 2, 128), "chips": ("tpu", 1, 128)}
    assert groups(EXAMPLE, replica_groups='[{"device": "cpu"}]') == {"0": ("cpu", 1, 128)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("replica_groups:\n- device: cuda\n  device: tpu", "has device twice"),
        ("replica_groups:\n  device: cuda", "replica_groups"),
        ("replica_groups:\n- {}\n-", "replica_groups"),
        ("replica_groups:\n- 1: cuda", "replica_groups"),
    ],
)
def test_a_slip_in_the_file_is_refused(tmp_path, text, message):
    (tmp_path / "pool.yaml").write_text(text)
    with pytest.raises(InvalidParameterError, match=message):
        groups(tmp_path / "pool.yaml")
