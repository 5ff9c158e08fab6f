"""A local pool stays on its machine, even one with an outward address and a default route."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

NAMESPACE = ["unshare", "--net", "--map-root-user"]
# Both ends of the link are inside the namespace, so nothing sent on it can leave.
NETWORK = """
ip link set lo up
ip link add outward type veth peer name nowhere
ip address add 192.0.2.2/24 dev outward
ip link set outward up && ip link set nowhere up
ip route add default via 192.0.2.1
exec "$@"
"""
SCRIPT = """
import contextlib, psutil, socket, sys, time
from samplepool import Pool
from samplepool.testing import LocalCluster

def nodes():
    cluster = LocalCluster(nodes=1)
    cluster.add_node(resources={"TPU": 4})
    return cluster

start = nodes if sys.argv[2] == "cluster" else contextlib.nullcontext
with start(), Pool(sys.argv[1], tensor_parallel_size=2, metrics_port=0) as pool:
    assert pool.generate({"prompt_token_ids": [3]})[0].error is None
    time.sleep(8)  # Ray's head looks for cloud metadata a few seconds after it starts.
    shard = psutil.Process(pool.status().shards[0].pid)
    print(shard.parent().environ()["http_proxy"].rpartition(":")[2])
    print(any("dashboard.py" in " ".join(x.cmdline()) for x in psutil.Process().children(True)))
    print(*(c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN))
# This one attempt, at the namespace's own address, shows that the trace would catch another.
socket.socket().connect_ex(("192.0.2.2", 9))
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.parametrize("ray", ["own", "cluster"])
def test_a_local_pool_connects_to_and_listens_on_loopback_only(tiny_model, tmp_path, ray):
    tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    if not tools or subprocess.run([*NAMESPACE, "true"]).returncode:
        pytest.skip("needs unshare, ip, strace and the right to make a network namespace")
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", trace]
    python = [sys.executable, "-c", SCRIPT, tiny_model("llama"), ray]
    command = [*NAMESPACE, "bash", "-ec", NETWORK, "bash", *strace, *python]
    printed = subprocess.check_output(command, text=True, timeout=300)
    proxy_port, has_dashboard, *listening = printed.split()

    assert len(listening) >= 6
    assert [address for address in listening if not is_loopback(address)] == []
    pattern = r'_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    targets = {(address, int(port)) for port, address in re.findall(pattern, trace.read_text())}
    # The lookups come from the dashboard's process, which a pool's own Ray does without.
    assert has_dashboard == str(ray == "cluster")
    assert (("127.0.0.1", int(proxy_port)) in targets) == (ray == "cluster")
    # A name lookup would leave the machine by way of a resolver on loopback.
    outward = {(ip, port) for ip, port in targets if port == 53 or not is_loopback(ip)}
    assert outward == {("192.0.2.2", 9)}
