"""The GPU's operations. Each declares its weights, and records a call to make at every step."""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import torch

from samplepool.sampling.primitives import Collective
from samplepool.workers.cuda.adapters import CudaAdapterStore, Launcher
from samplepool.workers.cuda.inputs import CudaInputs
from samplepool.workers.cuda.kernels.attention import AttentionScratch, PagedAttention
from samplepool.workers.cuda.kernels.cache import CudaKVCache
from samplepool.workers.cuda.kernels.experts import ExpertMatrices
from samplepool.workers.cuda.kernels.linear import Matrix
from samplepool.workers.cuda.kernels.pointwise import Pointwise
from samplepool.workers.cuda.kernels.routing import ExpertChoice, ExpertSum, Routes
from samplepool.workers.cuda.kernels.rowwise import Embedding, Normalization
from samplepool.workers.cuda.kernels.tiles import router_segments, segments_of
from samplepool.workers.cuda.peers import ColumnGather
from samplepool.workers.cuda.program import INCOMING, CudaProgram, CudaValue
from samplepool.workers.cuda.schedule import AttentionSchedule
from samplepool.workers.cuda.target import Target
from samplepool.workers.cuda.weights import CudaUnit, CudaWeightStore
from samplepool.workers.models.ops import (
    Activation,
    AttentionLayer,
    ClampedSwiglu,
    DeltaLayer,
    ExpertRouter,
    Experts,
    Norm,
)
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight


