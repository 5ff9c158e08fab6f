"""Models in sizes that vLLM's back end runs, and a check that needs a process to itself."""

import os
from unittest import mock

import numpy as np
import torch
from local_shards import LocalShards
from models import oracle_logits

from samplepool.workers.vllm import environment, runner_hooks

VOCABULARY = 211
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_WINDOWED = {"sliding_window": 41, "layer_types": ["sliding_attention", "full_attention"]}
FOREIGN = {
    "dense": ("gemma3_text", torch.float32, {**_SIZES, **_WINDOWED, "query_pre_attn_scalar": 900}),
    "experts": ("qwen3_moe", torch.float32, {**_SIZES, **_EXPERTS}),
    # Our kernels lack this one. So do vLLM's own models, and it wraps that of transformers.
    "wrapped": ("olmo3", torch.float32, {**_SIZES, **_WINDOWED}),
}


def use_the_gpus_runner():
    """Its Triton kernels run in the interpreter. Call it before vLLM is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.backends import backends

    backends["cpu"] = backends["nvidia"]  # vLLM uses Triton only if it finds this name.
    environment.V2_DEVICES = ("cpu",)


def scrambled_steps(folder, steps=60):
    """Rows come, go, pause, take tokens back and share blocks, while vLLM reorders them.

    Returns the largest difference from transformers' logits, how many steps were reordered, and
    the runner's module.
    """
    shards = LocalShards(folder, backend="vllm", max_model_len=512, kv_cache_tokens=128 * 128)
    runner = shards.runners[0]._backend._worker._runner
    runner.reorder_batch_threshold = 1  # As several of the GPU's attention kernels ask.
    runner_hooks.places = placing = mock.Mock(wraps=runner_hooks.places)
    size = shards.runners[0].info.block_size
    rng = np.random.default_rng(0)
    texts = [[] for _ in range(5)]
    tables = np.zeros((5, 512 // size), np.int32)
    worst = 0.0
    reordered = 0
    for _ in range(steps):
        chunks = []
        for slot in rng.permutation(5)[: rng.integers(1, 6)]:
            other = rng.choice([x for x in range(5) if x not in [at for at, _, _ in chunks]])
            if not texts[slot] or len(texts[slot]) > 400 or rng.random() < 0.15:
                shared = min(len(texts[other]) // size, 2)
                free = np.setdiff1d(np.arange(1, 129), tables)
                prefix = tables[other, :shared].copy()
                texts[slot] = texts[other][: shared * size]
                tables[slot] = [*prefix, *rng.permutation(free)[: tables.shape[1] - shared]]
            elif len(texts[slot]) % size > 3 and rng.random() < 0.3:
                del texts[slot][-3:]
            added = rng.integers(VOCABULARY, size=rng.choice([1, 1, 4, 90])).tolist()
            chunks.append((slot, len(texts[slot]), added))
            texts[slot] += added
        expected = [oracle_logits(folder, texts[slot])[start:] for slot, start, _ in chunks]
        worst = max(worst, np.abs(shards.logits(chunks, tables) - np.vstack(expected)).max())
        _, lines = placing.call_args.args
        reordered += lines != sorted(lines)
    return worst, reordered, type(runner).__module__
