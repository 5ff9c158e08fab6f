"""The model operations in plain JAX, for one unsplit sequence and with no cache."""

import jax
import jax.numpy as jnp
import numpy as np

ACTIVATIONS = {None: lambda x: x, "silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


class JaxOps:
    def __init__(self, checkpoint, token_ids):
        self.checkpoint, self.token_ids = checkpoint, token_ids

    def read(self, weight):
        return jnp.asarray(self.checkpoint.read(weight), jnp.float32) if weight else 0.0

    def embed(self, tokens, positions=None):
        x = self.read(tokens)[self.token_ids]
        return x + self.read(positions)[: len(x)] if positions else x

    def norm(self, x, norm):
        groups = x.reshape(len(x), -1, norm.weight.shape[0])
        if norm.bias:
            groups = groups - groups.mean(-1, keepdims=True)
        groups = groups * jax.lax.rsqrt((groups**2).mean(-1, keepdims=True) + norm.epsilon)
        return (groups * self.read(norm.weight) + self.read(norm.bias)).reshape(x.shape)

    def linear(self, x, layer, activation=None, residual=None):
        y = ACTIVATIONS[activation](x @ self.read(layer.weight).T + self.read(layer.bias))
        return y if residual is None else y + residual

    def linears(self, x, layers):
        return [self.linear(x, layer) for layer in layers]

    def gated_linear(self, x, gate, up, activation):
        return self.linear(x, gate, activation) * self.linear(x, up)

    def rope(self, x, rope):
        cos, sin = rope.table(len(x)).swapaxes(0, 1)[:, :, None]
        first, second = jnp.split(x.reshape(len(x), -1, 2 * len(rope.frequencies)), 2, -1)
        turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
        return turned.reshape(x.shape)

    def attention(self, queries, keys, values, attention):
        count, owners = len(queries), np.array(attention.kv_head_of)
        q, k, v = (part.reshape(count, -1, attention.head_dim) for part in (queries, keys, values))
        distance = np.arange(count)[:, None] - np.arange(count)
        seen = (distance >= 0) & (distance < (attention.window or count))
        scores = jnp.einsum("qhd,khd->hqk", q, k[:, owners]) * attention.scale
        weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
        return jnp.einsum("hqk,khd->qhd", weights, v[:, owners]).reshape(count, -1)

    def gather(self, x, columns, width):
        return x

    def sampled(self, x):
        return x
