import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from samplepool.workers.transport import process_group

pytestmark = pytest.mark.slow

# Forks after the one slow import. Each shard prints a sum over the group, and where it listens.
SCRIPT = """
import json, os, psutil, torch, torch.distributed as dist
from samplepool.workers.transport.process_group import start_process_group
from samplepool.workers.transport.sockets import PeerAddresses, SocketCollective, listen_on

for hosts in (["127.0.0.1"], ["127.0.0.1"] * 2, ["127.0.0.2", "127.0.0.3"]):
    listeners = [listen_on(host) for host in hosts]
    peers = PeerAddresses([listener.getsockname() for listener in listeners], b"secret")
    for rank in range(len(hosts)):
        if not os.fork():
            own = listeners.pop(rank)
            listeners.clear()
            start_process_group("gloo", SocketCollective(own, peers, rank) if hosts[1:] else None)
            total, sockets = torch.tensor(rank + 1), psutil.Process().net_connections()
            dist.all_reduce(total)
            listening = [x.laddr.ip for x in sockets if x.status == "LISTEN"]
            os.write(1, json.dumps([total.item(), listening]).encode() + b"\\n")
            dist.barrier()
            os._exit(0)
    for _ in hosts:
        os.wait()
"""


def test_shards_form_a_group_that_listens_on_their_own_hosts_only():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=300)
    totals, listening = zip(*map(json.loads, printed.splitlines()), strict=True)
    assert totals == (1, 3, 3, 3, 3)
    assert {host for hosts in listening for host in hosts} == {"127.0.0.1", "127.0.0.2"}


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(["3", "0", "1"], ["3", "1"]), (["3", "0", "3"], []), (["3,4", "0", "1"], []), ([""] * 3, [])],
)
def test_a_nodes_gpus_are_listed_if_each_shard_has_its_own(monkeypatch, visible, expected):
    replies = iter([["a", "b", "a"], visible])
    monkeypatch.setattr(process_group, "gather_text", lambda *_: next(replies))
    assert process_group.node_gpus(SimpleNamespace(host="a")) == expected
