"""vLLM's stock worker, driven without its engine. Only this and its hooks use vLLM's internals.

The start follows `UniProcExecutor._init_executor` and `EngineCore._initialize_kv_caches`. A step
calls `execute_model` and takes what it leaves for `sample_tokens`, which never runs.
"""

import ctypes
import gc
import mmap
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm import SamplingParams, envs
from vllm.distributed import get_tp_group
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.platforms import current_platform
from vllm.utils import flashinfer
from vllm.utils.torch_utils import async_tensor_h2d, current_stream
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.worker.worker_base import WorkerWrapperBase

from samplepool._integers import round_up
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.backend import FlatBatch
from samplepool.workers.messages import ShardSpec
from samplepool.workers.vllm.outline import ENCODER_DECODER, POOLING, RECURRENT, refusal
from samplepool.workers.vllm.requests import RequestChunk, begun_blocks
from samplepool.workers.vllm.runner_hooks import V1Hook, V2Hook
from samplepool.workers.weights.checkpoint import read_json

# Caches in which a block holds the keys and values of its own tokens, and depends on no later one.
_PLAIN_CACHES = (
    caches.FullAttentionSpec,
    caches.MLAAttentionSpec,
    caches.SlidingWindowSpec,
    caches.ChunkedLocalAttentionSpec,
)
_UNUSED_PARAMS = SamplingParams(temperature=0)
_GIVEN_FORMAT = "samplepool"

NamedTensors = Iterable[tuple[str, torch.Tensor]]

# The original asks NVIDIA's server whether kernels could be downloaded.
flashinfer.has_nvidia_artifactory = flashinfer.has_flashinfer_cubin
# These queues would open a port and leave files behind. Without one, a group uses Gloo.
MessageQueue.create_from_process_group = lambda *arguments, **options: None


