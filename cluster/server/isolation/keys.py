"""The API keys that a server takes: `--api-key`, and those of a file that may change at any time.

No message here quotes the file, since any part of a mistyped one may be a key.
"""

import hashlib
import json
import logging
import re
import threading
import unicodedata
from contextlib import ExitStack

import yaml

from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.context import Access
from samplepool.sampling.errors import InvalidParameterError

logger = logging.getLogger("samplepool.server")

MAX_KEYS_FILE_BYTES = 1 << 20
_CHECK_SECONDS = 1
_FIELDS = ("key", "tenant", "admin", "max_concurrent_requests")
_KEY = re.compile("[!-~]{1,512}")
_PLACEHOLDER = re.compile(r"\$\{.*\}|\{\{.*\}\}")
_MAX_TENANT_LENGTH = 100
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class ApiKeys:
    """Without any, everyone has full access. Raises InvalidParameterError for an unusable file."""

    def __init__(self, admin_key: str | None = None, path: str | None = None) -> None:
        self.are_required = bool(admin_key or path)
        self._admin_digest = (
            _digest(admin_key.encode(errors="surrogateescape")) if admin_key else None
        )
        self._path = path
        self._content: bytes | None = None  # The file's when it was last read, if it could be.
        self._by_digest: dict[bytes, Access] = {}
        if path:
            self._load(path)

    def access_of(self, key: bytes) -> Access | None:
        """Digests are compared, so the time that it takes tells nothing of a key."""
        digest = _digest(key)
        if not self.are_required or digest == self._admin_digest:
            return Access()
        return self._by_digest.get(digest)

    def follow_file(self, cleanup: ExitStack) -> None:
        """Take on its changes until `cleanup` ends, whether or not requests come."""
        has_ended = threading.Event()
        cleanup.callback(has_ended.set)

        def follow(path: str) -> None:
            while not has_ended.wait(_CHECK_SECONDS):
                self._reload(path)

        if self._path:
            threading.Thread(target=follow, args=[self._path], daemon=True).start()

    def _reload(self, path: str) -> None:
        before = self._content
        try:
            if self._load(path):
                logger.info("Read %d API keys from %r", len(self._by_digest), path)
        except InvalidParameterError as error:
            if self._content != before:
                logger.error("The earlier API keys stay in force: %s", error)

    def _load(self, path: str) -> bool:
        """Returns whether the file has changed."""
        before = self._content
        self._content = None
        try:
            self._content = _read(path)
            if self._content != before:
                self._by_digest = _parse(_compose(self._content))
        except ValueError as error:
            raise InvalidParameterError("api_keys_file", f"{path[:200]!r} {error}") from None
        return self._content != before


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_KEYS_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def _compose(content: bytes) -> yaml.Node | None:
    """Nodes keep a key such as 0123 as it was typed, and know their lines."""
    if len(content) > MAX_KEYS_FILE_BYTES:
        raise ValueError(f"is over {MAX_KEYS_FILE_BYTES} bytes")
    try:
        root: yaml.Node | None = yaml.compose(
            content.decode(json.detect_encoding(content)), yaml.SafeLoader
        )
        return root
    except UnicodeDecodeError:
        raise ValueError("has bytes that are not UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "indent with spaces, and quote a key that starts with a sign"
        raise ValueError(f"is not valid YAML in line {line}; {advice}") from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError("is not valid YAML") from None


def _parse(root: yaml.Node | None) -> dict[bytes, Access]:
    """By each key's digest. An empty file is more likely half written than meant."""
    if not isinstance(root, yaml.SequenceNode):
        raise ValueError("should be a list whose entries start with `- key:`, or [] for no keys")
    entries: dict[str, Access] = {}
    tenants: dict[str, Tenant] = {}
    for entry in root.value:
        try:
            key, tenant, is_admin = _read_entry(entry)
            if key in entries:
                raise ValueError("has the key of an earlier one")
            if tenants.setdefault(tenant.name, tenant) != tenant:
                raise ValueError("differs in max_concurrent_requests from its tenant's first")
        except ValueError as error:
            line = entry.start_mark.line + 1
            raise ValueError(f"has an entry in line {line} that {error}") from None
        entries[key] = Access(tenant, is_admin)
    if any(word in entries for name in tenants for word in name.split()):
        raise ValueError("has a key in a tenant's name, which appears in logs")
    return {_digest(key.encode()): access for key, access in entries.items()}


def _read_entry(entry: yaml.Node) -> tuple[str, Tenant, bool]:
    """Its key, its tenant, and whether it is an admin's."""
    fields = _fields_of(entry)
    key = fields.get("key", "")
    if not _KEY.fullmatch(key):
        raise ValueError(
            "needs a key of up to 512 ASCII characters, with no spaces or curly quotes"
        )
    if _PLACEHOLDER.fullmatch(key):
        raise ValueError("has a placeholder for its key, and nothing here fills those in")
    name = unicodedata.normalize("NFC", fields.get("tenant", ""))
    if not _is_tenant_name(name):
        raise ValueError(
            f"needs a tenant of up to {_MAX_TENANT_LENGTH} letters, digits, spaces and . @ / - _, "
            "which starts with a letter or digit"
        )
    is_admin = _SWITCHES.get(fields.get("admin", "false").lower())
    if is_admin is None:
        raise ValueError("should have true or false for admin")
    limit = fields.get("max_concurrent_requests")
    if limit is not None and not re.fullmatch("[1-9][0-9]{0,8}", limit):
        raise ValueError("should have a whole number from 1 for max_concurrent_requests")
    return key, Tenant(name, int(limit) if limit else None), is_admin


def _is_tenant_name(name: str) -> bool:
    """Many scripts write their letters with combining marks."""
    others = (character for character in name if character not in " .@/-_")
    return (
        name[:1].isalnum()
        and len(name) <= _MAX_TENANT_LENGTH
        and all(unicodedata.category(character)[0] in "LMN" for character in others)
    )


def _fields_of(entry: yaml.Node) -> dict[str, str]:
    if not isinstance(entry, yaml.MappingNode):
        raise ValueError("should have a key and a tenant, each after its name and a colon")
    fields: dict[str, str] = {}
    for name_node, value in entry.value:
        name = str(name_node.value).replace("-", "_")
        if name not in _FIELDS:
            raise ValueError(f"has a field other than {', '.join(_FIELDS)}")
        if name in fields:
            raise ValueError(f"has {name} twice; start each entry with a dash")
        # YAML would join a key that was pasted on the next line to the tenant's name.
        if not isinstance(value, yaml.ScalarNode) or value.start_mark.line != value.end_mark.line:
            raise ValueError(f"should have one value for {name}, on one line")
        fields[name] = "" if value.tag.endswith(":null") else value.value.strip()
    return fields


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
