"""The API keys that a server takes: `--api-key`, and those of a file that may change at any time.

No message here quotes the file, since any part of a mistyped one may be a key.
"""

import hashlib
import json
import logging
import os
import re
import time

import yaml

from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.context import Access
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool.server")

MAX_KEYS_FILE_BYTES = 1 << 20
_CHECK_SECONDS = 1
_FIELDS = ("key", "tenant", "admin", "max_concurrent_requests")
_KEY = re.compile("[!-~]{1,512}")
_TENANT = re.compile(r"\w[\w .@/-]{0,99}")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ApiKeys:
    """Without any, everyone has full access. Raises InvalidParameterError for an unusable file."""

    def __init__(self, admin_key: str | None = None, path: str | None = None) -> None:
        self.are_required = bool(admin_key or path)
        self._admin_digest = (
            _digest(admin_key.encode(errors="surrogateescape")) if admin_key else None
        )
        self._path = path
        self._checked_at = time.monotonic()
        self._version = _version_of(path) if path else None
        self._by_digest = read_keys(path) if path else {}

    def access_of(self, key: bytes) -> Access | None:
        """Digests are compared, so the time that it takes tells nothing of a key."""
        digest = _digest(key)
        if not self.are_required or digest == self._admin_digest:
            return Access()
        if self._path and time.monotonic() > self._checked_at + _CHECK_SECONDS:
            self._reload(self._path)
        return self._by_digest.get(digest)

    def _reload(self, path: str) -> None:
        self._checked_at = time.monotonic()
        version = _version_of(path)
        if version == self._version:
            return
        self._version = version
        try:
            self._by_digest = read_keys(path)
        except InvalidParameterError as error:
            logger.error("The earlier API keys stay in force: %s", error)
        else:
            logger.info("Read %d API keys from %r", len(self._by_digest), path)


def read_keys(path: str) -> dict[bytes, Access]:
    """By each key's digest."""
    try:
        return _parse(_compose(path))
    except ValueError as error:
        raise InvalidParameterError("api_keys_file", f"{path[:200]!r} {error}") from None


def _compose(path: str) -> yaml.Node | None:
    """Nodes keep a key such as 0123 as it was typed, and know their lines."""
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_KEYS_FILE_BYTES + 1)
        if len(content) > MAX_KEYS_FILE_BYTES:
            raise ValueError(f"is over {MAX_KEYS_FILE_BYTES} bytes")
        root: yaml.Node | None = yaml.compose(
            content.decode(json.detect_encoding(content)), yaml.SafeLoader
        )
        return root
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("has bytes that are not UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "indent with spaces, and quote a key that starts with a sign"
        raise ValueError(f"is not valid YAML in line {line}; {advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError("is not valid YAML") from None


def _parse(root: yaml.Node | None) -> dict[bytes, Access]:
    """An empty file is more likely half written than meant, so no keys at all are `[]`."""
    if not isinstance(root, yaml.SequenceNode):
        raise ValueError("should be a list, in which each entry starts with `- key:`")
    keys = {}
    for entry in root.value:
        try:
            key, access = _read_entry(entry)
            if _digest(key) in keys:
                raise ValueError("has the key of an earlier one")
        except ValueError as error:
            raise ValueError(
                f"has an entry in line {entry.start_mark.line + 1} that {error}"
            ) from None
        keys[_digest(key)] = access
    return keys


def _read_entry(entry: yaml.Node) -> tuple[bytes, Access]:
    fields = _fields_of(entry)
    if not _KEY.fullmatch(fields.get("key", "")):
        raise ValueError(
            "needs a key of up to 512 ASCII characters, with no spaces or curly quotes"
        )
    if not _TENANT.fullmatch(fields.get("tenant", "")):
        raise ValueError("needs a tenant of up to 100 letters, digits, spaces and . @ / - _")
    if fields["tenant"] == fields["key"]:
        raise ValueError("has its key as its tenant, which appears in logs")
    is_admin = _SWITCHES.get(fields.get("admin", "false").lower())
    if is_admin is None:
        raise ValueError("should have true or false for admin")
    limit = fields.get("max_concurrent_requests")
    if limit is not None and not re.fullmatch("[1-9][0-9]{0,8}", limit):
        raise ValueError("should have a whole number from 1 for max_concurrent_requests")
    tenant = Tenant(fields["tenant"], int(limit) if limit else None)
    return fields["key"].encode(), Access(tenant, is_admin)


def _fields_of(entry: yaml.Node) -> dict[str, str]:
    """A null counts as missing."""
    if not isinstance(entry, yaml.MappingNode):
        raise ValueError("should have a key and a tenant, each after its name and a colon")
    fields: dict[str, str | None] = {}
    for name_node, value in entry.value:
        name = str(name_node.value).replace("-", "_")
        if name not in _FIELDS:
            raise ValueError(f"has a field other than {', '.join(_FIELDS)}")
        if name in fields:
            raise ValueError(f"has {name} twice; start each entry with a dash")
        if not isinstance(value, yaml.ScalarNode):
            raise ValueError(f"should have one value for {name}")
        fields[name] = None if value.tag.endswith(":null") else value.value.strip()
    return {name: value for name, value in fields.items() if value is not None}


def _version_of(path: str) -> tuple[int, ...] | None:
    """Kubernetes changes a secret's file by swapping a link, and `stat` follows that."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
