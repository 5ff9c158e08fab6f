"""A file of keys as people write it, and as it changes."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from processes import wait_until

from samplepool import InvalidParameterError
from samplepool.cluster.requests.state import Tenant
from samplepool.cluster.server.context import Access
from samplepool.cluster.server.isolation import keys as keys_module
from samplepool.cluster.server.isolation.keys import ApiKeys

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
        ("# - key: SECRET", r"should be a list .* or \[\] for no keys"),
        ("SECRET: a", "should be a list"),
        ("- SECRET", "line 1 that should have a key and a tenant"),
        ("- SECRET: a", "has a field other than key, tenant, admin"),
        ("- key: SECRET", "needs a tenant"),
        ("- key:\n  tenant: a", "needs a key"),
        ("- key: \u201cSECRET\u201d\n  tenant: a", "curly quotes"),
        ("- key: SECRET\n  tenant: SECRET", "has a key in a tenant's name"),
        ("- {key: k, tenant: a SECRET}\n- {key: SECRET, tenant: b}", "a key in a tenant's name"),
        ("- key: k\n  tenant: a\n    SECRET", "one value for tenant, on one line"),
        ("- key: ${SECRET}\n  tenant: a", "has a placeholder"),
        ("- {key: SECRET, tenant: '@a'}", "starts with a letter or digit"),
        ("- {key: SECRET, tenant: a, max_concurrent_requests: }", "a whole number from 1"),
        (
            "- {key: k, tenant: a, max_concurrent_requests: 1}\n- {key: SECRET, tenant: a}",
            "line 2 that differs in max_concurrent_requests",
        ),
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
        ApiKeys(None, str(tmp_path / "keys.yaml"))
    assert "SECRET" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(("typed", "name"), [("हिन्दी", "हिन्दी"), ("e\u0301val", "\xe9val")])
def test_a_tenants_name_may_have_combining_marks(tmp_path, typed, name):
    (tmp_path / "keys.yaml").write_text(f"- key: k\n  tenant: {typed}", "utf-8")
    assert ApiKeys(None, str(tmp_path / "keys.yaml")).access_of(b"k").tenant.name == name


def test_a_change_takes_effect_unasked_and_a_broken_or_missing_file_changes_nothing(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(keys_module, "_CHECK_SECONDS", 0.005)
    caplog.set_level(logging.INFO, "samplepool.server")
    path = tmp_path / "keys.yaml"
    path.write_text("- {key: one, tenant: a}")
    keys = ApiKeys(None, str(path))

    def known_after(content, logged):
        caplog.clear()
        if content is None:
            path.unlink()
        else:
            (tmp_path / "new").write_text(content)
            (tmp_path / "new").replace(path)
        wait_until(lambda: logged in caplog.text)
        time.sleep(0.05)
        assert len(caplog.records) == 1
        return [key for key in (b"one", b"two", b"") if keys.access_of(key)]

    with ExitStack() as cleanup:
        keys.follow_file(cleanup)
        assert known_after("- {key: two, tenant: a}", "Read 1 API keys") == [b"two"]
        assert known_after("", "stay in force") == [b"two"]
        assert known_after(None, "cannot be read") == [b"two"]
        assert known_after("[]", "Read 0 API keys") == []
