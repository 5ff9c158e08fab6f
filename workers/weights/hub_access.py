"""How the pool's process reaches the Hugging Face hub, so that shards on other nodes can too.

It travels as an argument of a shard's `load`. Ray shows a runtime_env in its dashboard and its
logs, so that would be no place for a token.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Self

from samplepool.sampling.errors import InvalidParameterError

# The cache's folder, proxies and certificates are not among these, since they differ by machine.
_VARIABLES = (
    "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    "HF_HUB_DISABLE_TELEMETRY",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_XET_HIGH_PERFORMANCE",
)


class HubDownloadError(InvalidParameterError):
    """The hub did not serve a shard. Unlike a fault in the model's files, that may pass."""


@dataclass(frozen=True, kw_only=True)
class HubAccess:
    endpoint: str  # Empty for the public hub.
    variables: Mapping[str, str]
    token: str | None = field(repr=False)

    @classmethod
    def of_this_process(cls) -> Self:
        """The token is the one that the hub's client would send, such as `hf auth login` saves."""
        from huggingface_hub import constants, get_token

        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        token = None
        if constants.HF_HUB_OFFLINE:
            variables["HF_HUB_OFFLINE"] = "1"
        elif not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN:
            # Renewing a token can fail in many ways, and a node with the files needs none.
            with suppress(Exception):
                token = get_token()
        return cls(endpoint=_own_endpoint(), variables=variables, token=token)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Reach the hub this way inside the block. Plugins, which run later, see no token."""
        changes = self._changes()
        usual = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        _reread_variables()
        try:
            yield
        except InvalidParameterError as error:
            if error.field == "model" and error.__cause__:  # The hub's client raised the cause.
                raise HubDownloadError(error.field, error.problem) from None
            raise
        finally:
            for name in changes:
                os.environ.pop(name, None)
            os.environ.update(usual)

    def _changes(self) -> dict[str, str]:
        """A node's own variables win, and a token goes only to the hub that it is for."""
        changes = {name: value for name, value in self.variables.items() if name not in os.environ}
        if _own_endpoint() not in ("", self.endpoint):
            return changes
        if self.token:
            changes["HF_TOKEN"] = self.token
        if self.endpoint != _own_endpoint():
            changes["HF_ENDPOINT"] = self.endpoint
            if not self.token:  # One that this node has is for the public hub.
                changes["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"
        return changes


def _own_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/")


def _reread_variables() -> None:
    """The hub's client reads them as it is imported, which a task on this worker may have done."""
    if constants := sys.modules.get("huggingface_hub.constants"):
        importlib.reload(constants)
