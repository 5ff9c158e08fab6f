"""Compile, or load from disk, every kernel before the first request needs it."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from samplepool.sampling.batch import SamplingBatch, SamplingRequest
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.simd import LANES
from samplepool.sampling.cpu.team import Team
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.backend import replay
from samplepool.workers.cpu.kernels.instructions import INSTRUCTION
from samplepool.workers.cpu.kernels.matrices.bfloat16 import round_in_place
from samplepool.workers.cpu.kernels.matrices.compaction import compact
from samplepool.workers.cpu.kernels.matrices.formats import QUAD
from samplepool.workers.cpu.kernels.matrices.quantization import quantize_panels
from samplepool.workers.cpu.kernels.matrices.transposition import transpose_panels
from samplepool.workers.cpu.kernels.sync import COUNTER_STRIDE, barrier


def compile_model_kernels() -> None:
    """One kernel interprets every instruction, so running an empty program compiles them all."""
    arrivals = np.zeros(COUNTER_STRIDE, np.int64)  # Those of one shard, which waits for nobody.
    barrier(arrivals, 0)
    no_quads = np.zeros((0, 0, QUAD, LANES), np.uint32)
    planes = np.zeros((1, 1, LANES), np.uint32)
    compact(no_quads, np.zeros(0, np.uint32), planes, np.zeros((0, 0), np.bool_))
    transpose_panels(np.zeros((0, 0), np.uint32), 0, np.zeros((0, 0), np.uint32))
    round_in_place(np.zeros(0, np.float32))
    no_panels = np.zeros((0, 0, 0, LANES), np.int32)
    quantize_panels(np.zeros((0, 0), np.float32), 8, no_panels, np.zeros(0, np.float32))
    empty = np.zeros(0, np.int32)
    batch = FlatBatch(
        token_ids=empty,
        positions=empty,
        slots=empty,
        sampled=empty,
        block_tables=np.zeros((1, 1), np.int32),
    )
    scratch = np.zeros((1, 1), np.float32)
    replay(np.zeros((0, 1), INSTRUCTION), batch, Team(1), scratch, arrivals, rank=0)


def compile_sampler_kernels() -> None:
    # A stand-in for SamplingParams, since a shard has to load where pydantic is missing.
    params: Any = SimpleNamespace(
        temperature=1,
        top_k=3,
        top_p=0.5,
        min_p=0,
        top_n_sigma=9,
        typical_p=0.9,
        epsilon_cutoff=0,
        eta_cutoff=0,
        no_repeat_ngram_size=0,
        seed=0,
        min_tokens=0,
        repetition_penalty=2,
        presence_penalty=2,
        frequency_penalty=2,
        stop_token_ids=(),
        bad_words=(),
        bad_words_token_ids=(),
        logits_processors=(),
        observers=(),
        logit_bias=None,
        allowed_token_ids=None,
        structured_outputs=None,
        logprobs=1,
        logprob_token_ids=(),
        logprobs_mode="processed_logprobs",
        return_sampling_mask=False,
        convention="transformers",
    )
    sampler = CpuSampler(Team(1))
    # Top-p alone, with no report, takes a shorter way.
    plain = {"top_k": 0, "top_n_sigma": 0, "typical_p": 1, "logprobs": None}
    top_p_alone: Any = SimpleNamespace(**vars(params) | plain)
    batch = SamplingBatch.from_requests([SamplingRequest(params), SamplingRequest(top_p_alone)], 8)
    for _ in range(2):  # The second draw has an output for the penalties to count.
        batch.append(sampler.sample(np.zeros((2, 8), np.float32), batch).token_ids)
