"""The JAX back end in this process, with no sampler, on some of XLA's CPU devices."""

import numpy as np

from samplepool._integers import ceil_div
from samplepool.workers.backend import FlatBatch
from samplepool.workers.capacity import CacheSize
from samplepool.workers.messages import ShardSpec
from samplepool.workers.weights.checkpoint import read_json
from samplepool.workers.weights.source import FolderSource
from samplepool.workers.xla.backend import XlaBackend
from samplepool.workers.xla.devices import open_mesh
from samplepool.workers.xla.plan import XlaPlan

LIMITS = {"max_model_len": 256, "max_num_seqs": 8, "max_num_batched_tokens": 16}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def jax_spec(folder="", **options):
    options = {"shards": 1, "threads": 2, "kv_cache_tokens": None, **LIMITS, **options}
    return ShardSpec(model=str(folder), folder=str(folder), backend="jax", **options)


class JaxModel:
    """With `device="tpu"` it takes a TPU's shapes and kernel, still on the CPU."""

    def __init__(self, folder, blocks=64, **options):
        self.spec = spec = jax_spec(folder, **options)
        source = FolderSource(folder)
        config = read_json(folder / "config.json")
        mesh = open_mesh(jax_spec(devices=spec.devices), None)
        plans = [XlaPlan(spec, config, source.names, stage) for stage in range(spec.stages)]
        self._window_blocks = blocks + 1
        sizes = [CacheSize(blocks, plan.window, self._window_blocks) for plan in plans]
        self.stages = [
            XlaBackend(spec, plan, mesh, source, size)
            for plan, size in zip(plans, sizes, strict=True)
        ]
        self.window = max(plan.window or 0 for plan in plans)
        self.vocab_size = config["vocab_size"]

    @property
    def backends(self):
        return self.stages

    def logits(self, chunks, block_tables, adapters=None):
        """Run (slot, first position, token ids) chunks. Returns the logits of every token.

        `adapters` has the adapter of the row in each slot.
        """
        tokens = [
            (token, start + index, slot)
            for slot, start, ids in chunks
            for index, token in enumerate(ids)
        ]
        sampled = np.arange(len(tokens), dtype=np.int32)
        tables = np.array(block_tables, np.int32)
        token_ids, positions, slots = np.array(tokens, np.int32).T
        batch = FlatBatch(
            token_ids=token_ids,
            positions=positions,
            slots=slots,
            sampled=sampled,
            block_tables=tables,
            adapters=np.array(adapters, np.int32)[slots] if adapters else None,
            window_tables=self._window_tables(chunks, tables) if self.window else None,
        )
        result = None
        for stage in self.stages:
            result = stage.execute(batch, result)
        return np.asarray(result.array)[: len(result), : self.vocab_size]

    def routed_experts(self, tokens):
        return np.concatenate([stage.routed_experts(tokens) for stage in self.stages], 1)

    def _window_tables(self, chunks, block_tables):
        """Other numbers than the main pool's. What is behind a window names the block of 1."""
        tables = self._window_blocks - block_tables
        size = self.stages[0].info.block_size
        for slot, start, _ in chunks:
            tables[slot, : max(start - self.window + 1, 0) // size] = self._window_blocks - 1
        return tables

    def prefill(self, token_ids, chunk=None, adapter=0):
        chunk = chunk or self.spec.max_num_batched_tokens
        table = [range(1, 1 + ceil_div(len(token_ids), self.stages[0].info.block_size))]
        starts = range(0, len(token_ids), chunk)
        adapters = [adapter] if adapter else None
        return np.vstack(
            [self.logits([(0, at, token_ids[at : at + chunk])], table, adapters) for at in starts]
        )

    def jumbled(self, texts, rng, adapters=None):
        """Each text's logits, from steps that mix them in chunks of random sizes."""
        width = ceil_div(max(map(len, texts)), self.stages[0].info.block_size)
        tables = rng.permutation(len(texts) * width).reshape(len(texts), width) + 1
        logits = [[] for _ in texts]
        while going := [s for s in rng.permutation(len(texts)) if len(logits[s]) < len(texts[s])]:
            chunks = []
            room = self.spec.max_num_batched_tokens
            for slot in going[: rng.integers(1, len(going) + 1)]:
                start = len(logits[slot])
                size = min(rng.choice([1, 1, 2, 5, 13, 40, 100]), room)
                chunks.append((slot, start, texts[slot][start : start + size]))
                room -= len(chunks[-1][2])
            owners = [slot for slot, _, ids in chunks for _ in ids]
            for slot, row in zip(owners, self.logits(chunks, tables, adapters), strict=True):
                logits[slot].append(row)
        return [np.array(rows) for rows in logits]
