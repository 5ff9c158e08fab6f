"""Rank 1 of a trainer's group. Only this process imports torch, and receiver.py starts it.

Commands and replies are lines of JSON. The bytes of a broadcast follow its reply.
"""

import base64
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from samplepool.cluster.server.admin import nccl_id

if TYPE_CHECKING:
    import torch

_TRAINER_RANK = 0
_OWN_RANK = 1
_WORLD_SIZE = 2
_GRACE_SECONDS = 10  # The server's own timeout comes first.


def serve(descriptor: int) -> None:
    threading.Thread(target=_exit_with_server, daemon=True).start()
    server = socket.socket(fileno=descriptor)
    commands = map(json.loads, server.makefile("rb"))

    def reply(**fields: str) -> None:
        server.sendall(json.dumps(fields).encode() + b"\n")

    try:
        info = next(commands)
        backend = _choose_backend(info)
        reply(backend=backend)
        broadcast = _join_gloo(info) if backend == "gloo" else _join_nccl(info)
        reply()
        for command in commands:
            raw = _receive(broadcast, "cpu" if backend == "gloo" else "cuda", **command)
            reply()
            server.sendall(raw)
            del raw
    except ImportError as error:
        reply(error=f"{error}; the server needs torch to receive tensors")
    except Exception as error:
        reply(error=(str(error) or repr(error)).splitlines()[0][:500])
    os._exit(1)  # Closing a broken group could hang.


def _exit_with_server() -> None:
    sys.stdin.read()
    os._exit(0)


def _choose_backend(info: dict[str, Any]) -> str:
    import torch

    torch.set_num_threads(1)  # The cores are the shards'.
    backend: str | None = "nccl" if info["nccl_unique_id_b64"] else info["backend"]
    if backend == "nccl" and not torch.cuda.is_available():
        raise RuntimeError("NCCL needs a GPU, and the server's process sees none; use Gloo")
    return backend or ("nccl" if torch.cuda.is_available() else "gloo")


def _open_store(info: dict[str, Any]) -> Any:
    import torch

    return torch.distributed.TCPStore(  # type: ignore[attr-defined]
        host_name=info["master_address"],
        port=info["master_port"],
        world_size=_WORLD_SIZE,
        is_master=False,
        timeout=timedelta(seconds=info["timeout"] + _GRACE_SECONDS),
    )


def _join_gloo(info: dict[str, Any]) -> Callable[["torch.Tensor"], object]:
    import torch

    store = _open_store(info)
    group: Any = torch.distributed.ProcessGroupGloo(store, _OWN_RANK, _WORLD_SIZE, store.timeout)
    return lambda tensor: group.broadcast(tensor, _TRAINER_RANK).wait()


def _join_nccl(info: dict[str, Any]) -> Callable[["torch.Tensor"], object]:
    from samplepool.cluster.server.admin.nccl import Communicator

    if info["nccl_unique_id_b64"]:
        unique_id = base64.b64decode(info["nccl_unique_id_b64"])
    else:
        unique_id = nccl_id.parse(_open_store(info).get(nccl_id.STORE_KEY))
    communicator = Communicator(unique_id, _OWN_RANK, _WORLD_SIZE)
    return lambda tensor: communicator.receive(tensor, _TRAINER_RANK)


def _receive(
    broadcast: Callable[["torch.Tensor"], object], device: str, dtype_name: str, nbytes: int
) -> memoryview:
    import torch

    # Gloo takes a shorter tensor without a word. These bytes are NaN in every float type, so the
    # pool then refuses the rest.
    raw = torch.full((nbytes,), 0xFF, dtype=torch.uint8, device=device)
    broadcast(raw.view(getattr(torch, dtype_name)))
    return raw.cpu().numpy().data
