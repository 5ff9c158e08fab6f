"""The GPU's operations. Each declares its weights, and records a call to make at every step."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch

from samplepool.sampling.primitives import Collective
from samplepool.workers.cuda.adapters import CudaAdapterStore, Launcher
from samplepool.workers.cuda.inputs import CudaInputs
from samplepool.workers.cuda.kernels.attention import PagedAttention
from samplepool.workers.cuda.kernels.linear import Matrix
from samplepool.workers.cuda.kernels.rowwise import Embedding, Normalization
from samplepool.workers.cuda.kernels.tiles import segments_of
from samplepool.workers.cuda.peers import ColumnGather
from samplepool.workers.cuda.program import INCOMING, CudaProgram, CudaValue
from samplepool.workers.cuda.target import Target
from samplepool.workers.cuda.weights import CudaWeightStore
from samplepool.workers.models.ops import Activation, AttentionLayer, Norm
from samplepool.workers.models.rope import Rope
from samplepool.workers.models.weight import Linear, Weight


class CudaRecorder:
    """Implements `models.ops.Ops` by recording two programs.

    `body` runs on every token, and is what a CUDA graph captures. `head` gives the logits of the
    sampled tokens, and only a last stage has one.
    """

    def __init__(
        self,
        target: Target,
        *,
        weights: CudaWeightStore,
        adapters: CudaAdapterStore | None,
        attend: PagedAttention,
        peers: Collective | None,
        max_model_len: int,
    ) -> None:
        self.body = self._program = CudaProgram()
        self.head: CudaProgram | None = None
        self._target = target
        self._weights = weights
        self._adapters = adapters
        self._attend = attend
        self._peers = peers
        self._max_model_len = max_model_len
        self._rope_tables: dict[Rope, torch.Tensor] = {}
        self._arrivals = target.zeros(target.processors, dtype=torch.int32)

    def embed(self, tokens: Weight, positions: Weight | None = None) -> CudaValue:
        table = self._weights.declare([tokens])
        peers = self._peers
        embedding = Embedding(
            target=self._target,
            table=table,
            first_id=tokens.rows.start,
            by_position=self._optional(positions),
        )
        look_up = self._adapted(embedding, table=[tokens], by_position=[positions])
        own = self._program.add(lambda inputs: look_up(inputs, inputs.token_ids, inputs.positions))
        if peers is None:
            return own
        # All shards but one give zeros, so this sum is exact.
        return self._program.add(lambda _, x: peers.all_gather(x).sum(0), own)

    def norm(self, x: CudaValue, norm: Norm) -> CudaValue:
        gains = self._weights.declare([norm.weight])
        bias = self._optional(norm.bias)
        normalization = Normalization(
            target=self._target, gains=gains, bias=bias, epsilon=norm.epsilon
        )
        normalize = self._adapted(normalization, gains=[norm.weight], bias=[norm.bias])
        return self._program.add(normalize, x)

    def linear(
        self,
        x: CudaValue,
        layer: Linear,
        activation: Activation | None = None,
        residual: CudaValue | None = None,
    ) -> CudaValue:
        rows = layer.weight.rows
        added = [residual._replace(columns=slice(rows.start, rows.stop))] if residual else []
        return self._multiply([layer], [x, *added], activation)

    def linears(self, x: CudaValue, layers: Sequence[Linear]) -> Sequence[CudaValue]:
        fused = self._multiply(layers, [x])
        edges = accumulate((len(layer.weight.rows) for layer in layers), initial=0)
        return [fused._replace(columns=slice(start, stop)) for start, stop in pairwise(edges)]

    def gated_linear(
        self, x: CudaValue, gate: Linear, up: Linear, activation: Activation
    ) -> CudaValue:
        return self._multiply([gate, up], [x], activation, gated=True)

    def rope(self, x: CudaValue, rope: Rope) -> CudaValue:
        """It launches nothing: the kernel that fills the cache also applies the table."""
        if rope not in self._rope_tables:
            table = torch.from_numpy(rope.table(self._max_model_len))
            self._rope_tables[rope] = table.to(self._target.device)
        return x._replace(rope_table=self._rope_tables[rope])

    def attention(
        self, queries: CudaValue, keys: CudaValue, values: CudaValue, attention: AttentionLayer
    ) -> CudaValue:
        assert queries.rope_table is keys.rope_table
        attend = self._attend

        def run(inputs: CudaInputs, *operands: torch.Tensor) -> torch.Tensor:
            rotated = attend.cache.write(attention.layer, queries.rope_table, inputs, *operands)
            return attend(attention, inputs.work, rotated)

        return self._program.add(run, queries, keys, values)

    def gather(self, x: CudaValue, columns: range, width: int) -> CudaValue:
        if (peers := self._peers) is None:
            return x
        gather = ColumnGather(peers, len(columns), self._target.device)
        return self._program.add(lambda _, part: gather(part), x)

    def sampled(self, x: CudaValue) -> CudaValue:
        self.head = self._program = CudaProgram()
        return self.head.add(lambda inputs, x: x.index_select(0, inputs.sampled), INCOMING)

    def _multiply(
        self,
        layers: Sequence[Linear],
        operands: Sequence[CudaValue],
        activation: Activation | None = None,
        gated: bool = False,
    ) -> CudaValue:
        """Record the layers as one product. `operands` has its input, and perhaps a residual."""
        weights = [layer.weight for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias]
        own_outputs = sum(len(weight.rows) for weight in weights)
        # Over all shards. It goes by name, since GPT-2's queries, keys and values are one tensor.
        all_outputs = sum({weight.name: weight.shape[0] for weight in weights}.values())
        matrix = Matrix(
            target=self._target,
            weights=self._weights.declare(weights, gated),
            bias=self._weights.declare(biases, gated) if biases else None,
            width=own_outputs // 2 if gated else own_outputs,
            segments=segments_of(all_outputs, depth=weights[0].shape[1]),
            activation=activation,
            gated=gated,
            dtype=torch.float32 if self.head else self._target.dtype,
            arrivals=self._arrivals,
        )
        return self._program.add(self._adapted(matrix, weights=weights, bias=biases), *operands)

    def _adapted(
        self, launcher: Launcher, **parts: Sequence[Weight | None]
    ) -> Callable[..., torch.Tensor]:
        """A call of the launcher that heeds adapters. `parts` says what its fields hold."""
        if self._adapters is None:
            return lambda _, *tensors: launcher(*tensors)
        held = {name: [*filter(None, weights)] for name, weights in parts.items() if any(weights)}
        return self._adapters.declare(launcher, held, is_graphed=self.head is None)

    def _optional(self, weight: Weight | None) -> torch.Tensor | None:
        return self._weights.declare([weight]) if weight else None
