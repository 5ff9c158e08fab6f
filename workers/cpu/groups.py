"""Record a layer's experts, or its matrices for each head. See kernels/grouped.py."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.cpu.arithmetic import layer_product
from samplepool.workers.cpu.buffers import Buffer, CpuValue
from samplepool.workers.cpu.kernels import instructions as code
from samplepool.workers.cpu.kernels.routing import sorting_bytes
from samplepool.workers.cpu.program import ProgramBuilder, activation_fields
from samplepool.workers.cpu.weights import PackedMatrix, PlainFloats
from samplepool.workers.models.ops import ExpertRouter, Experts
from samplepool.workers.models.weight import Linear, Weight


class GroupRecorder:
    def __init__(self, program: ProgramBuilder) -> None:
        self._program = program
        # By the buffer that has a router's weights, in the layers' order: its [tokens, top_k] ids.
        self._ids: dict[Buffer, NDArray[np.int32]] = {}

    def routed_experts(self, tokens: int) -> NDArray[np.int32]:
        by_layer = [ids[:tokens] for ids in self._ids.values()]
        return np.stack(by_layer, 1) if by_layer else np.zeros((tokens, 0, 0), np.int32)

    def route(self, logits: CpuValue, router: ExpertRouter) -> CpuValue:
        program = self._program
        tokens = program.spec.max_num_batched_tokens
        ids = program.memory.allocate(4 * tokens * router.top_k).view(np.int32)
        if router.gains:
            program.declare(PlainFloats(router.gains, "weights"))
        if router.choice_bias:
            program.declare(PlainFloats(router.choice_bias, "bias"))
        routes = program.emit(
            code.ROUTE,
            router.top_k,
            x=logits,
            ids=ids.ctypes.data,
            members=logits.width,
            top_k=router.top_k,
            activation=code.SIGMOID if router.scoring == "sigmoid" else code.NO_ACTIVATION,
            renormalizes=router.renormalizes,
            scalar=router.scale,
            groups=router.groups,
            top_groups=router.top_groups,
        )
        self._ids[routes.buffer] = ids.reshape(tokens, router.top_k)
        return routes

    def experts(
        self, x: CpuValue, routes: CpuValue, experts: Experts, residual: CpuValue | None
    ) -> CpuValue:
        program = self._program
        ids = self._ids[routes.buffer]
        count = len(experts.down)
        # Each layer has its own, since a thread that lags by a layer still counts its tasks by it.
        address = program.memory.allocate(sorting_bytes(count, ids.size)).ctypes.data
        sorting = {"members": count, "top_k": routes.width, "sorting": address}
        program.record(code.SORT, ids=ids.ctypes.data, **sorting)
        inputs = program.output(x.width, rows_per_token=routes.width)
        program.record(code.DISPATCH, x=x, out=inputs, width=x.width, **sorting)

        gated = list(zip(experts.gate, experts.up, strict=True))
        inner = self._multiply(inputs, gated, sorting, activation_fields(experts.activation))
        down = experts.down[0].weight
        inner = program.gather(inner, experts.up[0].weight.rows, down.shape[1])
        outputs = self._multiply(inner, [(layer,) for layer in experts.down], sorting, {})
        added = residual.columns(down.rows) if residual else None
        return program.emit(
            code.COMBINE, outputs.width, x=outputs, times=routes, y=added, **sorting
        )

    def head_linears(self, x: CpuValue, heads: Sequence[Weight], backward: bool) -> CpuValue:
        program = self._program
        count = len(heads)
        width, depth = heads[0].read_shape[::-1] if backward else heads[0].read_shape
        ranks = round_up(program.spec.max_lora_rank, LANES)
        low = self._project_down(count * ranks, 1, {"members": count})
        out = program.output(count * width)
        program.record(code.GROUP, members=count, width=width)
        for head, weight in enumerate(heads):
            program.declare(PackedMatrix((weight,), backward=backward))
            program.record(
                code.MEMBER,
                x=_part(x, head, depth),
                inputs=_part(x, head, depth),
                out=_part(out, head, width),
                low=_part(low, head, ranks) if low else None,
                width=width,
                depth=depth,
            )
        return out

    def _multiply(
        self,
        x: CpuValue,
        members: Sequence[Sequence[Linear]],
        sorting: dict[str, int],
        activation: dict[str, Any],
    ) -> CpuValue:
        """Each expert's product with its own rows of x. It has one layer, or a gate and an up."""
        program = self._program
        gated = len(members[0]) == 2
        width = len(members[0][0].weight.rows)
        ranks = round_up(len(members[0]) * program.spec.max_lora_rank, LANES)
        product = layer_product(program.spec)
        inputs = program.narrow(x, product)
        low = self._project_down(ranks, x.buffer.rows_per_token, sorting)
        out = program.output(width, rows_per_token=x.buffer.rows_per_token)
        program.record(code.GROUP, width=width, gated=gated, **sorting)
        for layers in members:
            program.declare_layers(layers, gated, product)
            outputs = {"out": out, "width": width, "gated": gated}
            program.record(code.MEMBER, low=low, **inputs, **outputs, **activation)
        return out

    def _project_down(
        self, ranks: int, rows_per_token: int, fields: dict[str, int]
    ) -> CpuValue | None:
        if not self._program.spec.max_loras:
            return None
        low = self._program.output(ranks, rows_per_token=rows_per_token)
        self._program.record(code.GROUP_LORA_DOWN, **fields)
        return low


def _part(x: CpuValue, index: int, width: int) -> CpuValue:
    return x.columns(range(index * width, (index + 1) * width))
