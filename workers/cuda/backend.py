"""A model shard on a GPU: record the forward pass once, and launch or replay it every step."""

from dataclasses import replace
from functools import partial

import torch

from samplepool.sampling.primitives import Collective
from samplepool.sampling.results import Tensor
from samplepool.workers.backend import FlatBatch
from samplepool.workers.cuda.capacity import count_blocks, explaining_out_of_memory, measure_memory
from samplepool.workers.cuda.graphs import CudaGraphs, buckets_up_to
from samplepool.workers.cuda.inputs import CudaInputs, Uploader, probe_batch
from samplepool.workers.cuda.kernels.attention import PagedAttention
from samplepool.workers.cuda.kernels.cache import CudaKVCache
from samplepool.workers.cuda.kernels.tiles import size_class
from samplepool.workers.cuda.program import INCOMING
from samplepool.workers.cuda.recorder import CudaRecorder
from samplepool.workers.cuda.schedule import BLOCK_SIZE, AttentionSchedule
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
        self._probe_id = model.shape.vocab_size // 2  # The first ids often have rows of zeros.
        self._probed: torch.Tensor | None = None  # What `_check_bits` saw first.
        schedule = AttentionSchedule(model.heads.kv_head_of, target.processors, spec.max_model_len)
        self._cache = CudaKVCache(target, layers, len(model.heads.keys), model.shape.head_dim)
        self.weights = CudaWeightStore(model, spec.stages, target)
        progress("loading the weights")
        with explaining_out_of_memory("weights"):
            attend = PagedAttention(target, self._cache, schedule)
            recorder = CudaRecorder(
                target,
                weights=self.weights,
                attend=attend,
                peers=peers,
                max_model_len=spec.max_model_len,
            )
            model.forward(recorder, INCOMING if layers.start else None, layers)
            self.weights.fill(source)
            self._cache.allocate(2)  # Enough for the probe, until `allocate_cache` is called.
        self._body = recorder.body
        self._head = recorder.head
        with explaining_out_of_memory("steps"):
            self._uploader = Uploader(target, spec, schedule)
            shape = spec.max_num_batched_tokens, model.shape.hidden
            self._incoming = target.zeros(*shape) if layers.start else None
            if self._incoming is not None:  # For the probe.
                self._incoming[0] = torch.arange(model.shape.hidden, device=target.device).sin()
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
        sizes = {min(size_class(tokens), most) for tokens in range(1, most + 1)}
        with explaining_out_of_memory("steps"):
            for tokens in sorted(sizes):
                progress(f"compiling the kernels for {tokens} tokens")
                self._check_bits(tokens)

    def allocate_cache(self) -> None:
        """The cache takes what memory is free, so everything else has to be on the GPU already."""
        with explaining_out_of_memory("steps"):
            largest_step = partial(self._probe, self._spec.max_num_batched_tokens)
            memory = measure_memory(self._target, largest_step)
        blocks = count_blocks(self._spec, memory, self._cache.block_bytes)
        with explaining_out_of_memory("cache"):
            self._cache.allocate(blocks)
        self.info = replace(self.info, num_blocks=blocks)

    def capture(self) -> None:
        """Capture a CUDA graph of the layers for each bucket of batch sizes."""
        self._graphs = CudaGraphs()
        with explaining_out_of_memory("cache"):
            for tokens in reversed(self._buckets):
                progress(f"capturing the CUDA graph for {tokens} tokens")
                inputs = self._uploader.upload(probe_batch(self._probe_id, 0), tokens)
                run = partial(self._run_body, inputs)
                run()  # NCCL connects on first use of a size, which it cannot do in a capture.
                self._graphs.capture(tokens, run)
                self._check_bits(tokens)

    def execute(self, batch: FlatBatch, hidden: Tensor | None = None) -> Tensor:
        """Logits stay on the GPU, which may still be at work. Activations travel as host bytes."""
        tokens = len(batch.token_ids)
        padded = next((size for size in self._buckets if size >= tokens), tokens)
        if self._incoming is not None and tokens:
            self._incoming[:tokens].view(torch.uint8).copy_(torch.tensor(hidden))
        result = self._run(batch, padded)
        return result if self._head else result.view(torch.uint8).cpu().numpy()

    def _run(self, batch: FlatBatch, padded: int) -> torch.Tensor:
        inputs = self._uploader.upload(batch, padded)
        x = self._graphs.replay(padded) if padded in self._graphs else self._run_body(inputs)
        if self._head is None:
            return x[: len(batch.token_ids)]
        if not len(batch.sampled):
            return self._target.empty(0, len(self.info.vocabulary), dtype=torch.float32)
        return self._head.run(inputs, x)

    def _run_body(self, inputs: CudaInputs) -> torch.Tensor:
        incoming = None if self._incoming is None else self._incoming[: len(inputs.token_ids)]
        return self._body.run(inputs, incoming)

    def _probe(self, tokens: int) -> torch.Tensor:
        """One token's result in a step of this size."""
        batch = probe_batch(self._probe_id, min(tokens, self._spec.max_logits))
        return self._run(batch, tokens)[-1].view(torch.uint8).cpu().clone()

    def _check_bits(self, tokens: int) -> None:
        """Warn if a token's result in a step of this size differs from that in the first one tried.

        That different tiles give the same bits depends on the tensor cores and on Triton's
        compiler, neither of which promises it.
        """
        result = self._probe(tokens)
        if self._probed is None:
            self._probed = result
        elif not torch.equal(result, self._probed) and not self.info.warnings:
            warning = (
                f"On {self._target.kind}, a step of {tokens} tokens gives other bits than the "
                "smallest step, so a request's tokens may depend on its batch. See docs/gpu.md."
            )
            self.info = replace(self.info, warnings=(warning,))
