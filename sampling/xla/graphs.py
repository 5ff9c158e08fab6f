"""The sampler's graphs on one mesh, at one width.

All the large ones take a tile, which is a fixed number of rows. So each further row bucket adds
only a small `take` graph, which copies a tile out of the logits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from samplepool._integers import round_up
from samplepool.sampling.results import MAX_NAMED_TOKENS
from samplepool.sampling.xla import adaptive, filters, kernels
from samplepool.sampling.xla.compiling import Graph, paced
from samplepool.sampling.xla.fields import RowFields, unpack
from samplepool.sampling.xla.padded import AXIS

ENTRIES = 512  # How many entries one call of `add` takes.
PICKED = 256  # How many ids a row one call of `pick` takes.
_WHOLE = P()  # Every device has the whole array.
_SPLIT = P(None, AXIS)  # Each device has its columns.
_BY_ROW = {
    "greedy": filters.greedy,
    "draw": filters.draw,
    "survivors": filters.survivors,
    "measure": kernels.measure,
    "sigma_floor": adaptive.sigma_floor,
    "band": adaptive.band,
}


def tile_rows(platform: str, devices: int) -> tuple[int, int]:
    """The rows of a tile, and how many of them are worked on at once.

    A lone CPU is fastest with one row in its cache. Elsewhere rows share each round's latency.
    """
    if platform != "cpu":
        return 64, 64
    return (8, 1) if devices == 1 else (16, 16)


class SamplerGraphs:
    """Builds, compiles and runs graphs by name. One is compiled when it is first needed."""

    def __init__(self, mesh: Mesh, width: int, platform: str) -> None:
        self.mesh = mesh
        self.width = width
        self.tile, self._at_once = tile_rows(platform, mesh.size)
        self.spans_processes = isinstance(mesh, Mesh) and mesh.is_multi_process
        self._compiled: dict[tuple[str, int], Callable[..., Array]] = {}

    def run(self, name: str, *arguments: Any) -> Array:
        """Start a graph, and return while the devices work."""
        return self.compiled(name, len(arguments[0]))(*arguments)

    def compiled(self, name: str, rows: int) -> Callable[..., Array]:
        if (name, rows) not in self._compiled:
            _, function, arguments = self.graph(name, rows)
            compiled = function.lower(*arguments).compile()  # type: ignore[attr-defined]
            self._compiled[name, rows] = paced(compiled, self.mesh)
        return self._compiled[name, rows]

    def zeros(self, rows: int) -> Array:
        return self.compiled("zeros", rows)()

    def send(self, values: NDArray[Any]) -> Array:
        """Give each device its columns of `values`, which must be the same in every process."""
        sharding = NamedSharding(self.mesh, _SPLIT)
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)

    @functools.cached_property
    def zero_tile(self) -> Array:
        """A tile of zeros, which stands for no bias or for no tokens seen."""
        return self.zeros(self.tile)

    def needed(self, row_buckets: tuple[int, ...], slots: int) -> list[tuple[str, int]]:
        """The name of each graph that a step can run, and the rows of its first argument."""
        tiled = [*_BY_ROW, "edit", "keep", "pick", "rank", "gather", "zeros", "add", "take"]
        needed = [(name, self.tile) for name in tiled]
        needed += [(name, slots) for name in ("zeros", "add", "put", "take")]
        needed += [("take", rows) for rows in row_buckets]
        if self.spans_processes:
            needed.append(("broadcast", 1))
        return list(dict.fromkeys(needed))

    def graph(self, name: str, rows: int) -> Graph:
        def array(*shape: int, dtype: Any = np.int32, spec: P = _WHOLE) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

        width = self.width
        devices = self.mesh.size
        table = array(rows, width, dtype=np.float32, spec=_SPLIT)
        row = array(1, width, dtype=np.float32, spec=_SPLIT)
        words = array(rows, len(RowFields._fields))
        banned = array(rows, width // kernels.WORD, spec=_SPLIT)
        # By name: the function, its arguments' shapes, and how its result is split.
        recipes: dict[str, tuple[Callable[..., Array], tuple[Any, ...], P]] = {
            "take": (kernels.take, (table, array(self.tile + 1)), _SPLIT),
            "edit": (kernels.edit, (table, table, table, banned, words), _SPLIT),
            "keep": (adaptive.keep, (table, words), _SPLIT),
            "add": (kernels.add, (table, array(3, ENTRIES)), _SPLIT),
            "put": (kernels.put, (table, array(), row), _SPLIT),
            "zeros": (lambda: jnp.zeros((rows, width // devices), jnp.float32), (), _SPLIT),
            "pick": (kernels.pick, (table, array(rows, PICKED)), _WHOLE),
            "rank": (kernels.rank, (table, array(rows, MAX_NAMED_TOKENS), words), _WHOLE),
            "gather": (kernels.gather, (table,), _WHOLE),
            "broadcast": (kernels.broadcast, (array(1, devices * width, spec=_SPLIT),), _WHOLE),
        }
        for key, traced in _BY_ROW.items():
            recipes[key] = self._by_row(traced), (table, words), _WHOLE
        function, arguments, result = recipes[name]
        specs = tuple(argument.sharding.spec for argument in arguments)
        on_each_device = jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=result, check_vma=False
        )
        donated = (0,) if name in ("edit", "keep", "add", "put") else ()
        jitted = jax.jit(
            on_each_device, donate_argnums=donated, out_shardings=NamedSharding(self.mesh, result)
        )
        return Graph(f"{name} {rows}", jitted, arguments)

    def _by_row(self, function: Callable[[Array, RowFields], Array]) -> Callable[..., Array]:
        """Apply `function` to a tile: all at once, or in parts that stop at the last live row."""
        size = self._at_once

        @jax.jit  # So that it is traced once.
        def on_rows(logits: Array, words: Array) -> Array:
            return function(logits, unpack(words))

        def on_live_rows(logits: Array, words: Array) -> Array:
            def on_part(number: Array, results: Array) -> Array:
                own_logits = lax.dynamic_slice_in_dim(logits, number * size, size)
                own_words = lax.dynamic_slice_in_dim(words, number * size, size)
                found = on_rows(own_logits, own_words)
                return lax.dynamic_update_slice_in_dim(results, found, number * size, 0)

            columns = jax.eval_shape(on_rows, logits[:size], words[:size]).shape[1]
            steps = (unpack(words).live.sum(dtype=jnp.int32) + size - 1) // size
            empty = jnp.zeros((len(words), columns), jnp.int32)
            results: Array = lax.fori_loop(jnp.int32(0), steps, on_part, empty)
            return results

        return on_rows if size == self.tile else on_live_rows


@functools.lru_cache(16)
def graphs_on(mesh: Mesh, width: int) -> SamplerGraphs:
    """The graphs for a mesh and a width, cached so that samplers share what has been compiled."""
    return SamplerGraphs(mesh, width, mesh.devices.flat[0].platform)


def add_entries(
    graphs: SamplerGraphs, table: Array, rows: Any, token_ids: Any, amounts: Any
) -> Array:
    """Add `amounts` at these rows and ids. `table` is donated: use only the result afterwards."""
    entries = np.full((3, round_up(len(rows), ENTRIES)), -1, np.int32)
    entries[0, : len(rows)] = rows
    entries[1, : len(rows)] = token_ids
    entries[2, : len(rows)].view(np.float32)[:] = amounts
    for start in range(0, len(rows), ENTRIES):
        table = graphs.run("add", table, entries[:, start : start + ENTRIES])
    return table


def take_rows(graphs: SamplerGraphs, table: Array, rows: NDArray[Any], limit: int) -> Array:
    """A tile of these rows, with -inf from the id `limit` on."""
    request = np.full(graphs.tile + 1, rows[0], np.int32)
    request[: len(rows)] = rows
    request[-1] = limit
    return graphs.run("take", table, request)
