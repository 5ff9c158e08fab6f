"""The kernels of Gated DeltaNet, beside a plain version."""

import numpy as np
import pytest

from samplepool.sampling.cpu.team import Team
from samplepool.workers.backend import FlatBatch
from samplepool.workers.capacity import CacheSize
from samplepool.workers.cpu.arena import Arena
from samplepool.workers.cpu.backend import replay
from samplepool.workers.cpu.program import ProgramBuilder
from samplepool.workers.cpu.recorder import CpuRecorder
from samplepool.workers.messages import ShardSpec
from samplepool.workers.models.ops import DeltaLayer
from samplepool.workers.models.weight import whole

TOKENS = 40
SPEC = ShardSpec(model="", folder="", max_model_len=64, max_num_seqs=2, max_num_batched_tokens=64)


class RandomLayer:
    """One layer with its inputs. It is also the weights' source and their store."""

    def __init__(self, key_dim, value_dim, key_head_of, taps, threads=1):
        rng = np.random.default_rng(0)
        heads = len(key_head_of)
        key_width = (key_head_of[-1] + 1) * key_dim
        widths = {"queries": key_width, "keys": key_width, "values": heads * value_dim}
        self.layer = DeltaLayer(
            layer=0,
            key_dim=key_dim,
            value_dim=value_dim,
            key_head_of=key_head_of,
            convolutions=tuple(whole(name, width, 1, taps) for name, width in widths.items()),
            log_rates=whole("rates", heads),
            step_bias=whole("bias", heads),
        )
        weights = [*self.layer.convolutions, self.layer.log_rates, self.layer.step_bias]
        self.weights = {x: rng.normal(size=x.shape).astype(np.float32) for x in weights}
        self.inputs = [rng.normal(size=(TOKENS, x)).astype(np.float32) for x in widths.values()]
        # The gates go from shut to wide open.
        self.inputs += list(rng.normal(size=(2, TOKENS, heads)).astype(np.float32) ** 3 * 4)

        self._arena = Arena()
        self._declared = []
        self._builder = ProgramBuilder(SPEC, self, shares_memory=False)
        self._incoming = [self._builder.incoming(x.shape[1]) for x in self.inputs]
        recorder = CpuRecorder(self._builder, CacheSize(num_blocks=1, num_states=4))
        self._out = recorder.gated_delta(*self._incoming, self.layer)
        self._program = self._builder.finish(self._out, None)
        self._team = Team(threads)

    def read(self, weight):
        return self.weights[weight]

    def declare(self, stored, index):
        self._declared.append((index, stored.place(self, self._arena)))

    def attach(self, program):
        for index, fields in self._declared:
            for field, address in fields.items():
                program[field][index] = address

    def run(self, tokens, states, slots=None):
        for value, rows in zip(self._incoming, self.inputs, strict=True):
            value.array[: len(tokens)] = rows[tokens]
        ids = np.array(tokens, np.int32)
        slots = np.array(slots or [0] * len(ids), np.int32)
        tables = np.zeros((1, 1), np.int32)
        batch = FlatBatch(ids, ids, slots, ids[:0], tables, states=np.array(states, np.int32))
        scratch = np.zeros((self._team.size, 1), np.float32)
        replay(self._program, batch, self._team, scratch, np.zeros(0, np.int64), 0)
        return self._out.array[: len(ids)].copy()

    def prefill(self):
        return self.run(range(TOKENS), [(0, 1)] + [(1, 1)] * (TOKENS - 1))


def plain_delta(layer, weights, inputs):
    """`DeltaLayer`'s docstring, in float64."""
    *streams, steps, strengths = (x.astype(np.float64) for x in inputs)
    queries, keys, values = map(plain_convolution, streams, map(weights.get, layer.convolutions))
    queries = unit_heads(queries, layer) / np.sqrt(layer.key_dim)
    keys = unit_heads(keys, layer)
    values = values.reshape(TOKENS, -1, layer.value_dim)
    rates = np.exp(weights[layer.log_rates])
    decays = np.exp(-rates * np.logaddexp(0, steps + weights[layer.step_bias]))
    strengths = 1 / (1 + np.exp(-strengths))
    out = np.zeros_like(values)
    for head, key_head in enumerate(layer.key_head_of):
        state = np.zeros((layer.key_dim, layer.value_dim))
        for token in range(TOKENS):
            key = keys[token, key_head]
            state *= decays[token, head]
            state += np.outer(key, (values[token, head] - key @ state) * strengths[token, head])
            out[token, head] = queries[token, key_head] @ state
    return out.reshape(TOKENS, -1)


def plain_convolution(x, taps):
    count = taps.shape[-1]
    padded = np.pad(x, ((count - 1, 0), (0, 0)))
    mixed = sum(padded[tap : tap + TOKENS] * taps[:, 0, tap] for tap in range(count))
    return mixed / (1 + np.exp(-mixed))


def unit_heads(x, layer):
    heads = x.reshape(TOKENS, -1, layer.key_dim)
    return heads / np.sqrt((heads**2).sum(2, keepdims=True) + 1e-6)


@pytest.mark.parametrize(
    "sizes",
    [(128, 128, (0, 0, 1, 1), 4), (19, 37, (0, 1, 1), 2), (5, 3, tuple(range(19)), 1)],
    ids=["as published", "awkward", "many small heads"],
)
def test_the_kernels_compute_the_plain_version(sizes):
    own = RandomLayer(*sizes)
    expected = plain_delta(own.layer, own.weights, own.inputs)
    np.testing.assert_allclose(own.prefill(), expected, rtol=0, atol=1e-6 * abs(expected).max())


def test_decoding_running_again_and_going_on_from_a_snapshot_give_the_prefills_bits():
    sizes = 19, 37, (0, 1, 1), 4
    expected = RandomLayer(*sizes).prefill()
    own = RandomLayer(*sizes, threads=2)
    assert np.array_equal(own.run(range(9), [(0, 1), *[(1, 1)] * 6, (1, 2), (2, 2)]), expected[:9])
    for token in range(9, 20):
        assert np.array_equal(own.run([token], [(2, 2)]), expected[[token]])
        assert np.array_equal(own.run([token], [(2, 0)]), expected[[token]])
    # State 1 still has the first seven tokens.
    tokens = [19, 20, 7, 8]
    both = own.run(tokens, [(2, 0), (2, 2), (1, 3), (3, 3)], slots=[0, 0, 1, 1])
    assert np.array_equal(both, expected[tokens])
