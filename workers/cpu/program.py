"""A program while it is recorded: its instructions, their buffers, and where shards must meet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.arithmetic import Product
from samplepool.workers.cpu.buffers import Allocator, Buffer, CpuValue, place
from samplepool.workers.cpu.exchange import Gather
from samplepool.workers.cpu.kernels import instructions as code
from samplepool.workers.cpu.weights import CpuWeightStore, PackedBias, PackedMatrix, StoredWeight
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.ops import Activation, ClampedSwiglu
from samplepool.workers.models.weight import Linear

_ACTIVATIONS = {
    None: code.NO_ACTIVATION,
    "silu": code.SILU,
    "gelu_tanh": code.GELU_TANH,
    "gelu": code.GELU,
    "sigmoid": code.SIGMOID,
}


class ProgramBuilder:
    """The program points into this object's memory, so keep it alive for as long as the program."""

    def __init__(self, spec: ShardSpec, weights: CpuWeightStore, shares_memory: bool) -> None:
        self.spec = spec
        self.gathers: list[Gather] = []
        self.memory = Arena()  # For activations and the KV cache.
        self.constants = Arena()
        self._weights = weights
        self._shares_memory = shares_memory
        self._instructions: list[dict[str, Any]] = []
        self._buffers: list[Buffer] = []
        self._barrier()  # No shard may overwrite what another still reads from the last step.

    def finish(self, result: CpuValue, shared: Allocator | None) -> NDArray[Any]:
        """Give the tensors their memory, and return the program. It has no weights yet."""
        result.buffer.last_read = len(self._instructions)
        barriers = [at for at, op in enumerate(self._instructions) if op["kind"] == code.BARRIER]
        place(self._buffers, barriers, self.memory.allocate, shared or self.memory.allocate)
        program = np.zeros(len(self._instructions), code.INSTRUCTION)
        for record, fields in zip(program, self._instructions, strict=True):
            for name, field in fields.items():
                if isinstance(field, CpuValue):
                    record[name] = field.array.ctypes.data
                    record[f"{name}_stride"] = field.buffer.memory.shape[1]
                elif field is not None:
                    record[name] = field
        program = np.repeat(program[:, None], 1 + self.spec.max_loras, 1)
        self._weights.attach(program)
        return program

    def scratch(self, threads: int, floats: int) -> NDArray[np.float32]:
        return self.memory.allocate(threads * floats * 4).view(np.float32).reshape(threads, floats)

    def incoming(self, width: int) -> CpuValue:
        """A tensor that the caller fills before each run."""
        rows = self.spec.max_num_batched_tokens
        self._buffers.append(Buffer(width=width, rows=rows, sampled=False, written=-1, last_read=0))
        return CpuValue(self._buffers[-1], width)

    def declare(self, stored: StoredWeight) -> None:
        """The instruction that is recorded next reads this weight."""
        self._weights.declare(stored, len(self._instructions))

    def declare_layers(self, layers: Sequence[Linear], gated: bool, product: Product) -> None:
        """Likewise, it runs these linear layers as one."""
        self.declare(PackedMatrix(tuple(layer.weight for layer in layers), gated, product=product))
        if biases := tuple(layer.bias for layer in layers if layer.bias):
            self.declare(PackedBias(biases, gated))

    def narrow(self, x: CpuValue, product: Product) -> dict[str, Any]:
        """Prepare x for such a product, and return the fields of an instruction that makes it."""
        inputs = x
        if product.arithmetic != code.EXACT:
            rows = x.buffer.rows_per_token
            sampled = x.buffer.sampled
            inputs = self.output(product.input_words(x.width), sampled, rows)
            shape = {"depth": x.width, "top_k": rows, "sampled": sampled}
            self.record(code.NARROW, x=x, out=inputs, arithmetic=product.arithmetic, **shape)
        return {"x": x, "inputs": inputs, "depth": x.width, **product._asdict()}

    def output(self, width: int, sampled: bool = False, rows_per_token: int = 1) -> CpuValue:
        """A tensor for the instruction that is recorded next to write."""
        tokens = self.spec.max_logits if sampled else self.spec.max_num_batched_tokens
        now = len(self._instructions)
        buffer = Buffer(
            width=width,
            rows=tokens * rows_per_token,
            rows_per_token=rows_per_token,
            sampled=sampled,
            written=now,
            last_read=now,
        )
        self._buffers.append(buffer)
        return CpuValue(buffer, width)

    def emit(self, kind: int, width: int, **fields: Any) -> CpuValue:
        """Record an instruction that has an output of `width` columns, and return that output."""
        sampled = kind == code.SELECT or ("x" in fields and fields["x"].buffer.sampled)
        out = self.output(width, sampled)
        self.record(kind, out=out, width=width, sampled=sampled, **fields)
        return out

    def record(self, kind: int, **fields: Any) -> None:
        """A field that is left out or None is 0."""
        for field in fields.values():
            if isinstance(field, CpuValue):
                field.buffer.last_read = len(self._instructions)
        self._instructions.append({"kind": kind, **fields})

    def gather(self, x: CpuValue, columns: range, width: int) -> CpuValue:
        """Widen the buffer of `x` to all columns, so that its instruction writes ours in place.

        In shared memory a barrier then completes the gather. Over sockets, the back end stops the
        program here and exchanges the columns.
        """
        buffer = x.buffer
        assert x.width == buffer.width
        buffer.width = width
        buffer.own_column = columns.start
        buffer.shared = self._shares_memory
        self.gathers.append(
            Gather(before=len(self._instructions), buffer=buffer, part=columns, by_token=False)
        )
        self._barrier()
        return CpuValue(buffer, width, -columns.start)

    def _barrier(self) -> None:
        if self._shares_memory:
            self.record(code.BARRIER)


def activation_fields(activation: Activation | ClampedSwiglu | None) -> dict[str, Any]:
    if not isinstance(activation, ClampedSwiglu):
        return {"activation": _ACTIVATIONS[activation]}
    return {
        "activation": code.CLAMPED_SWIGLU,
        "scalar": activation.alpha,
        "limit": activation.limit,
    }
