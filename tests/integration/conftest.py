import pytest
import user_plugins
from models import SMOL

from samplepool import Pool


@pytest.fixture(scope="session")
def pool():
    """A real model on two shards. While it is open, other pools share its local Ray."""
    options = {"tensor_parallel_size": 2, "metrics_port": 0, "name": 'a "quoted"\nname'}
    with Pool(SMOL, **options, **user_plugins.REGISTERED) as pool:
        yield pool
