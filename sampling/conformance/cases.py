"""The inputs. They come from the noise hash by exact arithmetic, so every machine has the same."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samplepool.sampling import noise
from samplepool.sampling.plugins import PluginRow, Plugins
from samplepool.sampling.results import Logits
from samplepool.sampling.vocabulary import Vocabulary

Fields = dict[str, Any]

END = 2
CONVENTIONS = ("transformers", "vllm", "sglang")
MODES = ("raw_logprobs", "temperature_logprobs", "processed_logprobs")


@dataclass(frozen=True)
class Case:
    """A batch to sample for some steps. All its rows have the same prompt, output and drafts."""

    name: str
    rows: Sequence[Fields]  # Each row's sampling fields. Its seed defaults to its number.
    reshape: Callable[[Logits], Logits] = lambda logits: logits
    vocabulary: Callable[[], Vocabulary] = lambda: _plain(1000)
    prompt: Sequence[int] = (5, 6, 7, 7, 900)
    output: Sequence[int] = (7, 8, 8, 9)
    drafts: Sequence[int] = ()
    steps: int = 2  # After each, a row appends the token that it drew.

    def logits(self, step: int, rows: int, size: int) -> Logits:
        """[rows, size] bell-shaped logits with a standard deviation of 2.3, after `reshape`."""
        zero = np.zeros(1, np.uint32)
        key = noise.stream_key(
            seed_low=np.array([zlib.crc32(self.name.encode())], np.uint32),
            seed_high=zero,
            choice=zero,
            position=np.array([step], np.uint32),
        )
        ids = np.arange(2 * rows * size, dtype=np.uint32)
        bits = noise.token_bits(key, ids).reshape(2, rows, size)
        bell = ((bits >> 16) + (bits & 0xFFFF)).sum(0).astype(np.int64) - 2 * 0xFFFF
        return self.reshape((bell / 2**14).astype(np.float32))


def _plain(size: int, token_limit: int | None = None, holes: tuple[int, ...] = ()) -> Vocabulary:
    return Vocabulary(size, token_limit or size, end_token_ids=frozenset({END}), holes=holes)


def bytes_and_pairs() -> Vocabulary:
    """A small vocabulary with a real tokenizer, for grammars: all bytes and some pairs of them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pairs = map("".join, itertools.product('aeno01":,{}', repeat=2))
    pieces = ["<a>", "<b>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *pairs]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:3])
    return Vocabulary(
        size=400,
        token_limit=len(pieces),
        end_token_ids=frozenset({END}),
        definition=tokenizer.to_str(),
    )


def _grid(**options: Sequence[Any]) -> list[Fields]:
    """A row for each combination of the options' values."""
    return [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]


def _with_logprobs(rows: Sequence[Fields]) -> list[Fields]:
    """The same rows, asking for what shows a small error: logprobs of the final distribution."""
    return [{"logprobs": 3, "logprobs_mode": "processed_logprobs", **row} for row in rows]


def _lift_history(logits: Logits) -> Logits:
    """Make the ids in the rows' history the likely ones, so that penalties change the draw."""
    logits[:, 2:12] = logits[:, 2:12] / 4 + 7
    logits[:, 6] = -logits[:, 6]
    return logits


def _mask_most(logits: Logits) -> Logits:
    logits[:, :700] = logits[:, 720:] = -np.inf
    return logits


def _break_some(logits: Logits) -> Logits:
    logits[0, 999] = np.nan
    logits[2, 0] = np.inf
    logits[4] = -np.inf
    return logits


def _lift_missing(logits: Logits) -> Logits:
    """Make the ids that the tokenizer lacks the likeliest."""
    logits[:, 950:] = logits[:, 40:42] = 12
    return logits


def _favour(logits: Logits, rows: Sequence[PluginRow]) -> None:
    for values, row in zip(logits, rows, strict=True):
        values[row.output_token_ids[-1] + row.args["after"]] += 9


def _halve(logits: Logits, _: Sequence[PluginRow]) -> Logits:
    return logits / np.float32(2)


def _pick(logits: Logits, rows: Sequence[PluginRow]) -> list[float]:
    return [float(values[row.args["id"]]) for values, row in zip(logits, rows, strict=True)]


PLUGINS = Plugins({"favour": _favour, "halve": _halve}, {"pick": _pick})

_FILTERS = _grid(top_k=(0, 7, 300), top_p=(1, 0.63), min_p=(0, 0.11), convention=CONVENTIONS)
_PENALTIES = _grid(
    repetition_penalty=(0.5, 1.9),
    presence_penalty=(-2, 0.5),
    frequency_penalty=(0, 2),
    logit_bias=(None, {7: 1.5, 6: 10, 900: -100}),
    convention=("transformers", "sglang"),
)
_MASKS: list[Fields] = [
    {"allowed_token_ids": [0, 31, 32, 333, 999]},
    {"allowed_token_ids": [4], "bad_words_token_ids": [[4]]},
    {"bad_words_token_ids": [[3], [9, 4], [8, 9, 5], [7, 9, 10], [900, 7, 8, 8, 9, 11]]},
    {"bad_words_token_ids": [[9, 3, 4], [3, 3, 5], [3, 10]], "frequency_penalty": 1},
    {"min_tokens": 5, "stop_token_ids": [3, 4], "logit_bias": {END: 5}},
    {"min_tokens": 6, "allowed_token_ids": [END]},
]
_SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "no"]}}, "required": ["a"]}
_STRUCTURES: list[Fields] = [
    {"json": {**_SCHEMA, "additionalProperties": False}, "disable_any_whitespace": True},
    {"json_object": True, "disable_any_whitespace": True},
    {"regex": "(no|one){2}[01]?"},
    {"choice": ["a", "an", "\u00e9"]},
    {"grammar": 'root ::= "{" root "}" | "0"'},
]
_FAVOUR = {"name": "favour", "args": {"after": 1}}
_PICK = {"name": "pick", "args": {"id": 7}}
_EXTREMES: list[Fields] = [
    {"temperature": 1e-4},
    {"temperature": 1e-6, "convention": "vllm"},
    {"temperature": 1e30, "top_k": 5},
    {"top_p": 1e-8},
    {"top_k": 2**31},
    {"min_p": 1},
]
_WIDE: list[Fields] = [
    {"temperature": 0},
    {"temperature": 0.8, "return_sampling_mask": True},
    {"temperature": 0.8, "top_p": 0.95},
    {"top_k": 2000, "top_p": 0.5, "logprobs": 20},
    {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "return_sampling_mask": True},
]
_ADAPTIVE: list[Fields] = [
    {"top_n_sigma": 1.3},
    {"typical_p": 0.2},
    {"typical_p": 0.9},
    {"epsilon_cutoff": 0.003},
    {"epsilon_cutoff": 0.9},
    {"eta_cutoff": 0.002},
    {"eta_cutoff": 0.6},
    {"top_n_sigma": 2.7, "typical_p": 0.7, "epsilon_cutoff": 0.004, "eta_cutoff": 0.03},
]
_BEFORE_ADAPTIVE: list[Fields] = [
    {"temperature": 1.3},
    {"top_k": 40, "top_p": 0.83, "min_p": 0.01, "presence_penalty": -2, "convention": "sglang"},
]
_ADAPTIVE_ROWS = [
    {**before, **adaptive, "return_sampling_mask": True}
    for before in _BEFORE_ADAPTIVE
    for adaptive in _ADAPTIVE
]

