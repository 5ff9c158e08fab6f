"""The CPU's operations. Each declares its weights, and records an instruction to run later."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from samplepool._integers import round_up
from samplepool.sampling.cpu.simd import LANES
from samplepool.workers.capacity import CacheSize
from samplepool.workers.cpu.arithmetic import (
    EXACT_PRODUCT,
    Product,
    attention_arithmetic,
    cache_itemsize,
    layer_product,
    table_product,
)
from samplepool.workers.cpu.buffers import CpuValue
from samplepool.workers.cpu.groups import GroupRecorder
from samplepool.workers.cpu.kernels import instructions as code
from samplepool.workers.cpu.kernels.attention import score_floats, scratch_floats
from samplepool.workers.cpu.kernels.delta import convolution_bytes, matrix_bytes
from samplepool.workers.cpu.kernels.kv_cache import head_bytes
from samplepool.workers.cpu.kernels.linear import LINEAR_SCRATCH
from samplepool.workers.cpu.kernels.routing import ROUTE_SCRATCH
from samplepool.workers.cpu.kernels.split_attention import score_rows
from samplepool.workers.cpu.program import ProgramBuilder, activation_fields
from samplepool.workers.cpu.weights import PackedMatrix, PlainFloats
from samplepool.workers.models.ops import (
    Activation,
    AttentionLayer,
    DeltaLayer,
    ExpertRouter,
    Experts,
    Norm,
)
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight


class CpuRecorder:
    """Implements `models.ops.Ops` by recording into `program`, and computes nothing."""

    def __init__(self, program: ProgramBuilder, cache: CacheSize) -> None:
        self.scratch_floats = LINEAR_SCRATCH  # What a thread needs for the instructions so far.
        self.groups = GroupRecorder(program)
        self._program = program
        self._spec = program.spec
        self._cache = cache
        self._rope_tables: dict[Rope, int] = {}
        self._caches: dict[int, dict[str, int]] = {}  # By layer: the fields that describe it.
        self._scores: dict[int, int] = {}  # By their rows: where split attention has its scores.

    def embed(self, tokens: Weight, positions: Weight | None = None) -> CpuValue:
        program = self._program
        _, width = tokens.read_shape
        product = table_product(self._spec)
        program.declare(PackedMatrix((tokens,), product=product))
        if positions:
            program.declare(PlainFloats(positions, "bias"))
        own_ids = {"first_id": tokens.rows.start, "stop_id": tokens.rows.stop}
        rows = program.emit(code.EMBED, width, depth=width, **own_ids, **product._asdict())
        whole = program.gather(rows, range(width), width)
        # A shard supplies the whole rows of its own tokens, and not some columns of every row.
        program.gathers[-1] = program.gathers[-1]._replace(part=tokens.rows, by_token=True)
        return whole

    def norm(self, x: CpuValue, norm: Norm) -> CpuValue:
        program = self._program
        ones = None
        if norm.weight:
            program.declare(PlainFloats(norm.weight, "weights"))
        else:
            ones = program.constants.keep(np.ones(norm.size, np.float32))
        if norm.bias:
            program.declare(PlainFloats(norm.bias, "bias"))
        return program.emit(
            code.NORM, x.width, x=x, depth=norm.size, scalar=norm.epsilon, weights=ones
        )

    def linear(
        self,
        x: CpuValue,
        layer: Linear,
        activation: Activation | None = None,
        residual: CpuValue | None = None,
    ) -> CpuValue:
        rows = layer.weight.rows
        added = residual.columns(rows) if residual else None
        return self._linear(x, [layer], len(rows), activation, y=added)

    def linears(self, x: CpuValue, layers: Sequence[Linear]) -> Sequence[CpuValue]:
        outputs: list[CpuValue] = []
        for _, alike in groupby(layers, lambda layer: self._product(x, layer)):
            outputs += self._fused(x, list(alike))
        return outputs

    def gated_linear(
        self, x: CpuValue, gate: Linear, up: Linear, activation: Activation
    ) -> CpuValue:
        return self._linear(x, [gate, up], len(up.weight.rows), activation, gated=True)

    def pointwise(
        self,
        x: CpuValue,
        *,
        activation: Activation | None = None,
        times: CpuValue | None = None,
        gains: Weight | None = None,
        scale: float = 1,
        plus: CpuValue | None = None,
    ) -> CpuValue:
        if gains:
            self._program.declare(PlainFloats(gains, "weights"))
        return self._program.emit(
            code.POINTWISE,
            x.width,
            x=x,
            y=plus,
            times=times,
            one_factor=times is not None and times.width == 1,
            one_gain=gains is not None and len(gains.rows) == 1,
            scalar=scale,
            **activation_fields(activation),
        )

    def softcap(self, x: CpuValue, cap: float) -> CpuValue:
        return self._program.emit(code.SOFTCAP, x.width, x=x, limit=cap)

    def rope(self, x: CpuValue, rope: Rope) -> CpuValue:
        if rope not in self._rope_tables:
            table = rope.table(self._spec.max_model_len)
            self._rope_tables[rope] = self._program.constants.keep(table)
        return self._program.emit(
            code.ROPE,
            x.width,
            x=x,
            depth=rope.head_dim,
            rotated=2 * len(rope.frequencies),
            interleaved=rope.interleaved,
            weights=self._rope_tables[rope],
        )

    def attention(
        self,
        queries: CpuValue,
        keys: CpuValue | None,
        values: CpuValue | None,
        attention: AttentionLayer,
    ) -> CpuValue:
        program = self._program
        if keys:
            self._caches[attention.layer] = self._allocate_cache(attention)
            program.record(code.CACHE, x=keys, y=values, **self._caches[attention.layer])
        cache = self._caches[attention.layer]
        self._need_scratch(scratch_floats(attention.head_dim, self._spec.max_model_len))
        first_heads = np.searchsorted(attention.kv_head_of, range(attention.kv_heads + 1))
        heads = int(np.diff(first_heads).max(initial=1))
        fields = {
            "x": queries,
            "first_heads": program.constants.keep(first_heads.astype(np.int64)),
            "members": heads,
            "scalar": attention.scale,
            "window": attention.window or self._spec.max_model_len,
            "arithmetic": attention_arithmetic(self._spec),
            **self._shared_scores(heads),
            **cache,
        }
        sinks = PlainFloats(attention.sinks, "bias") if attention.sinks else None
        program.record(code.SCORE, **fields)
        if sinks:
            program.declare(sinks)
        program.record(code.SOFTMAX, **fields)
        if sinks:
            program.declare(sinks)
        return program.emit(code.ATTEND, len(attention.kv_head_of) * cache["value_dim"], **fields)

    def route(self, x: CpuValue, router: ExpertRouter) -> CpuValue:
        # It is small, and a rounded score could send a token to another expert.
        width = len(router.logits.weight.rows)
        logits = self._linear(x, [router.logits], width, None, product=EXACT_PRODUCT)
        self._need_scratch(ROUTE_SCRATCH * logits.width)
        return self.groups.route(logits, router)

    def experts(
        self, x: CpuValue, routes: CpuValue, experts: Experts, residual: CpuValue | None = None
    ) -> CpuValue:
        return self.groups.experts(x, routes, experts, residual)

    def gather(self, x: CpuValue, columns: range, width: int) -> CpuValue:
        return self._program.gather(x, columns, width)

    def columns(self, x: CpuValue, columns: range) -> CpuValue:
        return x.columns(columns)

    def sampled(self, x: CpuValue) -> CpuValue:
        return self._program.emit(code.SELECT, x.width, x=x)

    def head_linears(
        self, x: CpuValue, heads: Sequence[Weight], backward: bool = False
    ) -> CpuValue:
        return self.groups.head_linears(x, heads, backward)

    def join_heads(self, first: CpuValue, second: CpuValue, heads: int) -> CpuValue:
        return self._program.emit(
            code.JOIN_HEADS,
            first.width + second.width,
            x=first,
            y=second,
            members=heads,
            depth=first.width // heads,
            value_dim=second.width // heads,
        )

    def gated_delta(
        self,
        queries: CpuValue,
        keys: CpuValue,
        values: CpuValue,
        steps: CpuValue,
        strengths: CpuValue,
        layer: DeltaLayer,
    ) -> CpuValue:
        program = self._program
        heads = len(layer.key_head_of)
        query_taps, key_taps, value_taps = layer.convolutions
        queries = self._convolve(queries, query_taps, layer.key_dim, length=layer.key_dim**-0.5)
        keys = self._convolve(keys, key_taps, layer.key_dim, length=1)
        values = self._convolve(values, value_taps, layer.value_dim, length=None)
        program.declare(PlainFloats(layer.log_rates, "weights"))
        program.declare(PlainFloats(layer.step_bias, "bias"))
        gates = program.emit(code.GATES, 2 * heads, x=steps, y=strengths, members=heads)
        return program.emit(
            code.DELTA,
            values.width,
            x=queries,
            y=keys,
            times=values,
            gates=gates,
            members=heads,
            depth=layer.key_dim,
            value_dim=layer.value_dim,
            first_heads=program.constants.keep(np.array(layer.key_head_of, np.int64)),
            keys=self._allocate_states(heads * matrix_bytes(layer.key_dim, layer.value_dim)),
        )

    def _convolve(self, x: CpuValue, taps: Weight, head_dim: int, length: float | None) -> CpuValue:
        """Each head of the result is scaled to `length`, if that is given."""
        self._program.declare(PlainFloats(taps, "weights", transposed=True))
        return self._program.emit(
            code.CONVOLVE,
            x.width,
            x=x,
            members=x.width // head_dim,
            depth=head_dim,
            window=taps.shape[-1],
            scalar=length,
            keys=self._allocate_states(convolution_bytes(x.width, taps.shape[-1])),
        )

    def _allocate_states(self, state_bytes: int) -> int:
        return self._program.memory.allocate(self._cache.num_states * state_bytes).ctypes.data

    def _fused(self, x: CpuValue, layers: Sequence[Linear]) -> list[CpuValue]:
        edges = list(accumulate((len(layer.weight.rows) for layer in layers), initial=0))
        fused = self._linear(x, layers, edges[-1], None)
        return [fused.columns(range(start, stop)) for start, stop in pairwise(edges)]

    def _product(self, x: CpuValue, layer: Linear) -> Product:
        if x.buffer.sampled:
            return table_product(self._spec)
        return layer_product(self._spec, layer.weight.is_sensitive)

    def _linear(
        self,
        x: CpuValue,
        layers: Sequence[Linear],
        width: int,
        activation: Activation | None,
        gated: bool = False,
        product: Product | None = None,
        **fields: Any,
    ) -> CpuValue:
        program = self._program
        assert x.width == x.buffer.width  # Its last quad reads the zeros that pad a row.
        if product is None:
            product = self._product(x, layers[0])
        fields |= program.narrow(x, product)
        if self._spec.max_loras:
            ranks = round_up(len(layers) * self._spec.max_lora_rank, LANES)
            sampled = x.buffer.sampled
            fields["low"] = program.output(ranks, sampled)
            program.record(code.LORA_DOWN, x=x, low=fields["low"], depth=x.width, sampled=sampled)
        program.declare_layers(layers, gated, product)
        fields |= activation_fields(activation)
        return program.emit(code.LINEAR, width, gated=gated, **fields)

    def _allocate_cache(self, attention: AttentionLayer) -> dict[str, int]:
        size = self._cache
        in_window_pool = size.window is not None and attention.window == size.window
        heads = (size.num_window_blocks if in_window_pool else size.num_blocks) * attention.kv_heads
        itemsize = cache_itemsize(self._spec)
        key_bytes, value_bytes = head_bytes(attention.head_dim, attention.value_dim, itemsize)
        return {
            "keys": self._program.memory.allocate(heads * key_bytes).ctypes.data,
            "values": self._program.memory.allocate(heads * value_bytes).ctypes.data,
            "paired_cache": itemsize == 2,
            "in_window_pool": in_window_pool,
            "kv_heads": attention.kv_heads,
            "depth": attention.head_dim,
            "value_dim": attention.value_dim or attention.head_dim,
        }

    def _shared_scores(self, heads: int) -> dict[str, int]:
        rows = score_rows(heads, self._spec.threads)
        stride = score_floats(self._spec.max_model_len)
        if rows not in self._scores:
            self._scores[rows] = self._program.memory.allocate(4 * rows * stride).ctypes.data
        return {"scores": self._scores[rows], "scores_stride": stride}

    def _need_scratch(self, floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, round_up(floats, LANES))
