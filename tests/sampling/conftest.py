import pytest

from samplepool.sampling import create_sampler


@pytest.fixture(params=["reference", "cpu", "xla", "cuda"])
def sampler(request):
    return create_sampler(request.param)
