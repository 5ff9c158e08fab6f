"""Choose a sampler by its device's name."""

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.sampler import Sampler


def create_sampler(device: str = "cpu", *, threads: int | None = None) -> Sampler:
    """The `cpu` or the `reference` sampler. `threads` defaults to the cores this process has."""
    if threads is not None and threads < 1:
        raise InvalidParameterError("threads", f"should be at least 1, got {threads}")
    if device == "reference":
        from samplepool.sampling.reference import ReferenceSampler

        return ReferenceSampler()
    if device == "cpu":
        from samplepool.sampling.cpu.sampler import CpuSampler
        from samplepool.sampling.cpu.team import Team

        return CpuSampler(Team(threads))
    problem = "is not supported yet" if device in ("cuda", "xla") else "is unknown"
    raise InvalidParameterError("device", f"{device!r} {problem}; choose cpu or reference")
