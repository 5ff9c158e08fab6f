"""Fetch a model's files from the Hugging Face hub into its cache.

Importing the hub's client takes a while, so this module is loaded only for a model on the hub.
"""

import glob
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from samplepool.sampling.errors import InvalidParameterError

_SETTINGS = ["*.json", "*.txt", "*.jinja", "*.model"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]


def fetch_settings(name: str, revision: str | None, field: str) -> Path:
    """Fetch the configs and the tokenizer. Returns the snapshot, which is named after its commit.

    Raises InvalidParameterError for `field` if the hub does not serve them.
    """
    snapshot = _download(
        name,
        field,
        revision=revision,
        allow_patterns=_SETTINGS,
        ignore_patterns=["*/*"],
        tqdm_class=_HiddenBar,
    )
    _complete(name, snapshot, [_NAMED_TEMPLATES], field)
    return snapshot


def fetch_files(name: str, snapshot: Path, files: Iterable[str]) -> None:
    """Add those of `files` that the model has to its snapshot."""
    fetch_matching(name, snapshot, map(glob.escape, files))


def fetch_matching(name: str, snapshot: Path, patterns: Iterable[str]) -> None:
    _complete(name, snapshot, list(patterns), "model")


def _complete(name: str, snapshot: Path, patterns: list[str], field: str) -> None:
    # A download draws progress bars even if it has nothing to fetch. The cache knows the commit's
    # list of files by now, and so can tell whether any is missing.
    with suppress(LocalEntryNotFoundError):
        snapshot_download(
            name, revision=snapshot.name, allow_patterns=patterns, local_files_only=True
        )
        return
    _download(name, field, revision=snapshot.name, allow_patterns=patterns)


def _download(name: str, field: str, **options: Any) -> Path:
    try:
        return Path(snapshot_download(name, **options))
    except Exception as error:  # The hub's client raises many kinds, by version and transport.
        reason = " ".join(str(error).split())[:300]
        raise InvalidParameterError(
            field, f"{name!r} is not a folder, and the hub did not serve it: {reason}"
        ) from error