class CudaRecorder:
    """Implements `models.ops.Ops` by recording two programs.

    `body` runs on every token, and is what a CUDA graph captures. `head` gives the logits of the
    sampled tokens, and only a last stage has one. The stage's routers write their experts' ids to
    `routed`, which is [routers, tokens, top_k].
    """

    def __init__(
        self,
        target: Target,
        *,
        weights: CudaWeightStore,
        adapters: CudaAdapterStore | None,
        cache: CudaKVCache,
        routed: torch.Tensor,
        peers: Collective | None,
        max_model_len: int,
    ) -> None:
        self.body = self._program = CudaProgram()
        self.head: CudaProgram | None = None
        self._target = target
        self._weights = weights
        self._adapters = adapters
        self._cache = cache
        self._routed = routed
        self._peers = peers
        self._max_model_len = max_model_len
        self._rope_tables: dict[Rope, torch.Tensor] = {}
        self._scratch: dict[Hashable, AttentionScratch] = {}
        self._embedded: dict[Hashable, CudaValue] = {}
        self._routers: dict[CudaValue, ExpertRouter] = {}
        self._arrivals = target.zeros(target.processors, dtype=torch.int32)

    @property
    def schedules(self) -> list[AttentionSchedule]:
        return [scratch.schedule for scratch in self._scratch.values()]

    def embed(self, tokens: Weight, positions: Weight | None = None) -> CudaValue:
        """A table is looked up once, however many layers ask."""
        if known := self._embedded.get((tokens, positions)):
            return known
        look_up = self._launcher(
            Embedding,
            {"table": _single(tokens), "by_position": _single(positions)},
            first_id=tokens.rows.start,
        )
        x = self._program.add(lambda inputs: look_up(inputs, inputs.token_ids, inputs.positions))
        if peers := self._peers:  # All shards but one give zeros, so this sum is exact.
            x = self._program.add(lambda _, own: peers.all_gather(own).sum(0), x)
        self._embedded[tokens, positions] = x
        return x

    def norm(self, x: CudaValue, norm: Norm) -> CudaValue:
        units = {"gains": _single(norm.weight), "bias": _single(norm.bias)}
        normalize = self._launcher(Normalization, units, size=norm.size, epsilon=norm.epsilon)
        return self._program.add(normalize, x)

    def linear(
        self,
        x: CudaValue,
        layer: Linear,
        activation: Activation | None = None,
        residual: CudaValue | None = None,
    ) -> CudaValue:
        added = [residual.part(layer.weight.rows)] if residual else []
        return self._program.add(self._matrix([layer], activation=activation), x, *added)

    def linears(self, x: CudaValue, layers: Sequence[Linear]) -> Sequence[CudaValue]:
        fused = self._program.add(self._matrix(layers), x)
        edges = accumulate((len(layer.weight.rows) for layer in layers), initial=0)
        return [fused.part(range(start, stop)) for start, stop in pairwise(edges)]

    def gated_linear(
        self, x: CudaValue, gate: Linear, up: Linear, activation: Activation
    ) -> CudaValue:
        return self._program.add(self._matrix([gate, up], gated=True, activation=activation), x)

    def pointwise(
        self,
        x: CudaValue,
        *,
        activation: Activation | None = None,
        times: CudaValue | None = None,
        gains: Weight | None = None,
        scale: float = 1,
        plus: CudaValue | None = None,
    ) -> CudaValue:
        units = {"gains": _single(gains)}
        launch = self._launcher(Pointwise, units, activation=activation, scale=scale)
        return self._program.add(launch, x, times, plus)

    def softcap(self, x: CudaValue, cap: float) -> CudaValue:
        launch = self._launcher(Pointwise, {}, divisor=cap, activation="tanh", scale=cap)
        return self._program.add(launch, x)

    def rope(self, x: CudaValue, rope: Rope) -> CudaValue:
        """It launches nothing: the kernel that fills the cache also applies the table."""
        assert not rope.interleaved
        if rope not in self._rope_tables:
            table = torch.from_numpy(rope.table(self._max_model_len))
            self._rope_tables[rope] = table.to(self._target.device)
        return x._replace(rope_table=self._rope_tables[rope])

    def attention(
        self,
        queries: CudaValue,
        keys: CudaValue | None,
        values: CudaValue | None,
        attention: AttentionLayer,
    ) -> CudaValue:
        assert attention.value_dim in (None, attention.head_dim)
        cache = self._cache
        rope_table = queries.rope_table
        if keys:
            assert keys.rope_table is rope_table
            keys = keys._replace(rope_table=None)
        scratch = self._scratch_for(attention)
        units = {"sinks": _single(attention.sinks)}
        attend = self._launcher(
            PagedAttention, units, layer=attention, cache=cache, scratch=scratch
        )

        def run(inputs: CudaInputs, *operands: torch.Tensor) -> torch.Tensor:
            destinations, work = inputs.paging[scratch.schedule]
            rotated = cache.write(attention, rope_table, inputs.positions, destinations, *operands)
            return attend(inputs, rotated, work)

        return self._program.add(run, queries._replace(rope_table=None), keys, values)

    def route(self, x: CudaValue, router: ExpertRouter) -> CudaValue:
        segments = router_segments(depth=router.logits.weight.read_shape[1])
        score = self._matrix([router.logits], segments=segments, dtype=torch.float32)
        choose = ExpertChoice(self._target, router)
        ids = self._routed[len(self._routers)]

        def run(inputs: CudaInputs, x: torch.Tensor) -> Routes:
            return choose(score(inputs, x), inputs.is_real, ids[: len(x)])

        routes = self._program.add(run, x)
        self._routers[routes] = router
        return routes

    def experts(
        self, x: CudaValue, routes: CudaValue, experts: Experts, residual: CudaValue | None = None
    ) -> CudaValue:
        router = self._routers[routes]
        program = self._program
        gated = self._expert_matrices([experts.gate, experts.up], experts.activation)
        inner = program.add(gated, x, routes)
        if self._peers:
            width = len(experts.gate[0].weight.rows)
            gather = ColumnGather(self._peers, width, self._target.device)
            inner = program.add(lambda _, x: gather(x.view(-1, width)).view(len(x), -1), inner)
        results = program.add(self._expert_matrices([experts.down]), inner, routes)
        add_up = self._launcher(ExpertSum, {"gains": _single(router.gains)})
        own_residual = residual.part(experts.down[0].weight.rows) if residual else None
        return program.add(add_up, results, routes, own_residual)

    def gather(self, x: CudaValue, columns: range, width: int) -> CudaValue:
        if (peers := self._peers) is None:
            return x
        gather = ColumnGather(peers, len(columns), self._target.device)
        return self._program.add(lambda _, part: gather(part), x)

    def columns(self, x: CudaValue, columns: range) -> CudaValue:
        return x.part(columns)

    def sampled(self, x: CudaValue) -> CudaValue:
        self.head = self._program = CudaProgram()
        return self.head.add(lambda inputs, x: x.index_select(0, inputs.sampled), INCOMING)

    # The pool refuses the families that call these: see `missing_families` in description.py.

    def head_linears(
        self, x: CudaValue, heads: Sequence[Weight], backward: bool = False
    ) -> CudaValue:
        raise NotImplementedError("the CUDA kernels have no latent attention")

    def join_heads(self, first: CudaValue, second: CudaValue, heads: int) -> CudaValue:
        raise NotImplementedError("the CUDA kernels have no latent attention")

    def gated_delta(
        self,
        queries: CudaValue,
        keys: CudaValue,
        values: CudaValue,
        steps: CudaValue,
        strengths: CudaValue,
        layer: DeltaLayer,
    ) -> CudaValue:
        raise NotImplementedError("the CUDA kernels keep no recurrent state")

    def _scratch_for(self, attention: AttentionLayer) -> AttentionScratch:
        kind = attention.kv_head_of, attention.head_dim, attention.window
        if kind not in self._scratch:
            schedule = AttentionSchedule(
                attention,
                self._target.processors,
                self._max_model_len,
                is_pooled=self._cache.is_pooled(attention),
            )
            self._scratch[kind] = AttentionScratch(self._target, schedule, attention.head_dim)
        return self._scratch[kind]

    def _matrix(
        self, layers: Sequence[Linear], gated: bool = False, **fields: Any
    ) -> Callable[..., torch.Tensor]:
        """The layers as one product. `fields` are those of `Matrix` that are not the usual ones."""
        weights = [layer.weight for layer in layers]
        own_outputs = sum(len(weight.rows) for weight in weights)
        # Over all shards. It goes by name, since GPT-2's queries, keys and values are one tensor.
        all_outputs = sum({weight.name: weight.shape[0] for weight in weights}.values())
        usual = {
            "width": own_outputs // 2 if gated else own_outputs,
            "segments": segments_of(all_outputs, depth=weights[0].read_shape[1]),
            "activation": None,
            "gated": gated,
            "dtype": torch.float32 if self.head else self._target.dtype,
            "arrivals": self._arrivals,
        }
        return self._launcher(Matrix, _fused(layers, gated), **usual | fields)

    def _expert_matrices(
        self,
        layers: Sequence[Sequence[Linear]],
        activation: Activation | ClampedSwiglu | None = None,
    ) -> Callable[..., torch.Tensor]:
        """`layers` has every expert's gate and every expert's up projection, or just their down."""
        by_expert = list(chain.from_iterable(zip(*layers, strict=True)))
        units = _fused(by_expert, gated=activation is not None, experts=len(layers[0]))
        width = len(by_expert[0].weight.rows)
        return self._launcher(ExpertMatrices, units, width=width, activation=activation)

    def _launcher(
        self, kind: Callable[..., Launcher], units: dict[str, CudaUnit | None], **fields: Any
    ) -> Callable[..., torch.Tensor]:
        """A call of a launcher that heeds adapters. `units` has the fields that hold weights."""
        held = {name: unit for name, unit in units.items() if unit}
        tensors = {name: self._weights.declare(unit) for name, unit in held.items()}
        launcher = kind(target=self._target, **dict.fromkeys(units) | tensors, **fields)
        if self._adapters is None or not held:
            return lambda _, *operands: launcher(*operands)
        return self._adapters.declare(launcher, held, is_graphed=self.head is None)


def _single(weight: Weight | None) -> CudaUnit | None:
    return CudaUnit((weight,)) if weight else None


def _fused(layers: Sequence[Linear], gated: bool, experts: int = 0) -> dict[str, CudaUnit | None]:
    weights = tuple(layer.weight for layer in layers)
    biases = tuple(layer.bias for layer in layers if layer.bias)
    return {
        "weights": CudaUnit(weights, gated, experts),
        "bias": CudaUnit(biases, gated, experts) if biases else None,
    }
