"""What the admin routes refuse before they touch a pool, a file or a trainer."""

import base64
import ctypes
import json
import os
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
from starlette.testclient import TestClient

from samplepool import InvalidParameterError
from samplepool.cluster.server import runner
from samplepool.cluster.server.admin import nccl_id
from samplepool.cluster.server.admin.actions import Admin
from samplepool.cluster.server.admin.arguments import InitInfo, UpdateInfo
from samplepool.cluster.server.admin.broadcasts import plan_broadcasts
from samplepool.cluster.server.admin.folders import AllowedFolders
from samplepool.cluster.server.admin.transfer import WeightTransfer
from samplepool.cluster.server.app import make_app
from samplepool.cluster.server.isolation.keys import ApiKeys
from samplepool.cluster.server.service import Service
from samplepool.cluster.server.settings import API_KEY_VARIABLE, ServerSettings
from samplepool.commands.serve import serve

INIT = "/init_weight_transfer_engine"
ADDRESS = {"master_address": "127.0.0.1", "master_port": 1}  # Only in calls that are refused.
AN_ID = base64.b64encode(bytes(128)).decode()


def client_for(key):
    service = Service("m", {})
    pool = mock.MagicMock()
    transfer = WeightTransfer(pool, timeout=1)
    pool.call_resident = lambda _, __, method, *arguments: getattr(transfer, method)(*arguments)
    service.open(pool)
    admin = Admin(service, ServerSettings(model="m", enable_admin_routes=True))
    return TestClient(
        make_app(service, ApiKeys(key), admin=admin), base_url="http://127.0.0.1:8000"
    )


@pytest.fixture(scope="module")
def client():
    return client_for(None)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "page.example:8000"},
        {"Host": "localhost.page.example"},
        {"Host": "["},
        {"X-Forwarded-For": "127.0.0.1"},
        {"Forwarded": "for=127.0.0.1"},
    ],
)
def test_browsers_and_proxies_need_a_key(client, headers):
    assert client.post("/resume", headers=headers).status_code == 403
    with_key = headers | {"Authorization": "Bearer k"}
    assert client_for("k").post("/resume", headers=with_key).status_code == 200


@pytest.mark.parametrize("host", ["localhost:80", "127.0.0.1", "[::1]:8000", "0.0.0.0:8000"])
def test_a_local_program_needs_no_key(client, host):
    assert client.post("/resume", headers={"Host": host}).status_code == 200


def test_a_server_that_others_can_reach_does_not_start_without_a_key(monkeypatch):
    listener = nullcontext(mock.Mock(getsockname=lambda: ("0.0.0.0", 8000)))
    monkeypatch.setattr(runner, "listen", lambda *_: listener)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr(runner, "logger", mock.Mock())
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    with pytest.raises(InvalidParameterError, match="enable_admin_routes: needs --api-key"):
        serve("m", host="0.0.0.0", enable_admin_routes=True)


def tensors(**changes):
    return {"update_info": {"names": ["a"], "dtype_names": ["float32"], "shapes": [[2]], **changes}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/pause?mode=later", {}, "mode: "),
        ("/pause?mode=keep", {"mode": "wait"}, "mode: is given twice"),
        ("/pause?wait_for_inflight_requests=true", {}, "unknown name"),
        ("/sleep?level=3", {}, "level: "),
        ("/wake_up?tags=all", {}, "tags: "),
        (INIT, {}, "init_info: "),
        (INIT, {"init_info": {}}, "IPC is not supported"),
        (INIT, {"init_info": ADDRESS | {"world_size": 3}}, "world_size: should be 2"),
        (INIT, {"init_info": ADDRESS | {"nccl_unique_id_b64": AN_ID}}, "cannot go with"),
        (INIT, {"init_info": {"nccl_unique_id_b64": AN_ID[4:]}}, "128 bytes"),
        ("/update_weights", tensors(ipc_handles_pickled="gAQu"), "never unpickles"),
        ("/update_weights", {"update_info": [{"ipc_handles": []}]}, "ipc_handles: not supported"),
        ("/update_weights", {"update_info": 1}, "should be an object"),
        ("/update_weights", tensors(dtype_names=["load"]), "dtype_names: "),
        ("/update_weights", tensors(shapes=[[-1]]), "shapes: "),
        ("/update_weights", tensors(shapes=[]), "as many items as names"),
        ("/finish_weight_update", {"weight_version": "a\nb"}, "weight_version: "),
        ("/update_weights_from_disk", {"model_path": "x", "load_format": "pt"}, "load_format: "),
        ("/update_weights_from_disk", {"model_path": "."}, "may read no folder"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."}, "lora_path: the server"),
    ],
)
def test_a_bad_call_is_refused_by_name(client, path, body, cause):
    response = client.post(path, json=body)
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_a_huge_tensor_is_refused_before_anything_is_allocated():
    update = UpdateInfo(**tensors(shapes=[[2**39] * 8])["update_info"])
    with pytest.raises(InvalidParameterError, match="shapes: 'a' makes a broadcast of"):
        plan_broadcasts(update, InitInfo(**ADDRESS))


