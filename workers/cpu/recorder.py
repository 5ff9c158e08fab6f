"""The CPU's operations. Each packs its weights and records an instruction to run later."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.cpu.buffers import Allocator, Buffer, Value, place
from samplepool.workers.cpu.exchange import Gather
from samplepool.workers.cpu.kernels import instructions as code
from samplepool.workers.cpu.kernels.attention import head_bytes
from samplepool.workers.cpu.kernels.formats import PANEL
from samplepool.workers.cpu.packing import Arena, Packed, interleave, pack, pad_rows, stack
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.ops import Activation, Attention, Linear, Norm, Weight
from samplepool.workers.models.rope import Rope
from samplepool.workers.weights.checkpoint import Checkpoint

_ACTIVATIONS = {None: code.NO_ACTIVATION, "silu": code.SILU, "gelu_tanh": code.GELU_TANH}


class Recorder:
    """See `models.ops.Ops`. The program points into this object's memory, so keep it alive."""

    def __init__(
        self, spec: ShardSpec, checkpoint: Checkpoint, num_blocks: int, shares_memory: bool
    ) -> None:
        self.gathers: list[Gather] = []
        self._shares_memory = shares_memory
        self.weights = Arena()
        self.names_read: set[str] = set()
        self._spec = spec
        self._checkpoint: Checkpoint | None = checkpoint
        self._num_blocks = num_blocks
        self._memory = Arena()
        self._instructions: list[dict[str, Any]] = []
        self._buffers: list[Buffer] = []
        self._packed: dict[tuple[Weight, ...], Packed] = {}
        self._rope_tables: dict[Rope, int] = {}
        self._meet()  # No shard may overwrite what another still reads from the last step.

    def finish(self, result: Value, shared: Allocator | None) -> NDArray[Any]:
        """Place the tensors, let go of the checkpoint's files, and return the program."""
        self._checkpoint = None
        result.buffer.last_read = len(self._instructions)
        meetings = [at for at, op in enumerate(self._instructions) if op["kind"] == code.MEET]
        place(self._buffers, meetings, self._memory.allocate, shared or self._memory.allocate)
        program = np.zeros(len(self._instructions), code.INSTRUCTION)
        for record, fields in zip(program, self._instructions, strict=True):
            for name, field in fields.items():
                if isinstance(field, Value):
                    record[f"{name}_stride"] = field.buffer.memory.shape[1]
                record[name] = field.array.ctypes.data if isinstance(field, Value) else field
        return program

    def scratch(self, threads: int, floats: int) -> NDArray[np.float32]:
        return self._memory.allocate(threads * floats * 4).view(np.float32).reshape(threads, floats)

    def incoming(self, width: int) -> Value:
        """A tensor that the caller fills before each run."""
        rows = self._spec.max_num_batched_tokens
        self._buffers.append(Buffer(width, rows, sampled=False, written=-1, last_read=0))
        return Value(self._buffers[-1], width)

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Value:
        packed, width = self._pack((tokens,), stack), tokens.shape[1]
        rows = self._emit(
            code.EMBED,
            width,
            depth=width,
            bias=self._floats(positions),
            first_id=tokens.rows.start,
            stop_id=tokens.rows.stop,
            **packed._asdict(),
        )
        whole = self.gather(rows, range(width), width)
        self.gathers[-1] = self.gathers[-1]._replace(part=tokens.rows, by_token=True)
        return whole

    def norm(self, x: Value, norm: Norm) -> Value:
        gains, bias, size = self._floats(norm.weight), self._floats(norm.bias), norm.weight.shape[0]
        return self._emit(
            code.NORM, x.width, x=x, depth=size, weights=gains, bias=bias, scalar=norm.epsilon
        )

    def linear(
        self,
        x: Value,
        layer: Linear,
        activation: Activation | None = None,
        residual: Value | None = None,
    ) -> Value:
        rows = layer.weight.rows
        added = Value(residual.buffer, len(rows), residual.column + rows.start) if residual else 0
        return self._linear(x, [layer], stack, len(rows), activation, y=added)

    def linears(self, x: Value, layers: Sequence[Linear]) -> Sequence[Value]:
        widths = [len(layer.weight.rows) for layer in layers]
        fused = self._linear(x, layers, stack, sum(widths), None).buffer
        starts = accumulate(widths, initial=0)
        return [Value(fused, width, start) for width, start in zip(widths, starts, strict=False)]

    def gated_linear(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        return self._linear(x, [gate, up], interleave, len(up.weight.rows), activation, gated=True)

    def rope(self, x: Value, rope: Rope) -> Value:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self._memory.keep(rope.table(self._spec.max_model_len))
        head_dim = 2 * len(rope.frequencies)
        return self._emit(code.ROPE, x.width, x=x, depth=head_dim, weights=self._rope_tables[rope])

    def attention(self, queries: Value, keys: Value, values: Value, attention: Attention) -> Value:
        kv_heads = attention.kv_head_of[-1] + 1
        key_cache, value_cache = (
            self._memory.allocate(self._num_blocks * kv_heads * size).ctypes.data
            for size in head_bytes(attention.head_dim)
        )
        layout = {
            "keys": key_cache,
            "values": value_cache,
            "kv_heads": kv_heads,
            "depth": attention.head_dim,
        }
        self._record(code.CACHE, x=keys, y=values, **layout)
        first_heads = np.searchsorted(attention.kv_head_of, range(kv_heads + 1)).astype(np.int64)
        return self._emit(
            code.ATTEND,
            queries.width,
            x=queries,
            first_heads=self._memory.keep(first_heads),
            scalar=attention.scale,
            window=attention.window or self._spec.max_model_len,
            **layout,
        )

    def gather(self, x: Value, columns: range, width: int) -> Value:
        """The instruction that made `x` now writes into whole rows, shared if they can be."""
        buffer = x.buffer
        buffer.width, buffer.own_column, buffer.shared = width, columns.start, self._shares_memory
        self.gathers.append(Gather(len(self._instructions), buffer, columns, by_token=False))
        self._meet()
        return Value(buffer, width, -columns.start)

    def sampled(self, x: Value) -> Value:
        return self._emit(code.SELECT, x.width, x=x)

    def _linear(
        self,
        x: Value,
        layers: Sequence[Linear],
        join: Callable[[Sequence[NDArray[Any]]], NDArray[Any]],
        width: int,
        activation: Activation | None,
        **fields: Any,
    ) -> Value:
        assert x.width == x.buffer.width  # Its last quad reads the zeros that pad a row.
        packed = self._pack(tuple(layer.weight for layer in layers), join)
        biases = [self._read(layer.bias) for layer in layers if layer.bias]
        if biases:
            fields["bias"] = self.weights.keep(pad_rows(join(biases).astype(np.float32), PANEL))
        return self._emit(
            code.LINEAR,
            width,
            x=x,
            depth=x.width,
            activation=_ACTIVATIONS[activation],
            **packed._asdict(),
            **fields,
        )

    def _pack(
        self, weights: tuple[Weight, ...], join: Callable[[Sequence[NDArray[Any]]], NDArray[Any]]
    ) -> Packed:
        if weights not in self._packed:
            self._packed[weights] = pack(join([self._read(part) for part in weights]), self.weights)
        return self._packed[weights]

    def _floats(self, weight: Weight | None) -> int:
        return self.weights.keep(self._read(weight).astype(np.float32)) if weight else 0

    def _read(self, weight: Weight) -> NDArray[Any]:
        assert self._checkpoint is not None
        self.names_read.add(weight.name)
        return self._checkpoint.read(weight)

    def _meet(self) -> None:
        if self._shares_memory:
            self._record(code.MEET)

    def _emit(self, kind: int, width: int, **fields: Any) -> Value:
        sampled = kind == code.SELECT or ("x" in fields and fields["x"].buffer.sampled)
        rows = self._spec.max_logits if sampled else self._spec.max_num_batched_tokens
        now = len(self._instructions)
        out = Value(Buffer(width, rows, sampled, written=now, last_read=now), width)
        self._buffers.append(out.buffer)
        self._record(kind, out=out, width=width, sampled=sampled, **fields)
        return out

    def _record(self, kind: int, **fields: Any) -> None:
        for field in fields.values():
            if isinstance(field, Value):
                field.buffer.last_read = len(self._instructions)
        self._instructions.append({"kind": kind, **fields})
