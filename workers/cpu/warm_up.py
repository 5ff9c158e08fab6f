"""Compile, or load from disk, every kernel before the first request needs it."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from samplepool.sampling.batch import SamplingBatch, SamplingRequest
from samplepool.sampling.cpu.sampler import CpuSampler
from samplepool.sampling.cpu.team import Team
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.backend import replay
from samplepool.workers.cpu.kernels.formats import PANEL, QUAD
from samplepool.workers.cpu.kernels.instructions import INSTRUCTION
from samplepool.workers.cpu.kernels.sync import COUNTER_STRIDE, meet
from samplepool.workers.cpu.packing import pack


def compile_model_kernels() -> None:
    nothing, alone = np.zeros(0, np.int32), np.zeros(COUNTER_STRIDE, np.int64)
    meet(alone, 0)
    pack(np.ones((PANEL, QUAD), bfloat16), Arena())
    batch = FlatBatch(nothing, nothing, nothing, nothing, np.zeros((1, 1), np.int32))
    replay(np.zeros(0, INSTRUCTION), batch, Team(1), np.zeros((1, 1), np.float32), alone, 0)


def compile_sampler_kernels() -> None:
    # A stand-in for SamplingParams, since a shard has to load where pydantic is missing.
    params: Any = SimpleNamespace(temperature=1, top_k=3, top_p=0.5, min_p=0, seed=0, min_tokens=0)
    params.repetition_penalty = params.presence_penalty = params.frequency_penalty = 2
    params.stop_token_ids = params.bad_words = params.bad_words_token_ids = ()
    params.logits_processors = params.observers = ()
    params.logit_bias = params.allowed_token_ids = params.structured_outputs = None
    params.logprobs, params.logprobs_mode = 1, "processed_logprobs"
    params.return_sampling_mask, params.convention = False, "transformers"
    sampler, batch = CpuSampler(Team(1)), SamplingBatch.from_requests([SamplingRequest(params)], 8)
    for _ in range(2):
        batch.append(sampler.sample(np.zeros((1, 8), np.float32), batch).token_ids)
