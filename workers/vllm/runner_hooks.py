"""Have one of vLLM's two model runners read our tokens, and give the logits that we want.

A runner is told of no token, and samples none. So each step's tokens are written into its tables
once it has put the requests in its own order. Make a hook only after vLLM has warmed up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samplepool.workers.backend import FlatBatch
from samplepool.workers.vllm.requests import RequestChunk, places

ToDevice = Callable[[NDArray[Any]], torch.Tensor]


class RunnerHook:
    """Call `begin`, then the worker's `execute_model`, then `take_logits`."""

    def __init__(self, runner: Any, to_device: ToDevice) -> None:
        self._runner = runner
        self._to_device = to_device

    def begin(self, batch: FlatBatch, chunks: Sequence[RequestChunk]) -> None:
        self._batch = batch
        self._chunks = chunks

    def take_logits(self) -> torch.Tensor:
        state = self._runner.execute_model_state
        self._runner.execute_model_state = None
        return self._logits_of(state)[: len(self._batch.sampled)]

    def _logits_of(self, state: Any) -> torch.Tensor:
        raise NotImplementedError

    def _sampled_indices(self, indices: NDArray[np.int64]) -> torch.Tensor:
        """`indices` are those of all our tokens in vLLM's batch."""
        sampled = self._batch.sampled
        # Not all kernels and collectives take zero rows.
        return self._to_device(indices[sampled] if len(sampled) else indices[:1])


class V1Hook(RunnerHook):
    """That runner keeps the tokens on the host, and computes the logits within the step."""

    def __init__(self, runner: Any, to_device: ToDevice) -> None:
        super().__init__(runner, to_device)
        self._their_prepare_inputs = self._runner._prepare_inputs
        self._runner._prepare_inputs = self._prepare_inputs

    def _prepare_inputs(self, *arguments: Any) -> Any:
        table = self._runner.input_batch
        order = [table.req_id_to_index[chunk.name] for chunk in self._chunks]
        lines, indices = places(self._chunks, order)
        table.token_ids_cpu[lines, self._batch.positions] = self._batch.token_ids
        _, *others = self._their_prepare_inputs(*arguments)
        return self._sampled_indices(indices), *others

    def _logits_of(self, state: Any) -> torch.Tensor:
        logits: torch.Tensor = state.logits
        return logits


class V2Hook(RunnerHook):
    """That runner keeps tokens and lengths on the device, and its step ends before the logits."""

    def __init__(self, runner: Any, to_device: ToDevice) -> None:
        super().__init__(runner, to_device)
        self._their_update_requests = self._runner.update_requests
        self._their_prepare_inputs = self._runner.prepare_inputs
        self._runner.update_requests = self._update_requests
        self._runner.prepare_inputs = self._prepare_inputs

    def _update_requests(self, step: Any) -> None:
        """It would advance the lengths only as it samples."""
        self._their_update_requests(step)
        states = self._runner.req_states
        for name, computed, tokens, _, _ in self._chunks:
            line = states.req_id_to_index[name]
            states.num_computed_tokens.stage_write_elem(line, computed)
            # Attention and CUDA graphs treat rows within their prompt apart from decoding ones.
            is_prefill = tokens > 1 or not computed
            states.prefill_len.np[line] = computed + tokens if is_prefill else computed
            states.num_computed_prefill_tokens[line] = computed
        states.num_computed_tokens.apply_write()
        states.prefill_len.copy_to_uva()

    def _prepare_inputs(self, *arguments: Any) -> Any:
        inputs = self._their_prepare_inputs(*arguments)
        line_of = {name: line for line, name in enumerate(inputs.req_ids)}
        _, indices = places(self._chunks, [line_of[chunk.name] for chunk in self._chunks])
        token_ids = np.empty_like(self._batch.token_ids)
        token_ids[indices] = self._batch.token_ids
        inputs.input_ids[: len(token_ids)] = self._to_device(token_ids)
        self._wanted = self._sampled_indices(indices)
        return inputs

    def _logits_of(self, state: Any) -> torch.Tensor:
        with torch.inference_mode():
            logits: torch.Tensor = self._runner.model.compute_logits(
                state.hidden_states[self._wanted]
            )
        return logits
