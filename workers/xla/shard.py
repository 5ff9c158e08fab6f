"""A shard on JAX: one actor drives a mesh of devices, and the actors of a stage share one mesh."""

from dataclasses import replace

import numpy as np

from samplepool.sampling.xla.compiling import compilations
from samplepool.sampling.xla.sampler import XlaSampler
from samplepool.workers.assembly import assemble
from samplepool.workers.messages import ShardSpec
from samplepool.workers.model_files import open_weights
from samplepool.workers.progress import progress
from samplepool.workers.step.meter import StepMeter
from samplepool.workers.step.runner import Runner
from samplepool.workers.step.stage_runner import StageRunner
from samplepool.workers.transport.sockets import SocketCollective
from samplepool.workers.xla.backend import XlaBackend
from samplepool.workers.xla.capacity import count_blocks
from samplepool.workers.xla.devices import device_kind, keep_compilations, open_mesh, platform_for
from samplepool.workers.xla.plan import XlaPlan


def load(
    spec: ShardSpec, rank: int, collective: SocketCollective | None, stage: int
) -> Runner | StageRunner:
    requested_device = spec.device
    spec = replace(spec, device=platform_for(spec.device))
    config, source = open_weights(spec)
    plan = XlaPlan(spec, config, source.names, stage)
    vocab_size = plan.model.shape.vocab_size
    mesh = open_mesh(spec, collective)
    if len(mesh.local_devices) != spec.devices:  # The spec counts chips, and some have two devices.
        spec = replace(spec, devices=len(mesh.local_devices))
        plan = XlaPlan(spec, config, source.names, stage)
    keep_compilations(device_kind(mesh, plan.dtype))

    sampler = XlaSampler(mesh)
    sampler_bytes = sampler.device_bytes(vocab_size, spec.max_num_seqs) if plan.head else 0
    size = count_blocks(spec, plan, mesh.local_devices, sampler_bytes)
    if collective:  # The cache is one array across all shards.
        counts = collective.all_gather(np.array([size.num_blocks, size.num_window_blocks]))
        blocks, window_blocks = counts.reshape(-1, 2).min(0).tolist()
        size = size._replace(num_blocks=blocks, num_window_blocks=window_blocks)
    backend = XlaBackend(spec, plan, mesh, source, size, rank)
    if spec.device != requested_device:
        warning = "A TPU shard runs on the CPU, since its node has no TPU and JAX_PLATFORMS=cpu."
        backend.info = replace(backend.info, warnings=(warning,))

    def warm_sampler() -> XlaSampler:
        sampler.warm_up(vocab_size, plan.logit_buckets, spec.max_num_seqs, progress)
        return sampler

    return assemble(
        spec,
        stage,
        vocab_size=vocab_size,
        backend=backend,
        make_sampler=warm_sampler,
        make_meter=lambda: StepMeter(compiled=compilations),
    )
