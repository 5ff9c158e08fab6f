"""Start torch.distributed among a stage's shards, listening on the link's host and no other."""

import ipaddress
import os

import numpy as np
import psutil
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, HashStore, Store, TCPStore

from samplepool.workers.transport.sockets import SocketCollective, listen_on

_LOOPBACK = "127.0.0.1"
_TEXT_BYTES = 300


def start_process_group(backend: str, link: SocketCollective | None) -> None:
    """Make the default group, of this process alone if there is no link. All shards call this."""
    host = link.host if link else _LOOPBACK
    if interface := _interface(host):
        # Left alone, both libraries listen on the address of the machine's name or of its first
        # network. Between nodes, the user may know of a faster one than Ray's.
        for name, value in (("GLOO", interface), ("NCCL", f"={interface}")):
            if host == _LOOPBACK or f"{name}_SOCKET_IFNAME" not in os.environ:
                os.environ[f"{name}_SOCKET_IFNAME"] = value
    rank, size = (link.rank, link.size) if link else (0, 1)
    store = _store(link) if link else HashStore()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def gather_text(link: SocketCollective, text: str) -> list[str]:
    """Each shard's short text, by rank."""
    own = np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8)
    return [row.tobytes().decode().rstrip() for row in link.all_gather(own)]


def node_gpus(link: SocketCollective) -> list[str]:
    """The GPUs of this node's shards by rank, as CUDA_VISIBLE_DEVICES names them. All call this.

    Ray shows an actor its own GPU only, and an exchange over NVLink has to see both ends. The list
    is empty unless each shard has one GPU to itself.
    """
    hosts = gather_text(link, link.host)
    visible = gather_text(link, os.environ.get("CUDA_VISIBLE_DEVICES", "")[:_TEXT_BYTES])
    names = [name for host, name in zip(hosts, visible, strict=True) if host == link.host]
    is_one_each = len(set(names)) == len(names) and all(x and "," not in x for x in names)
    return names if is_one_each else []


def _interface(host: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            return name
    return _interface(_LOOPBACK) if host != _LOOPBACK and _is_loopback(host) else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # A name.
        return False


def _store(link: SocketCollective) -> Store:
    hosts = gather_text(link, link.host)
    if set(hosts) == {_LOOPBACK}:
        # TCPStore would ask a name server about its peers. This file goes with its process.
        own = f"/proc/{os.getpid()}/fd/{os.memfd_create('samplepool')}" if link.rank == 0 else ""
        return FileStore(gather_text(link, own)[0], link.size)
    if link.rank:
        return TCPStore(hosts[0], int(gather_text(link, "")[0]), link.size)
    # Given only a host and a port, TCPStore listens on every interface.
    listener = listen_on(link.host)
    port = listener.getsockname()[1]
    gather_text(link, str(port))
    return TCPStore(link.host, port, link.size, True, master_listen_fd=listener.detach())
