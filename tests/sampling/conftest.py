import pytest

from samplepool.sampling import create_sampler

# These compile their graphs, or run under Triton's interpreter.
ACCELERATORS = [pytest.param(device, marks=pytest.mark.slow) for device in ("xla", "cuda")]


@pytest.fixture(params=["reference", "cpu", *ACCELERATORS])
def sampler(request):
    return create_sampler(request.param)
