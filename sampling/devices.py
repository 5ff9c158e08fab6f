"""Choose a sampler by its device's name."""

from samplepool.sampling.errors import InvalidParameterError, needing_extra
from samplepool.sampling.sampler import Sampler


def create_sampler(device: str = "cpu", *, threads: int | None = None) -> Sampler:
    """Make the sampler for a device.

    Args:
        device: "cpu", "cuda", "xla", or "reference" for the slow specification.
        threads: The CPU sampler's threads, by default one for each core that it may use.

    Raises:
        InvalidParameterError: If the device is unknown, its package is not installed, "cuda"
            finds no GPU, or `threads` is below 1.
    """
    if threads is not None and threads < 1:
        raise InvalidParameterError("threads", f"should be at least 1, got {threads}")
    if device == "reference":
        from samplepool.sampling.reference import ReferenceSampler

        return ReferenceSampler()
    if device == "cpu":
        from samplepool.sampling.cpu.sampler import CpuSampler
        from samplepool.sampling.cpu.team import Team

        return CpuSampler(Team(threads))
    if device == "cuda":
        with needing_extra("device", "cuda", "torch", "triton"):
            from samplepool.sampling.cuda.sampler import CudaSampler

        return CudaSampler()
    if device == "xla":
        with needing_extra("device", "jax", "jax", "jaxlib"):
            from samplepool.sampling.xla.sampler import XlaSampler

        return XlaSampler()
    problem = f"{device!r} is unknown; choose cpu, cuda, xla or reference"
    raise InvalidParameterError("device", problem)
