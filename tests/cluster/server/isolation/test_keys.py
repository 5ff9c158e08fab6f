"""A file of keys as people write it, and as it changes."""

import logging
from pathlib import Path

import pytest

from samplepool import InvalidParameterError
from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.context import Access
from samplepool.cluster.server.isolation import keys as keys_module
from samplepool.cluster.server.isolation.keys import ApiKeys, read_keys

EXAMPLE = Path(__file__).parents[4] / "examples/api-keys.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_example_reads_the_same_however_it_is_saved(tmp_path, encoding, newline):
    path = tmp_path / "keys.yaml"
    path.write_text(EXAMPLE.read_text(), encoding, newline=newline)
    keys = ApiKeys("root", str(path))
    assert keys.access_of(b"example-key-for-the-trainer") == Access(Tenant("training"), True)
    assert keys.access_of(b"example-key-for-evaluations") == Access(
        Tenant("évaluations", 64), False
    )
    assert (keys.access_of(b"root"), keys.access_of(b""), keys.access_of(b"x")) == (
        Access(),
        None,
        None,
    )


@pytest.mark.parametrize("key", ["0123", "1e5", "no", "1_000", "2026-01-01", "a:b"])
def test_a_key_is_the_text_that_was_typed(tmp_path, key):
    (tmp_path / "keys.yaml").write_text(f"- key: {key}\n  tenant: a\n  admin: No\n")
    assert ApiKeys(None, str(tmp_path / "keys.yaml")).access_of(key.encode()) == Access(
        Tenant("a"), False
    )


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "should be a list"),
        ("SECRET: a", "should be a list"),
        ("- SECRET", "line 1 that should have a key and a tenant"),
        ("- SECRET: a", "has a field other than key, tenant, admin"),
        ("- key: SECRET", "needs a tenant"),
        ("- key:\n  tenant: a", "needs a key"),
        ("- key: \u201cSECRET\u201d\n  tenant: a", "curly quotes"),
        ("- key: SECRET\n  tenant: SECRET", "has its key as its tenant"),
        ('- key: SECRET\n  tenant: "a\\nb"', "needs a tenant of up to 100 letters"),
        ("- key: SECRET\n  tenant: a\n  key: other", "has key twice; start each entry with a dash"),
        ("- {key: SECRET, tenant: a}\n- {key: SECRET, tenant: b}", "line 2 that has the key of an"),
        ("- {key: SECRET, tenant: a, admin: flase}", "true or false for admin"),
        ("- {key: SECRET, tenant: a, max_concurrent_requests: 0}", "a whole number from 1"),
        ("- {key: [SECRET], tenant: a}", "one value for key"),
        ("- key: *SECRET\n  tenant: a", "not valid YAML in line 1; .* quote a key"),
        ("- key: SECRET\n\ttenant: a", "not valid YAML in line 2; indent with spaces"),
        ("- key: SECRET\0", "not valid YAML"),
        ("#" * (2**20 + 1), "is over 1048576 bytes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_and_no_key_is_shown(tmp_path, content, problem):
    (tmp_path / "keys.yaml").write_text(content)
    with pytest.raises(InvalidParameterError, match=problem) as raised:
        read_keys(str(tmp_path / "keys.yaml"))
    assert "SECRET" not in str(raised.value).replace(str(tmp_path), "")


def test_a_changed_file_takes_effect_and_a_broken_or_missing_one_changes_nothing(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(keys_module, "_CHECK_SECONDS", 0)
    path = tmp_path / "keys.yaml"
    path.write_text("- {key: one, tenant: a}")
    keys = ApiKeys(None, str(path))

    def known():
        return [key for key in (b"one", b"two!", b"") if keys.access_of(key)]

    path.write_text("- {key: two!, tenant: a}")
    assert known() == [b"two!"]
    for harm in (lambda: path.write_text(""), path.unlink):
        harm()
        assert known() == [b"two!"]
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 2
    path.write_text("[]")
    assert known() == []
