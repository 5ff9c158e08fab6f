"""A model shard on a GPU: record the forward pass once, and launch or replay it every step."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch

from samplepool._integers import round_up
from samplepool.sampling.primitives import Collective
from samplepool.sampling.results import Tensor
from samplepool.workers.backend import FlatBatch
from samplepool.workers.capacity import pooled_window
from samplepool.workers.cuda.adapters import CudaAdapterStore
from samplepool.workers.cuda.capacity import count_blocks, explaining_out_of_memory, measure_memory
from samplepool.workers.cuda.graphs import CudaGraphs, buckets_up_to
from samplepool.workers.cuda.inputs import CudaInputs, Uploader
from samplepool.workers.cuda.kernels.cache import CudaKVCache
from samplepool.workers.cuda.kernels.rowwise import fill_in_tokens
from samplepool.workers.cuda.kernels.tiles import size_class
from samplepool.workers.cuda.probe import PROBE_BLOCKS, BitsProbe
from samplepool.workers.cuda.program import INCOMING
from samplepool.workers.cuda.recorder import CudaRecorder
from samplepool.workers.cuda.schedule import BLOCK_SIZE
from samplepool.workers.cuda.target import Target
from samplepool.workers.cuda.weights import CudaWeightStore
from samplepool.workers.messages import ShardInfo, ShardSpec
from samplepool.workers.models.architecture import Architecture
from samplepool.workers.progress import progress
from samplepool.workers.weights.source import WeightSource


class CudaBackend:
    """Runs `layers` of the model on one GPU. See `backend.Backend`.

    Construct it, then call `compile`, `allocate_cache` and `capture`. All the shards of a stage do
    so together. Each raises InvalidParameterError, with advice, if the GPU runs out of memory.
    """

    def __init__(
        self,
        spec: ShardSpec,
        target: Target,
        model: Architecture,
        source: WeightSource,
        peers: Collective | None,
        layers: range,
    ) -> None:
        self._spec = spec
        self._target = target
        self._graphs = CudaGraphs()
        self._probe = BitsProbe(spec, model.shape.vocab_size, self._run_probe)
        log = model.log(layers)
        window = pooled_window(spec, (layer.window for layer in log.caches.values()))
        self._cache = CudaKVCache(target, log.caches.values(), window)
        self.weights = CudaWeightStore(model, spec.stages, target)
        self.adapters = CudaAdapterStore(spec, target, self.weights) if spec.max_loras else None
        # Steps with adapters have kernels and graphs of their own, so that others pay nothing.
        self._adapted = (True, False) if spec.max_loras else (False,)
        self._uses_graphs = False
        progress("loading the weights")
        with explaining_out_of_memory("weights"):
            self._routed = _room_for_routes(spec, target, model, len(log.routers))
            recorder = CudaRecorder(
                target,
                weights=self.weights,
                adapters=self.adapters,
                cache=self._cache,
                routed=self._routed,
                peers=peers,
                max_model_len=spec.max_model_len,
            )
            model.forward(recorder, INCOMING if layers.start else None, layers)
            self.weights.fill(source)
            self._cache.allocate(PROBE_BLOCKS, PROBE_BLOCKS)  # Until `allocate_cache` is called.
        self._allocate_adapters()
        self._body = recorder.body
        self._head = recorder.head
        with explaining_out_of_memory("steps"):
            self._uploader = Uploader(target, spec, recorder.schedules)
            shape = spec.max_num_batched_tokens, model.shape.hidden
            self._incoming = target.zeros(*shape) if layers.start else None
        self._buckets = buckets_up_to(spec.max_num_batched_tokens)
        self.info = ShardInfo(
            device_kind=target.kind,
            block_size=BLOCK_SIZE,
            num_blocks=1,
            vocabulary=model.vocabulary,
            weight_bytes=self.weights.nbytes,
            unread=self.weights.unread(source),
        )

    def compile(self) -> None:
        """Run one batch of each class of sizes, which leaves no kernel to compile later."""
        most = self._spec.max_num_batched_tokens
        sizes = {1} | {min(size_class(tokens), most) for tokens in range(1, most + 1)}
        with explaining_out_of_memory("steps"):
            progress("compiling the kernels")
            self._probe.prefill()
            token_ids = self._target.zeros(1, dtype=torch.int32)
            fill_in_tokens(token_ids, self._target.zeros(1, dtype=torch.int64))
            for tokens, adapted in product(sorted(sizes), self._adapted):
                progress(f"compiling the kernels for {tokens} tokens")
                self._check_bits(tokens, adapted)

    def allocate_cache(self) -> None:
        """The cache takes what memory is free, so everything else has to be on the GPU already."""
        with explaining_out_of_memory("steps"):
            most = self._spec.max_num_batched_tokens
            batch = self._probe.batch(most, adapted=self.adapters is not None)
            memory = measure_memory(self._target, partial(self._run_probe, batch, most))
        if self.adapters:
            self.adapters.step_bytes = 2 * memory.step  # A replaced layer's result is there twice.
        size = count_blocks(self._spec, memory, self._cache.costs)
        self.info = replace(
            self.info,
            num_blocks=size.num_blocks,
            window=size.window,
            num_window_blocks=size.num_window_blocks,
        )
        self._allocate_blocks()

    def capture(self) -> None:
        """Capture a CUDA graph of the layers for each bucket of batch sizes."""
        self._graphs = CudaGraphs()
        self._uses_graphs = True
        with explaining_out_of_memory("cache"):
            self._probe.prefill()
            for tokens, adapted in product(reversed(self._buckets), self._adapted):
                progress(f"capturing the CUDA graph for {tokens} tokens")
                self._check_bits(tokens, adapted)  # It loads the kernels, which a capture cannot.
                inputs = self._uploader.upload(self._probe.batch(tokens, adapted), tokens)
                self._graphs.capture((tokens, adapted), partial(self._run_body, inputs))
                self._check_bits(tokens, adapted)

    def release_cache(self) -> None:
        self._graphs = CudaGraphs()
        self._cache.layers.clear()
        if self.adapters:
            self.adapters.release()
        torch.cuda.empty_cache()  # Until then the memory is torch's, and no other process gets it.

    def restore_cache(self) -> None:
        """The weights and the cache have new addresses, so the graphs are captured again."""
        self._allocate_adapters()
        self._allocate_blocks()
        if self._uses_graphs:
            self._probe.forget()  # The weights may be others.
            self.capture()

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        """Logits stay on the GPU, which may still be at work. Activations travel as host bytes."""
        tokens = len(batch.token_ids)
        padded = next((size for size in self._buckets if size >= tokens), tokens)
        if self._incoming is not None and tokens:
            self._incoming[:tokens].view(torch.uint8).copy_(torch.tensor(hidden))
        result = self._run(batch, padded)
        return result if self._head else result.view(torch.uint8).cpu().numpy()

    def routed_experts(self, tokens: int) -> Tensor:
        """Like the result of `execute`, they stay on the GPU only in a last stage."""
        ids = self._routed[:, :tokens].transpose(0, 1).contiguous()
        return ids if self._head else ids.cpu()

    def _run(self, batch: FlatBatch, padded: int) -> torch.Tensor:
        inputs = self._uploader.upload(batch, padded)
        if batch.drawn is not None:
            fill_in_tokens(inputs.token_ids, batch.drawn)
        graph = padded, inputs.adapters is not None
        suits_graph = not self.adapters or self.adapters.suit_graphs(inputs.slots_in_use)
        if suits_graph and graph in self._graphs:
            x = self._graphs.replay(graph)
        else:
            x = self._run_body(inputs)
        if self._head is None:
            return x[: len(batch.token_ids)]
        if not len(batch.sampled):
            return self._target.empty(0, len(self.info.vocabulary), dtype=torch.float32)
        return self._head.run(inputs.for_head(), x)

    def _allocate_blocks(self) -> None:
        pools = self.info.num_blocks, self.info.num_window_blocks
        with explaining_out_of_memory("cache"):
            self._cache.allocate(*(max(blocks, PROBE_BLOCKS) for blocks in pools))

    def _allocate_adapters(self) -> None:
        if self.adapters:
            with explaining_out_of_memory("adapters"):
                self.adapters.allocate()

    def _run_body(self, inputs: CudaInputs) -> torch.Tensor:
        incoming = None if self._incoming is None else self._incoming[: len(inputs.token_ids)]
        return self._body.run(inputs, incoming)

    def _run_probe(self, batch: FlatBatch, padded: int) -> torch.Tensor:
        if self._incoming is not None:  # Any activations will do that follow from the position.
            positions = torch.tensor(batch.positions, device=self._target.device)
            columns = torch.arange(self._incoming.shape[1], device=self._target.device)
            self._incoming[: len(positions)] = (positions[:, None] * 0.37 + columns).sin()
        return self._run(batch, padded)

    def _check_bits(self, tokens: int, adapted: bool) -> None:
        if not self._probe.keeps_bits(tokens, adapted) and not self.info.warnings:
            warning = (
                f"On {self._target.kind}, a step of {tokens} tokens gives other bits than the "
                "smallest step, so a request's tokens may depend on its batch. See docs/gpu.md."
            )
            self.info = replace(self.info, warnings=(warning,))


def _room_for_routes(
    spec: ShardSpec, target: Target, model: Architecture, routers: int
) -> torch.Tensor:
    """[routers, tokens, top_k]. A stage with no router has the `top_k` of the others."""
    top_k = max((router.top_k for router in model.log().routers), default=0)
    # Every router's part is aligned, so that all get the same compiled kernel.
    tokens = round_up(spec.max_num_batched_tokens, 4)
    return target.zeros(routers, tokens, top_k, dtype=torch.int32)
