"""A decode step at Llama-3.1-8B's shapes, on our kernels and on cuBLAS and SDPA, on one GPU.

Both run in bfloat16 from CUDA graphs, on random weights. It takes 70 GB of the GPU's memory, and
exits with 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from sampler_cases import compare
from torch.nn import functional

from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.backend import CudaBackend
from samplepool.workers.cuda.schedule import BLOCK_SIZE
from samplepool.workers.cuda.target import INTERPRETED, find_target
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.split import Split

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from random_llama import LLAMA_8B, TINY_SIZES, random_llama

OF_BANDWIDTH = 0.75
OF_THE_PEER = 0.9


def our_shard(target, model, source, most, context):
    spec = ShardSpec(
        model="",
        folder="",
        device="cuda",
        max_model_len=context,
        max_num_seqs=most,
        max_num_batched_tokens=most,
        kv_cache_tokens=most * context,
    )
    backend = CudaBackend(spec, target, model, source, None, range(model.shape.layers))
    backend.allocate_cache()
    if not INTERPRETED:
        backend.compile()
        backend.capture()
    for keys, values in backend._cache.layers.values():  # Zeros draw less power, and run faster.
        keys.normal_()
        values.normal_()
    return backend


def our_step(backend, rows, context):
    slots = np.arange(rows, dtype=np.int32)
    tables = np.arange(rows * context // BLOCK_SIZE, dtype=np.int32).reshape(rows, -1) + 1
    batch = FlatBatch(
        token_ids=slots,
        positions=np.full_like(slots, context - 1),
        slots=slots,
        sampled=slots,
        block_tables=tables,
    )
    return lambda _: backend.execute(batch)[0, 0].item()


def torch_layer(x, weights, keys, values, rope_table):
    """The new token is the last of a contiguous cache, which spares this side any paging."""
    gain, qkv, out, gate_up, down = weights
    rows, kv_heads, _, head_dim = keys.shape
    heads = functional.linear(functional.rms_norm(x, gain.shape, gain), qkv).view(
        rows, -1, head_dim
    )
    to_rotate = heads[:, :-kv_heads]
    value = heads[:, -kv_heads:]
    first, second = to_rotate.chunk(2, -1)
    rotated = to_rotate * rope_table[0] + torch.cat([-second, first], -1) * rope_table[1]
    keys[:, :, -1] = rotated[:, -kv_heads:]
    values[:, :, -1] = value
    queries = rotated[:, :-kv_heads].reshape(rows, kv_heads, -1, head_dim)
    mixed = functional.scaled_dot_product_attention(queries, keys, values)
    x = torch.addmm(x, mixed.reshape(rows, -1), out.T)
    gate, up = functional.linear(functional.rms_norm(x, gain.shape, gain), gate_up).chunk(2, -1)
    return torch.addmm(x, functional.silu(gate) * up, down.T)


class TorchShard:
    def __init__(self, target, shape, most, context):
        def normal(*sizes):
            return target.empty(*sizes).normal_(0, 0.02)

        hidden = shape.hidden
        inner = shape.intermediate
        fused = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        sizes = (hidden,), (fused, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
        self.layers = [[normal(*size) for size in sizes] for _ in range(shape.layers)]
        for gain, *_ in self.layers:
            gain.fill_(1)
        cache_shape = shape.layers, 2, most, shape.kv_heads, context, shape.head_dim
        self.caches = target.empty(*cache_shape).normal_()
        self.table = normal(shape.vocab_size, hidden)
        self.rope_table = normal(2, shape.head_dim)

    def step(self, rows):
        layer = torch_layer if INTERPRETED else torch.compile(torch_layer, dynamic=False)
        caches = [(keys[:rows], values[:rows]) for keys, values in self.caches]

        def forward():
            x = self.table[:rows].clone()
            for weights, cache in zip(self.layers, caches, strict=True):
                x = layer(x, weights, *cache, self.rope_table)
            return functional.linear(functional.rms_norm(x, x.shape[1:]), self.table)

        logits = forward()
        if INTERPRETED:
            return lambda _: forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = forward()
        return lambda _: graph.replay() or logits[0, 0].item()


def peak_bytes_a_second():
    if INTERPRETED:
        return float("nan")
    gpu = torch.cuda.get_device_properties(0)
    return 2 * gpu.memory_clock_rate * 1000 * gpu.memory_bus_width / 8


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="rehearse, and judge nothing")
    tiny = parser.parse_args().tiny
    sizes, context = ((1, 2), BLOCK_SIZE) if tiny else ((1, 32, 256), 512)
    target = find_target("bfloat16")
    config = LLAMA_8B | (TINY_SIZES if tiny else {})
    model, source = random_llama(config, Split())
    backend = our_shard(target, model, source, sizes[-1], context)
    peer = TorchShard(target, model.shape, sizes[-1], context)
    shape = model.shape
    weight_bytes = backend.info.weight_bytes - 2 * shape.vocab_size * shape.hidden  # No embedding.
    row_bytes = peer.caches[:, :, 0].nbytes

    print(f"{target.kind}, {context} tokens of context")
    print("| rows | samplepool, ms | cuBLAS and SDPA, ms | our speed over theirs | of bandwidth |")
    print("|---" * 5 + "|")
    ratios = []
    shares = []
    for rows in sizes:
        ours, theirs = compare([our_step(backend, rows, context), peer.step(rows)], lambda: None)
        ratios.append(theirs / ours)
        shares.append((weight_bytes + rows * row_bytes) / (ours / 1000) / peak_bytes_a_second())
        print(f"| {rows} | {ours:.2f} | {theirs:.2f} | {ratios[-1]:.2f} | {shares[-1]:.2f} |")
    if not tiny and (shares[0] < OF_BANDWIDTH or ratios[-1] < OF_THE_PEER):
        sys.exit(f"The targets are {OF_BANDWIDTH} of bandwidth first, and {OF_THE_PEER} last.")


if __name__ == "__main__":
    main()
