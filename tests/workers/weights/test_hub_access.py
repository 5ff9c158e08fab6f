"""A shard reaches the hub as its pool does, and a token goes only to the hub that it is for."""

import importlib
import os

import pytest
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from samplepool import InvalidParameterError
from samplepool.workers.weights.hub_access import HubAccess, HubDownloadError

MIRROR = "http://127.0.0.1:1"
OTHER = "http://127.0.0.1:2"


@pytest.fixture
def become(tmp_path):
    """Makes this process a machine with these variables and no others of the hub's."""
    with pytest.MonkeyPatch.context() as patch:

        def become(**variables):
            for name in list(os.environ):
                if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")):
                    patch.delenv(name)
            for name, value in {"HF_HOME": str(tmp_path / "empty"), **variables}.items():
                patch.setenv(name, value)
            importlib.reload(constants)

        yield become
    importlib.reload(constants)


def request():
    """Where the hub's own client would send a request, and with which token."""
    endpoint = hf_hub_url("a/b", "c").partition("/a/b")[0]
    token = build_hf_headers().get("authorization", "").removeprefix("Bearer ")
    return endpoint if endpoint in (MIRROR, OTHER) else "public", token


@pytest.mark.parametrize(
    ("pool", "node", "expected"),
    [
        ({"HF_TOKEN": "p"}, {}, ("public", "p")),
        ({"HUGGING_FACE_HUB_TOKEN": "p"}, {}, ("public", "p")),
        ({}, {"HF_TOKEN": "n"}, ("public", "n")),
        ({"HF_TOKEN": "p"}, {"HF_TOKEN": "n"}, ("public", "p")),
        ({"HF_TOKEN": "p", "HF_ENDPOINT": MIRROR}, {}, (MIRROR, "p")),
        ({"HF_TOKEN": "p", "HF_ENDPOINT": MIRROR}, {"HF_ENDPOINT": f"{MIRROR}/"}, (MIRROR, "p")),
        ({"HF_TOKEN": "p"}, {"HF_ENDPOINT": OTHER}, (OTHER, "")),
        ({"HF_ENDPOINT": MIRROR}, {"HF_ENDPOINT": OTHER, "HF_TOKEN": "n"}, (OTHER, "n")),
        ({"HF_ENDPOINT": MIRROR}, {"HF_TOKEN": "n"}, (MIRROR, "")),
        ({"HF_TOKEN": "p", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, {}, ("public", "")),
    ],
)
def test_each_token_goes_to_its_own_hub(become, pool, node, expected):
    become(**pool)
    access = HubAccess.of_this_process()
    become(**node)
    before = dict(os.environ)
    with access.applied():
        assert request() == expected
    assert dict(os.environ) == before


def test_a_saved_token_travels_and_is_never_shown(become, tmp_path):
    (tmp_path / "token").write_text("hf_saved\n")
    become(HF_HOME=str(tmp_path))
    access = HubAccess.of_this_process()
    assert "hf_saved" not in repr(access)
    become()
    with access.applied():
        assert request() == ("public", "hf_saved")


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
@pytest.mark.parametrize(("node", "is_offline"), [({}, True), ({"HF_HUB_OFFLINE": "0"}, False)])
def test_a_node_is_offline_with_its_pool_unless_it_says_otherwise(
    become, variable, node, is_offline
):
    become(**{variable: "1"}, HF_HUB_DOWNLOAD_TIMEOUT="77")
    access = HubAccess.of_this_process()
    become(**node)
    with access.applied():
        assert constants.HF_HUB_OFFLINE is is_offline
        assert constants.HF_HUB_DOWNLOAD_TIMEOUT == 77


def test_a_failed_download_is_told_from_a_fault_in_the_files(become, tmp_path):
    from samplepool.workers.weights.checkpoint import locate_weights, read_json

    become(HF_HUB_OFFLINE="1")
    access = HubAccess.of_this_process()
    with pytest.raises(HubDownloadError, match="did not serve"), access.applied():
        locate_weights("our/model", None)
    with pytest.raises(InvalidParameterError, match="cannot read") as raised, access.applied():
        read_json(tmp_path / "config.json")
    assert not isinstance(raised.value, HubDownloadError)