def test_a_packed_buffer_that_is_exactly_full_takes_one_more_tensor():
    update = UpdateInfo(names=list("abcd"), dtype_names=["bfloat16"] * 4, shapes=[[2]] * 4)
    init = InitInfo(**ADDRESS, packed=True, packed_buffer_size_bytes=8)
    assert [broadcast.nbytes for broadcast in plan_broadcasts(update, init)] == [12, 4]


@pytest.fixture
def disk(tmp_path):
    for folder in ("allowed/model", "allowed-not/model"):
        (tmp_path / folder).mkdir(parents=True)
        for name in ("config.json", "model.safetensors", "adapter_config.json"):
            (tmp_path / folder / name).write_text("{}")
    (tmp_path / "allowed/out").symlink_to(tmp_path / "allowed-not")
    (tmp_path / "allowed/loop").symlink_to("loop")
    (tmp_path / "allowed/latest").symlink_to("model")
    return tmp_path


def test_links_within_the_allowed_folders_are_followed(disk):
    weights = disk / "allowed/model/model.safetensors"
    weights.rename(disk / "allowed/blob")
    weights.symlink_to("../blob")
    assert AllowedFolders([disk / "allowed"]).checkpoint(disk / "allowed/latest") == weights.parent


@pytest.mark.parametrize(
    "path",
    ["-not/model", "/../allowed-not/model", "/out/model", "/loop/../out/model", "/no", "/\0"],
)
def test_a_folder_outside_is_refused(disk, path):
    with pytest.raises(InvalidParameterError, match="is not a folder within"):
        AllowedFolders([disk / "allowed"]).checkpoint(f"{disk}/allowed{path}")


@pytest.mark.parametrize("name", ["org/model", "memory://model"])
def test_hub_names_and_urls_are_refused(disk, monkeypatch, name):
    monkeypatch.chdir(disk / "allowed")
    with pytest.raises(InvalidParameterError, match="is not a folder within"):
        AllowedFolders(["."]).adapter(name)


@pytest.mark.parametrize("way", ["link", "config link", "index", "config", "pipe", "adapter"])
def test_a_file_outside_is_refused(disk, way):
    folder = disk / "allowed/model"
    outside = "../../allowed-not/model/model.safetensors"
    if way != "config link":
        (folder / "model.safetensors").unlink()
    if way == "link":
        (folder / "model.safetensors").symlink_to(outside)
    elif way == "config link":
        (folder / "config.json").unlink()
        (folder / "config.json").symlink_to(outside)
    elif way == "index":
        index = {"weight_map": {"a": outside}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    elif way == "config":
        (folder / "config.json").write_text(json.dumps({"transformers_weights": outside}))
    elif way == "pipe":
        os.mkfifo(folder / "model.safetensors.index.fp16.json")
    else:
        (folder / "adapter_model.safetensors").symlink_to(outside)
    folders = AllowedFolders([disk / "allowed"])
    with pytest.raises(InvalidParameterError, match="is not a file within"):
        (folders.adapter if way == "adapter" else folders.checkpoint)(str(folder))


@pytest.mark.parametrize("root", ["", "missing"])
def test_an_allowed_folder_has_to_exist(root):
    with pytest.raises(InvalidParameterError, match="allowed_weights_dir"):
        AllowedFolders([root])


def test_a_pickle_in_place_of_the_nccl_id_is_not_loaded(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for sent in (pickle.dumps(MakesFolder()), pickle.dumps(bytes(128)), b"\xff", b""):
        with pytest.raises(ValueError, match="other than vLLM's NCCL id"):
            nccl_id.parse(sent)
    assert not (tmp_path / "made").exists()


@pytest.mark.long
def test_the_nccl_id_and_calls_agree_with_vllms():
    import torch
    from vllm.distributed.device_communicators import pynccl_wrapper as theirs
    from vllm.distributed.utils import StatelessProcessGroup

    from samplepool.cluster.server.admin import nccl

    unique_id = bytes(range(100, 228))
    store = torch.distributed.HashStore()
    group = StatelessProcessGroup(rank=0, world_size=2, store=store)
    group.broadcast_obj(theirs.ncclUniqueId.from_buffer_copy(unique_id), src=0)
    assert nccl_id.parse(store.get(nccl_id.STORE_KEY)) == unique_id

    functions = {one.name: one.argtypes for one in theirs.NCCLLibrary.exported_functions}
    for name, types in nccl.SIGNATURES.items():
        assert list(map(ctypes.sizeof, types)) == list(map(ctypes.sizeof, functions[name]))
    for dtype in nccl.DATA_TYPES.keys() - {torch.bool}:
        assert nccl.DATA_TYPES[dtype] == theirs.ncclDataTypeEnum.from_torch(dtype)
