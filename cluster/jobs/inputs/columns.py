"""Match a table's columns to the fields of a request, for CSV and Parquet alike."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from samplepool.cluster.jobs.inputs.reading import Reading
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

VERBATIM = ("prompt", "custom_id")  # These are never read as JSON.
WORDS = ("stop", "bad_words")  # Spaces around these count.

_FIELDS = {*SamplingParams.model_fields, "custom_id", "response_format", "max_completion_tokens"}
# Data sets have columns of these names for ends of their own, and a table's rows take turns anyway.
_FIELDS -= {"answer_format", "priority", "cache_salt"}
_CHAT_FIELDS = {"tools", "tool_choice"}
# A job that began before these were fields goes on ignoring their columns.
_SINCE_VERSION_3 = {
    "top_n_sigma",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "no_repeat_ngram_size",
    "repetition_detection",
    "truncate_prompt_tokens",
    "truncation_side",
    "logprob_token_ids",
    "thinking_token_budget",
    "return_routed_experts",
    "routed_experts_prompt_start",
    *_CHAT_FIELDS,
}


def match_columns(
    names: Sequence[str], prompt_column: str | None, reading: Reading
) -> dict[str, int]:
    """The column of each field that has one. It is empty if the prompt has none."""
    keys = [column_key(name) for name in names]
    prompt_key = column_key(prompt_column or ("prompt" if "prompt" in keys else "messages"))
    if prompt_key not in keys:
        return {}
    fields = _FIELDS | _CHAT_FIELDS if prompt_key == "messages" else _FIELDS
    columns: dict[str, int] = {}
    for index, key in enumerate(keys):
        if key != prompt_key and key not in fields:
            continue
        field = "prompt" if key == prompt_key else key
        if field in _SINCE_VERSION_3 and not reading.use_version(3):
            continue
        if field in columns:
            raise InvalidParameterError("input", f"two of its columns are named {names[index]!r}")
        columns[field] = index
    if prompt_key == "messages":
        columns["messages"] = columns.pop("prompt")
    return columns


def describe_columns(names: Sequence[str], columns: dict[str, int]) -> str:
    names = [name.strip() for name in names]
    used = [names[index] for index in columns.values()]
    ignored = [name for name in names if name and name not in used]
    return f"Columns used: {', '.join(used)}; ignored: {', '.join(ignored) or 'none'}"


def column_key(name: str) -> str:
    """A column called "Max Tokens" gives max_tokens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def no_prompt_column(prompt_column: str | None, found: str) -> InvalidParameterError:
    problem = f"it has no column named {prompt_column or 'prompt'!r}, so give --prompt-column"
    return InvalidParameterError("input", f"{problem}; {found}")


def as_json(cell: str) -> Any:
    if cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return None
