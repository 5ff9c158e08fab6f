"""Each row's parameters as one array of words, so that a graph takes them in one transfer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from samplepool.sampling import noise
from samplepool.sampling.settings import EXACT_TOP_K
from samplepool.sampling.snapshot import Snapshot


class Fields(NamedTuple):
    live: Array  # Rows that fill up a tile are all zeros, and come last.
    greedy: Array
    temperature: Array
    top_k: Array
    exact_top_k: Array
    top_p: Array
    top_p_rest: Array  # 1 - top_p
    top_p_after_top_k: Array
    top_p_after_min_p: Array
    min_p_gap: Array  # From the largest logit to the least that min-p keeps.
    key_left: Array
    key_right: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    repetition_last: Array
    bias_last: Array
    # For reports: the tokens that count, the one to measure, and how many of the best to list.
    kept_logit: Array
    kept_last_id: Array
    token_id: Array
    listed: Array


_FLAGS = ("live", "greedy", "exact_top_k", "top_p_after_top_k", "top_p_after_min_p")
_FLAGS += ("repetition_last", "bias_last")  # type: ignore[assignment]
_KINDS = dict.fromkeys((*_FLAGS, "top_k", "kept_last_id", "token_id", "listed"), "i4")
_KINDS |= {"key_left": "u4", "key_right": "u4"}
RECORD = np.dtype([(name, _KINDS.get(name, "f4")) for name in Fields._fields])
Records = NDArray[Any]


def plain_records(rows: int) -> Records:
    """At temperature 1, with every token kept."""
    records = np.zeros(rows, RECORD)
    records["live"] = records["temperature"] = 1
    records["kept_logit"], records["kept_last_id"] = np.finfo(np.float32).min, 2**31 - 1
    return records


@np.errstate(over="ignore")
def records_of(step: Snapshot) -> Records:
    records, settings = plain_records(len(step)), step.settings
    for name in set(Fields._fields).intersection(settings.dtype.names or ()):
        records[name] = settings[name]
    records["exact_top_k"] = settings["needs"] & EXACT_TOP_K != 0
    records["top_p_rest"] = 1 - settings["top_p"]
    records["min_p_gap"] = settings["log_min_p"] * settings["temperature"]
    if not settings["greedy"].all():
        words = settings["seed_low"], settings["seed_high"], settings["choice"]
        key = noise.stream_key(*words, step.positions.astype(np.uint32))
        records["key_left"], records["key_right"] = key
    return records


def pack(records: Records, tile: int) -> NDArray[np.int32]:
    words = np.zeros((tile, len(Fields._fields)), np.int32)
    words[: len(records)] = records.view(np.int32).reshape(len(records), -1)
    return words


def unpack(words: Array) -> Fields:
    columns = {
        name: lax.bitcast_convert_type(words[:, at], jnp.dtype(RECORD[name]))
        for at, name in enumerate(Fields._fields)
    }
    return Fields(**columns | {name: columns[name] != 0 for name in _FLAGS})
