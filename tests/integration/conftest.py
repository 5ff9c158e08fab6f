import pytest
from models import SMOL

from samplepool import Pool


@pytest.fixture(scope="session")
def pool():
    """A real model on two shards. While it is open, other pools share its local Ray."""
    with Pool(SMOL, tensor_parallel_size=2, metrics_port=0, name='a "quoted"\nname') as pool:
        yield pool
