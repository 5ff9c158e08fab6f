"""The CPU's operations. Each declares its weights, and records an instruction to run later."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.buffers import Allocator, Buffer, CpuValue, place
from samplepool.workers.cpu.exchange import Gather
from samplepool.workers.cpu.kernels import instructions as code
from samplepool.workers.cpu.kernels.attention import head_bytes
from samplepool.workers.cpu.weights import (
    CpuWeightStore,
    PackedBias,
    PackedMatrix,
    PlainFloats,
    StoredWeight,
)
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.ops import Activation, AttentionLayer, Norm
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight

_ACTIVATIONS = {None: code.NO_ACTIVATION, "silu": code.SILU, "gelu_tanh": code.GELU_TANH}


class CpuRecorder:
    """Implements `models.ops.Ops` by recording, and computes nothing.

    The program points into this object's memory, so keep it alive for as long as the program.
    """

    def __init__(
        self, spec: ShardSpec, weights: CpuWeightStore, num_blocks: int, shares_memory: bool
    ) -> None:
        self.gathers: list[Gather] = []
        self._spec = spec
        self._weights = weights
        self._num_blocks = num_blocks
        self._shares_memory = shares_memory
        self._memory = Arena()  # For activations and the KV cache.
        self._constants = Arena()
        self._instructions: list[dict[str, Any]] = []
        self._buffers: list[Buffer] = []
        self._rope_tables: dict[Rope, int] = {}
        self._barrier()  # No shard may overwrite what another still reads from the last step.

    def finish(self, result: CpuValue, shared: Allocator | None) -> NDArray[Any]:
        """Give the tensors their memory, and return the program. It has no weights yet."""
        result.buffer.last_read = len(self._instructions)
        barriers = [at for at, op in enumerate(self._instructions) if op["kind"] == code.BARRIER]
        place(self._buffers, barriers, self._memory.allocate, shared or self._memory.allocate)
        program = np.zeros(len(self._instructions), code.INSTRUCTION)
        for record, fields in zip(program, self._instructions, strict=True):
            for name, field in fields.items():
                if isinstance(field, CpuValue):
                    record[name] = field.array.ctypes.data
                    record[f"{name}_stride"] = field.buffer.memory.shape[1]
                else:
                    record[name] = field
        program = np.repeat(program[:, None], 1 + self._spec.max_loras, 1)
        self._weights.attach(program)
        return program

    def drop_pages(self) -> None:
        """Forget the KV cache and the activations. They take memory again as they are used."""
        self._memory.drop_pages()

    def scratch(self, threads: int, floats: int) -> NDArray[np.float32]:
        return self._memory.allocate(threads * floats * 4).view(np.float32).reshape(threads, floats)

    def incoming(self, width: int) -> CpuValue:
        """A tensor that the caller fills before each run."""
        rows = self._spec.max_num_batched_tokens
        self._buffers.append(Buffer(width=width, rows=rows, sampled=False, written=-1, last_read=0))
        return CpuValue(self._buffers[-1], width)

    def embed(self, tokens: Weight, positions: Weight | None = None) -> CpuValue:
        width = tokens.shape[1]
        self._declare(PackedMatrix((tokens,)))
        if positions:
            self._declare(PlainFloats(positions, "bias"))
        rows = self._emit(
            code.EMBED, width, depth=width, first_id=tokens.rows.start, stop_id=tokens.rows.stop
        )
        whole = self.gather(rows, range(width), width)
        # A shard supplies the whole rows of its own tokens, and not some columns of every row.
        self.gathers[-1] = self.gathers[-1]._replace(part=tokens.rows, by_token=True)
        return whole

    def norm(self, x: CpuValue, norm: Norm) -> CpuValue:
        self._declare(PlainFloats(norm.weight, "weights"))
        if norm.bias:
            self._declare(PlainFloats(norm.bias, "bias"))
        return self._emit(code.NORM, x.width, x=x, depth=norm.size, scalar=norm.epsilon)

    def linear(
        self,
        x: CpuValue,
        layer: Linear,
        activation: Activation | None = None,
        residual: CpuValue | None = None,
    ) -> CpuValue:
        rows = layer.weight.rows
        added = (
            CpuValue(residual.buffer, len(rows), residual.column + rows.start) if residual else 0
        )
        return self._linear(x, [layer], len(rows), activation, y=added)

    def linears(self, x: CpuValue, layers: Sequence[Linear]) -> Sequence[CpuValue]:
        widths = [len(layer.weight.rows) for layer in layers]
        fused = self._linear(x, layers, sum(widths), None).buffer
        starts = accumulate(widths, initial=0)
        return [CpuValue(fused, width, start) for width, start in zip(widths, starts, strict=False)]

    def gated_linear(
        self, x: CpuValue, gate: Linear, up: Linear, activation: Activation
    ) -> CpuValue:
        return self._linear(x, [gate, up], len(up.weight.rows), activation, gated=True)

    def rope(self, x: CpuValue, rope: Rope) -> CpuValue:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self._constants.keep(rope.table(self._spec.max_model_len))
        head_dim = 2 * len(rope.frequencies)
        return self._emit(code.ROPE, x.width, x=x, depth=head_dim, weights=self._rope_tables[rope])

    def attention(
        self, queries: CpuValue, keys: CpuValue, values: CpuValue, attention: AttentionLayer
    ) -> CpuValue:
        kv_heads = attention.kv_head_of[-1] + 1
        key_bytes, value_bytes = head_bytes(attention.head_dim)
        key_cache = self._memory.allocate(self._num_blocks * kv_heads * key_bytes).ctypes.data
        value_cache = self._memory.allocate(self._num_blocks * kv_heads * value_bytes).ctypes.data
        cache_fields = {
            "keys": key_cache,
            "values": value_cache,
            "kv_heads": kv_heads,
            "depth": attention.head_dim,
        }
        self._record(code.CACHE, x=keys, y=values, **cache_fields)
        first_heads = np.searchsorted(attention.kv_head_of, range(kv_heads + 1)).astype(np.int64)
        return self._emit(
            code.ATTEND,
            queries.width,
            x=queries,
            first_heads=self._constants.keep(first_heads),
            scalar=attention.scale,
            window=attention.window or self._spec.max_model_len,
            **cache_fields,
        )

    def gather(self, x: CpuValue, columns: range, width: int) -> CpuValue:
        """Widen the buffer of `x` to all columns, so that its instruction writes ours in place.

        In shared memory a barrier then completes the gather. Over sockets, the back end stops the
        program here and exchanges the columns.
        """
        buffer = x.buffer
        buffer.width = width
        buffer.own_column = columns.start
        buffer.shared = self._shares_memory
        self.gathers.append(
            Gather(before=len(self._instructions), buffer=buffer, part=columns, by_token=False)
        )
        self._barrier()
        return CpuValue(buffer, width, -columns.start)

    def sampled(self, x: CpuValue) -> CpuValue:
        return self._emit(code.SELECT, x.width, x=x)

    def _linear(
        self,
        x: CpuValue,
        layers: Sequence[Linear],
        width: int,
        activation: Activation | None,
        gated: bool = False,
        **fields: Any,
    ) -> CpuValue:
        assert x.width == x.buffer.width  # Its last quad reads the zeros that pad a row.
        if self._spec.max_loras:
            ranks = round_up(len(layers) * self._spec.max_lora_rank, LANES)
            fields["low"] = self._emit(code.LORA_DOWN, ranks, x=x, depth=x.width)
        self._declare(PackedMatrix(tuple(layer.weight for layer in layers), gated))
        if biases := tuple(layer.bias for layer in layers if layer.bias):
            self._declare(PackedBias(biases, gated))
        return self._emit(
            code.LINEAR,
            width,
            x=x,
            depth=x.width,
            activation=_ACTIVATIONS[activation],
            gated=gated,
            **fields,
        )

    def _declare(self, stored: StoredWeight) -> None:
        """The instruction that is recorded next reads this weight."""
        self._weights.declare(stored, len(self._instructions))

    def _barrier(self) -> None:
        if self._shares_memory:
            self._record(code.BARRIER)

    def _emit(self, kind: int, width: int, **fields: Any) -> CpuValue:
        """Record an instruction that has an output of `width` columns, and return that output."""
        sampled = kind == code.SELECT or ("x" in fields and fields["x"].buffer.sampled)
        rows = self._spec.max_logits if sampled else self._spec.max_num_batched_tokens
        now = len(self._instructions)
        buffer = Buffer(width=width, rows=rows, sampled=sampled, written=now, last_read=now)
        self._buffers.append(buffer)
        out = CpuValue(buffer, width)
        self._record(kind, out=out, width=width, sampled=sampled, **fields)
        return out

    def _record(self, kind: int, **fields: Any) -> None:
        for field in fields.values():
            if isinstance(field, CpuValue):
                field.buffer.last_read = len(self._instructions)
        self._instructions.append({"kind": kind, **fields})