CASES = [
    Case("greedy", _grid(temperature=(0, 1), top_k=(1,)), np.round),
    Case("seeds", _grid(seed=(0, 1, 2**32, 2**63, -2), temperature=(0.7, 1.5)), steps=4),
    Case("filters", _FILTERS + _with_logprobs(_FILTERS), steps=1),
    Case("ties", _FILTERS + _with_logprobs(_FILTERS), np.round, steps=1),
    Case(
        "flat rows",
        _with_logprobs(_grid(top_p=(1, 0.3125), top_k=(0, 9))),
        lambda logits: logits * 0,
        steps=1,
    ),
    Case(
        "masked slices",
        _with_logprobs(_grid(top_k=(0, 5, 300), top_p=(1, 0.9))),
        _mask_most,
        steps=1,
    ),
    Case("extreme settings", _with_logprobs(_EXTREMES)),
    Case("penalties and bias", _with_logprobs(_PENALTIES), _lift_history),
    Case("masks", _with_logprobs([{**row, "top_k": 12} for row in _MASKS]), _lift_history, steps=3),
    Case(
        "ids that the tokenizer lacks",
        _with_logprobs([{}, {"top_k": 5}]),
        _lift_missing,
        lambda: _plain(1000, 950, (40, 41)),
    ),
    Case(
        "logprobs",
        _grid(
            logprobs_mode=MODES,
            logprobs=(0, 6),
            temperature=(0, 0.6),
            top_k=(4,),
            presence_penalty=(2,),
        ),
        lambda logits: np.round(_lift_history(logits)),
    ),
    Case(
        "sampling masks", _grid(return_sampling_mask=(True, False), top_k=(1, 20), top_p=(1, 0.7))
    ),
    Case("broken rows", _with_logprobs(_grid(top_p=(1, 0.5, 0.9), top_k=(0, 5))), _break_some),
    Case(
        "drafts",
        _with_logprobs(_PENALTIES[4::5] + _MASKS[2:5]),
        _lift_history,
        drafts=(3, 3, 8),
        steps=1,
    ),
    Case(
        "processors and observers",
        _with_logprobs(
            _grid(
                logits_processors=((), [_FAVOUR, "halve"], ["halve", _FAVOUR], ["favour"]),
                observers=((), [_PICK]),
                frequency_penalty=(1,),
                bad_words_token_ids=([[7]],),
            )
        ),
        drafts=(20,),
    ),
    Case(
        "structured outputs",
        _grid(structured_outputs=_STRUCTURES, min_tokens=(0, 3), return_sampling_mask=(True,)),
        vocabulary=bytes_and_pairs,
        prompt=(),
        output=(),
        steps=6,
    ),
    Case("adaptive filters", _with_logprobs(_ADAPTIVE_ROWS), steps=1),
    Case(
        "adaptive filters with ties, masks and broken rows",
        _grid(logprobs_mode=MODES, logprobs=(2,), typical_p=(0.3,), min_tokens=(0, 9))
        + _with_logprobs(_ADAPTIVE_ROWS),
        lambda logits: np.round(_break_some(logits)),
        steps=1,
    ),
    Case(
        "repeated n-grams",
        _with_logprobs(_grid(no_repeat_ngram_size=(1, 2, 3, 20), return_sampling_mask=(True,))),
        _lift_history,
        drafts=(7, 7, 8),
        steps=1,
    ),
    Case(
        "named tokens",
        _grid(
            logprob_token_ids=((999,), (7, 0, 500, 4, 6)),
            logprobs_mode=MODES,
            top_k=(9,),
            typical_p=(1, 0.8),
            bad_words_token_ids=([[4]],),
        ),
        lambda logits: np.round(_lift_history(logits)),
        steps=1,
    ),
    Case(
        "a wide vocabulary", _WIDE + _with_logprobs(_WIDE[2:]), vocabulary=lambda: _plain(128_256)
    ),
]