class _GivenLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's loader, with these tensors in place of a folder's. vLLM makes the instances."""

    tensors: ClassVar[NamedTensors] = ()

    def get_all_weights(self, *_: Any) -> NamedTensors:
        return self.tensors


register_model_loader(_GIVEN_FORMAT)(_GivenLoader)


class VllmWorker:
    """vLLM's worker for one shard. Call `load`, then `allocate`, then `forward` for each step.

    torch.distributed has to be up before `load`. Raises InvalidParameterError for a model or an
    option that vLLM cannot run in this way.
    """

    def __init__(self, spec: ShardSpec, folder: Path, sees_neighbours: bool) -> None:
        """`sees_neighbours` tells whether the GPUs of this node's other shards are visible."""
        if current_platform.device_type != spec.device:
            found = current_platform.device_type or "no device"
            problem = f"is {spec.device}, but the vllm that is installed here runs on {found}"
            raise InvalidParameterError("device", problem)
        self._config_json = read_json(folder / "config.json")
        with self._translating_errors():
            self._config = _arguments(spec, folder, self._config_json, sees_neighbours)
        self._refuse_model()
        self.collectives: str = current_platform.dist_backend
        self.vocab_size: int = self._config.model_config.get_vocab_size()
        self.logits_dtype: torch.dtype = self._config.model_config.head_dtype
        self._on_gpu = spec.device == "cuda"

    def load(self, rank: int, gpu: int, name: str, tensors: NamedTensors | None) -> None:
        """Read the folder's weights, or else `tensors`.

        CPU shards with the same `name` exchange through shared memory.
        """
        self._worker = WorkerWrapperBase(global_rank=rank)
        arguments = {"vllm_config": self._config, "rank": rank, "local_rank": gpu}
        # The group exists, so this only names the CPU build's shared memory.
        arguments["distributed_init_method"] = f"file://{name}"
        arguments |= {"is_driver_worker": rank == 0, "shared_worker_lock": threading.Lock()}
        with self._translating_errors():
            # The CPU build looks into every module's globals, and trips over one of Numba's.
            with _hiding("llvmlite.binding.ffi"):
                self._worker.init_worker([arguments])
            self._worker.init_device()
            self._unlink_shared_memory(name)
            self._load_model(tensors)
            current_platform.update_block_size_for_backend(self._config)
            self._runner = self._worker.model_runner
            self._plan_cache()
        self._stream = current_stream()
        self.weight_bytes = _weight_bytes(self._worker.get_model())

    def free_gpu_memory(self) -> int:
        """What gpu_memory_utilization leaves after the largest step. All shards call this."""
        with self._translating_errors():
            return int(self._worker.determine_available_memory())

    def allocate(self, blocks: int) -> None:
        """Make the KV cache, then compile and capture whatever vLLM does on this device."""
        is_v2 = self._config.use_v2_model_runner
        cache = self._cache_config(blocks * self.block_bytes)
        cache.kv_cache_layout = self._config.cache_config.kv_cache_layout
        cache.hash_block_size = cache.cache_hit_alignment_tokens = self.block_size
        with self._translating_errors():
            self._config.cache_config.block_size = self.block_size
            self._config.validate_block_size()
            self._worker.initialize_from_config({self._worker.global_rank: cache})
            if self._on_gpu or is_v2:
                self._runner._init_kv_zero_meta()
            else:  # The CPU build's own skips layers with a sliding window.
                self._runner._zero_block_ids = self._zero_blocks
            self._worker.compile_or_warm_up_model()
        to_device = partial(async_tensor_h2d, device=self._runner.device)
        self._hook = (V2Hook if is_v2 else V1Hook)(self._runner, to_device)
        layers = self._config.compilation_config.static_forward_context
        self._layer_caches = {
            name: layer.kv_cache for name, layer in layers.items() if hasattr(layer, "kv_cache")
        }

    def reload(self, tensors: NamedTensors) -> None:
        """Replace all of the weights. The KV cache keeps its contents."""
        if self._on_gpu:  # In place, since CUDA graphs have the weights' addresses.
            torch.cuda.set_stream(self._stream)
            self._worker.reload_weights(weights_iterator=tensors)
            self._stream.synchronize()
            return
        # On a CPU that would leave oneDNN its old copy of a tied output layer, and would not pack
        # the experts again. Nothing is compiled there, so the model can simply be made anew.
        self.drop_model()
        self._load_model(tensors)
        layers = self._config.compilation_config.static_forward_context
        for name, cache in self._layer_caches.items():
            layers[name].kv_cache = cache
        # A builder tells its layers which kernels to use.
        self._runner.initialize_metadata_builders(
            self._runner.kv_cache_config, self._runner._kernel_block_sizes
        )

    def drop_model(self) -> None:
        """Free the weights of a CPU shard, until `reload`."""
        self._runner.model = None
        self._config.compilation_config.static_forward_context.clear()
        self._config.compilation_config.static_all_moe_layers.clear()
        gc.collect()

    def drop_cache_pages(self) -> None:
        """Free the KV cache of a CPU shard. Its tensors stay valid, and lose their contents."""
        for layer in self._runner.kv_caches:
            storage = layer.untyped_storage()
            _drop_pages(storage.data_ptr(), storage.nbytes())

    def kernels(self) -> list[str]:
        """Parts of the device kind: what decides the bits, beside the model and the device."""
        model = self._config.model_config
        groups = self._runner.attn_groups[0]
        words = [str(model.dtype).removeprefix("torch.")]
        words += sorted({group.backend.get_name().lower() for group in groups})
        if self._on_gpu:  # One back end's name covers other kernels on each generation.
            words.insert(0, "sm{}{}".format(*torch.cuda.get_device_capability()))
        if self._on_gpu and envs.VLLM_BATCH_INVARIANT:
            words.append("invariant")
        # vLLM picks one of LongRoPE's two sets of factors by max_model_len, for all positions.
        modules = self._worker.get_model().modules()
        if any(getattr(module, "use_long_rope", False) for module in modules):
            words.append("longrope")
        return words

    def forward(self, batch: FlatBatch, chunks: Sequence[RequestChunk]) -> torch.Tensor:
        """[sampled, vocabulary] logits. On a GPU they are still being computed."""
        if self._on_gpu:
            # Steps come on another thread than the start, and a thread has its own device and
            # stream. And a step that sampled nothing may still be reading vLLM's pinned buffers.
            torch.cuda.set_stream(self._stream)
            self._stream.synchronize()
        self._hook.begin(batch, chunks)
        step = _scheduler_output(chunks)
        # Its kernels give stale values a weight of 0, through which a broken row's NaN would
        # reach the block's next owner.
        step.new_block_ids_to_zero = begun_blocks(batch, self.block_size)
        self._worker.execute_model(step)
        return self._hook.take_logits()

    def _load_model(self, tensors: NamedTensors | None) -> None:
        if tensors is not None:
            self._config.load_config.load_format = _GIVEN_FORMAT
            _GivenLoader.tensors = tensors
        self._worker.load_model()

    def _zero_blocks(self, blocks: list[int]) -> None:
        for layer in self._runner.kv_caches:
            layer[blocks] = 0

    def _refuse_model(self) -> None:
        model = self._config.model_config
        reasons = {
            POOLING: model.runner_type != "generate",
            ENCODER_DECODER: model.is_encoder_decoder,
            RECURRENT: model.is_hybrid or model.is_attention_free,
            "is a diffusion model": model.is_diffusion,
            # vLLM is never told where a prompt ends.
            "attends to its prompt in another way than to its output": model.rswa_window,
            "has no prefill in chunks on this device": (
                not self._config.scheduler_config.enable_chunked_prefill
            ),
        }
        for reason, applies in reasons.items():
            if applies:
                raise refusal(self._config_json, reason)

    def _plan_cache(self) -> None:
        if "generate" not in self._worker.get_supported_tasks():
            raise refusal(self._config_json, "needs other input than text")
        if getattr(self._worker.get_model(), "token_lookback_depth", 0):
            raise refusal(self._config_json, "reads earlier tokens beside the KV cache")
        register_all_kvcache_specs(self._config)
        layers = self._worker.get_kv_cache_spec()
        for layer in layers.values():
            if isinstance(layer, caches.MambaSpec):
                raise refusal(self._config_json, RECURRENT)
            if getattr(layer, "non_causal", False):
                raise refusal(self._config_json, "lets a prompt's tokens attend to later ones")
            if type(layer) not in _PLAIN_CACHES:
                raise refusal(self._config_json, f"has a cache of the kind {type(layer).__name__}")
        layouts = [self._worker.get_supported_kv_cache_layouts()]
        layout = resolve_kv_cache_layout(self._config, layouts, list(layers.values()))
        self._worker.set_kv_cache_layout(layout.name)
        self._groups = kv_cache_utils.get_kv_cache_groups(self._config, layers)
        self.block_bytes = kv_cache_utils._pool_bytes_per_block(self._config, self._groups)
        if len(self._groups) != 1 or self._cache_config(self.block_bytes).needs_kv_cache_zeroing:
            raise refusal(self._config_json, "has layers that cannot share one table of KV blocks")
        self.block_size: int = self._groups[0].kv_cache_spec.block_size

    def _cache_config(self, size: int) -> Any:
        # Its caller in vLLM would insist on room for max_model_len, which is the pool's to judge.
        return kv_cache_utils.get_kv_cache_config_from_groups(self._config, self._groups, size)

    def _unlink_shared_memory(self, name: str) -> None:
        """vLLM removes its files at a clean exit, and Ray ends an actor by killing it."""
        get_tp_group().barrier()  # All shards have mapped them.
        for path in Path("/dev/shm").glob(f"*{name}*"):
            path.unlink(missing_ok=True)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raise InvalidParameterError in place of vLLM's errors about a model or an option."""
        try:
            yield
        except InvalidParameterError:
            raise
        except (ValueError, RuntimeError, AssertionError, KeyError) as error:
            words = " ".join(str(error).split())[:500]
            if "trust_remote_code" in str(error):
                raise refusal(
                    self._config_json, "needs code from its repository to be run"
                ) from error
            if "out of memory" in words:
                problem = (
                    "raise tensor_parallel_size if the weights do not fit, or else lower this or "
                    "max_num_batched_tokens"
                )
                problem = f"the GPU ran out of memory; {problem} ({words})"
                raise InvalidParameterError("gpu_memory_utilization", problem) from error
            if "GPU memory utilization" in words:
                raise InvalidParameterError("gpu_memory_utilization", words) from error
            if isinstance(error, RuntimeError) and not isinstance(error, NotImplementedError):
                raise  # It may be a lost neighbour's doing, and the next start may work.
            reason = f"fails to load in vLLM, with {type(error).__name__}: {words}"
            raise refusal(self._config_json, reason) from error


