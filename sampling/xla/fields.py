"""Each row's parameters as one array of words, so that a graph takes them in one transfer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from samplepool.sampling import noise
from samplepool.sampling.settings import EXACT_TOP_K
from samplepool.sampling.snapshot import Snapshot


class RowFields(NamedTuple):
    """A column for each parameter. Those named as in settings.SETTINGS mean the same."""

    live: Array  # False for the rows that pad a tile. They are all zeros, and come last.
    greedy: Array
    temperature: Array
    top_k: Array
    exact_top_k: Array
    top_p: Array
    top_p_rest: Array  # 1 - top_p
    top_p_after_top_k: Array
    top_p_after_min_p: Array
    min_p_gap: Array  # From the largest logit to the least that min-p keeps.
    top_n_sigma: Array
    typical_p: Array
    typical_rest: Array  # 1 - typical_p
    log_epsilon: Array
    log_eta: Array
    key_left: Array  # The two words of `noise.stream_key`.
    key_right: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    repetition_last: Array
    bias_last: Array
    # For reports: the tokens that count, the one to measure, and how many of the best to list.
    kept_logit: Array
    kept_last_id: Array
    ceiling: Array  # With the two above, the band that `adaptive.keep` leaves.
    token_id: Array
    listed: Array


_FLAGS = (
    "live",
    "greedy",
    "exact_top_k",
    "top_p_after_top_k",
    "top_p_after_min_p",
    "repetition_last",
    "bias_last",
)
_KINDS = dict.fromkeys((*_FLAGS, "top_k", "kept_last_id", "token_id", "listed"), "i4")
_KINDS |= {"key_left": "u4", "key_right": "u4"}
RECORD = np.dtype([(name, _KINDS.get(name, "f4")) for name in RowFields._fields])
Records = NDArray[Any]


def plain_records(rows: int) -> Records:
    """Records at temperature 1, with every token kept."""
    records = np.zeros(rows, RECORD)
    records["live"] = 1
    records["temperature"] = 1
    records["kept_logit"] = np.finfo(np.float32).min
    records["kept_last_id"] = 2**31 - 1
    records["ceiling"] = np.inf
    return records


@np.errstate(over="ignore")
def records_of(snapshot: Snapshot, settings: NDArray[Any]) -> Records:
    records = plain_records(len(snapshot))
    for name in set(RowFields._fields).intersection(settings.dtype.names or ()):
        records[name] = settings[name]
    records["exact_top_k"] = (settings["needs"] & EXACT_TOP_K) != 0
    records["top_p_rest"] = 1 - settings["top_p"]
    records["typical_rest"] = 1 - settings["typical_p"]
    records["min_p_gap"] = settings["log_min_p"] * settings["temperature"]
    if not settings["greedy"].all():
        key = noise.stream_key(
            seed_low=settings["seed_low"],
            seed_high=settings["seed_high"],
            choice=settings["choice"],
            position=snapshot.positions.astype(np.uint32),
        )
        records["key_left"], records["key_right"] = key
    return records


def pack(records: Records, tile: int) -> NDArray[np.int32]:
    """On the host: the records as [tile, fields] words, padded with rows of zeros."""
    words = np.zeros((tile, len(RowFields._fields)), np.int32)
    words[: len(records)] = records.view(np.int32).reshape(len(records), -1)
    return words


def unpack(words: Array) -> RowFields:
    """In a graph: the inverse of `pack`."""
    columns = {
        name: lax.bitcast_convert_type(words[:, at], jnp.dtype(RECORD[name]))
        for at, name in enumerate(RowFields._fields)
    }
    for name in _FLAGS:
        columns[name] = columns[name] != 0
    return RowFields(**columns)
