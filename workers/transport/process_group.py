"""Start torch.distributed among a stage's shards, listening only where their sockets do."""

import ipaddress
import os

import numpy as np
import psutil
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, HashStore, Store, TCPStore

from samplepool.workers.transport.region import create_region
from samplepool.workers.transport.sockets import SocketCollective, listen_on

_LOOPBACK = "127.0.0.1"
_TEXT_BYTES = 300


def start_process_group(backend: str, collective: SocketCollective | None) -> None:
    """Make the default group. All shards call this; without `collective`, this process is alone."""
    host = collective.host if collective else _LOOPBACK
    if interface := _interface(host):
        # Left alone, both libraries listen on the address of the machine's name or of its first
        # network. Between nodes, the user may know of a faster one than Ray's.
        for name, value in (("GLOO", interface), ("NCCL", f"={interface}")):
            if host == _LOOPBACK or f"{name}_SOCKET_IFNAME" not in os.environ:
                os.environ[f"{name}_SOCKET_IFNAME"] = value
    if collective:
        dist.init_process_group(
            backend, store=_store(collective), rank=collective.rank, world_size=collective.size
        )
    else:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


def gather_text(collective: SocketCollective, text: str) -> list[str]:
    """Each shard's short text, by rank."""
    own = np.frombuffer(text.encode().ljust(_TEXT_BYTES), np.uint8)
    return [row.tobytes().decode().rstrip() for row in collective.all_gather(own)]


def node_gpus(collective: SocketCollective) -> list[str]:
    """The GPUs of this node's shards by rank, as CUDA_VISIBLE_DEVICES names them. All call this.

    Ray shows an actor its own GPU only, and an exchange over NVLink has to see both ends. The list
    is empty unless each shard has one GPU to itself.
    """
    hosts = gather_text(collective, collective.host)
    visible = gather_text(collective, os.environ.get("CUDA_VISIBLE_DEVICES", "")[:_TEXT_BYTES])
    names = [name for host, name in zip(hosts, visible, strict=True) if host == collective.host]
    has_one_each = all(name and "," not in name for name in names)
    return names if has_one_each and len(set(names)) == len(names) else []


def _interface(host: str) -> str | None:
    """The name of the network interface that has this address."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == host for entry in addresses):
            return name
    return _interface(_LOOPBACK) if host != _LOOPBACK and _is_loopback(host) else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # A name.
        return False


def _store(collective: SocketCollective) -> Store:
    """The key-value store through which torch's processes find each other. The first hosts it."""
    hosts = gather_text(collective, collective.host)
    if set(hosts) == {_LOOPBACK}:
        # TCPStore would ask a name server about its peers. This file goes with its process.
        path = create_region() if collective.rank == 0 else ""
        return FileStore(gather_text(collective, path)[0], collective.size)
    if collective.rank:
        return TCPStore(hosts[0], int(gather_text(collective, "")[0]), collective.size)
    # Given only a host and a port, TCPStore listens on every interface.
    listener = listen_on(collective.host)
    port = listener.getsockname()[1]
    gather_text(collective, str(port))
    return TCPStore(
        collective.host, port, collective.size, True, master_listen_fd=listener.detach()
    )