@contextmanager
def _hiding(module: str) -> Iterator[None]:
    hidden = {module: sys.modules.pop(module)} if module in sys.modules else {}
    try:
        yield
    finally:
        sys.modules.update(hidden)


def _drop_pages(address: int, size: int) -> None:
    """Only whole pages, since the rest may hold other allocations."""
    first = round_up(address, mmap.PAGESIZE)
    length = (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _weight_bytes(model: Any) -> int:
    total = sum(tensor.nbytes for tensor in model.parameters())
    # The CPU build hands a linear layer's weight to oneDNN, and leaves an empty one behind, or
    # None for one in 8 bits.
    for layer in model.modules():
        if isinstance(layer, LinearBase) and hasattr(layer, "weight"):
            values = layer.output_size * layer.input_size // layer.tp_size
            if layer.weight is None:
                total += values
            elif not layer.weight.numel():
                total += values * layer.weight.element_size()
    return int(total)


def _arguments(spec: ShardSpec, folder: Path, stored: dict[str, Any], sees_neighbours: bool) -> Any:
    on_cpu = spec.device == "cpu"
    # As on our own kernels. vLLM's quantized ones want 16 bits.
    widens = on_cpu and spec.dtype == "auto" and not stored.get("quantization_config")
    return EngineArgs(
        model=str(folder),
        config_format="hf",
        load_format="safetensors",
        trust_remote_code=False,
        skip_tokenizer_init=True,
        generation_config="vllm",
        language_model_only=True,
        use_tqdm_on_load=False,
        dtype="float32" if widens else spec.dtype,
        max_model_len=spec.max_model_len,
        max_num_seqs=min(spec.max_num_seqs, spec.max_num_batched_tokens),
        max_num_batched_tokens=spec.max_num_batched_tokens,
        enable_chunked_prefill=True,
        enable_prefix_caching=True,
        async_scheduling=False,
        disable_hybrid_kv_cache_manager=True,
        tensor_parallel_size=spec.shards,
        distributed_executor_backend="external_launcher",
        disable_custom_all_reduce=not sees_neighbours,
        gpu_memory_utilization=spec.gpu_memory_utilization,
        # Compiling for the CPU takes minutes, and a C++ compiler.
        enforce_eager=on_cpu,
        # With any size given, the CPU build stops holding the node's memory to the GPU's share.
        kv_cache_memory_bytes=1 if on_cpu else None,
    ).create_engine_config()


def _scheduler_output(chunks: Sequence[RequestChunk]) -> SchedulerOutput:
    step = SchedulerOutput.make_empty()
    known = step.scheduled_cached_reqs
    for name, computed, tokens, is_new, blocks in chunks:
        step.num_scheduled_tokens[name] = tokens
        if is_new:
            # The prompt is a placeholder of one token, so that a reordering has little to move.
            request = NewRequestData(name, [0], [], _UNUSED_PARAMS, None, (blocks,), computed, None)
            request.prefill_token_ids = [0]
            step.finished_req_ids.add(name)
            step.scheduled_new_reqs.append(request)
        else:
            known.req_ids.append(name)
            known.new_block_ids.append((blocks,) if blocks else None)
            known.num_computed_tokens.append(computed)
            known.num_output_tokens.append(0)
    step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
    return step
