"""The GPU's operations. Each declares its weights, and records a call to make at every step."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from samplepool.sampling.primitives import Collective
from samplepool.workers.cuda.inputs import Inputs
from samplepool.workers.cuda.kernels.attention import PagedAttention
from samplepool.workers.cuda.kernels.linear import Matrix
from samplepool.workers.cuda.kernels.rowwise import Embedding, Normalization
from samplepool.workers.cuda.kernels.tiles import segments_of
from samplepool.workers.cuda.program import INCOMING, Program, Value
from samplepool.workers.cuda.target import Target
from samplepool.workers.cuda.weights import CudaWeightStore
from samplepool.workers.models.ops import Activation, Attention, Linear, Norm, Weight
from samplepool.workers.models.rope import Rope


class Recorder:
    """See `models.ops.Ops`. `body` runs on every token, and `head` on those that are sampled."""

    def __init__(
        self,
        target: Target,
        weights: CudaWeightStore,
        attend: PagedAttention,
        peers: Collective | None,
        max_model_len: int,
    ) -> None:
        self.body = self._program = Program()
        self.head: Program | None = None
        self._target, self._weights, self._attend, self._peers = target, weights, attend, peers
        self._max_model_len = max_model_len
        self._waves: dict[Rope, torch.Tensor] = {}
        self._arrivals = target.zeros(target.processors, dtype=torch.int32)

    def embed(self, tokens: Weight, positions: Weight | None = None) -> Value:
        table, peers = self._weights.declare([tokens]), self._peers
        embedding = Embedding(self._target, table, tokens.rows.start, self._optional(positions))
        own = self._program.add(lambda inputs: embedding(inputs.token_ids, inputs.positions))
        if peers is None:
            return own
        # All shards but one give zeros, so this sum is exact.
        return self._program.add(lambda _, x: peers.all_gather(x).sum(0), own)

    def norm(self, x: Value, norm: Norm) -> Value:
        gains, bias = self._weights.declare([norm.weight]), self._optional(norm.bias)
        normalization = Normalization(self._target, gains, bias, norm.epsilon)
        return self._program.add(lambda _, x: normalization(x), x)

    def linear(
        self,
        x: Value,
        layer: Linear,
        activation: Activation | None = None,
        residual: Value | None = None,
    ) -> Value:
        rows = layer.weight.rows
        added = [residual._replace(columns=slice(rows.start, rows.stop))] if residual else []
        return self._multiply([layer], activation, False, x, *added)

    def linears(self, x: Value, layers: Sequence[Linear]) -> Sequence[Value]:
        fused = self._multiply(layers, None, False, x)
        edges = accumulate((len(layer.weight.rows) for layer in layers), initial=0)
        return [fused._replace(columns=slice(*ends)) for ends in pairwise(edges)]

    def gated_linear(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        return self._multiply([gate, up], activation, True, x)

    def rope(self, x: Value, rope: Rope) -> Value:
        if rope not in self._waves:
            table = torch.from_numpy(rope.table(self._max_model_len))
            self._waves[rope] = table.to(self._target.device)
        return x._replace(waves=self._waves[rope])

    def attention(self, queries: Value, keys: Value, values: Value, attention: Attention) -> Value:
        assert queries.waves is keys.waves
        attend = self._attend

        def run(inputs: Inputs, *operands: torch.Tensor) -> torch.Tensor:
            turned = attend.cache.write(attention.layer, queries.waves, inputs, *operands)
            return attend(attention, inputs.work, turned)

        return self._program.add(run, queries, keys, values)

    def gather(self, x: Value, columns: range, width: int) -> Value:
        if (peers := self._peers) is None:
            return x
        own = torch.tensor([len(columns)], device=self._target.device)
        widths = peers.all_gather(own).flatten().tolist()

        def run(_: Inputs, part: torch.Tensor) -> torch.Tensor:
            if missing := max(widths) - len(columns):
                part = torch.nn.functional.pad(part, (0, missing))
            parts: torch.Tensor = peers.all_gather(part)
            if min(widths) == max(widths):  # With one token, this copies nothing.
                return parts.transpose(0, 1).contiguous().view(len(part), width)
            return torch.cat([x[:, :size] for x, size in zip(parts, widths, strict=True)], 1)

        return self._program.add(run, x)

    def sampled(self, x: Value) -> Value:
        self.head = self._program = Program()
        return self.head.add(lambda inputs, x: x.index_select(0, inputs.sampled), INCOMING)

    def _multiply(
        self, layers: Sequence[Linear], activation: Activation | None, gated: bool, *operands: Value
    ) -> Value:
        weights = [layer.weight for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias]
        # GPT-2's queries, keys and values are parts of one tensor.
        outputs = sum({weight.name: weight.shape[0] for weight in weights}.values())
        matrix = Matrix(
            self._target,
            self._weights.declare(weights, gated),
            self._weights.declare(biases, gated) if biases else None,
            sum(len(weight.rows) for weight in weights) // (2 if gated else 1),
            segments_of(outputs, weights[0].shape[1]),
            activation,
            gated,
            torch.float32 if self.head else self._target.dtype,
            self._arrivals,
        )
        return self._program.add(lambda _, *tensors: matrix(*tensors), *operands)

    def _optional(self, weight: Weight | None) -> torch.Tensor | None:
        return self._weights.declare([weight]) if weight else None
