"""A local pool stays on its machine, even one with an outward address and a default route."""

import sys

import pytest
from traced import is_loopback, outward, run_traced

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


@pytest.mark.parametrize("ray", ["own", "cluster"])
def test_a_local_pool_connects_to_and_listens_on_loopback_only(tiny_model, tmp_path, ray):
    python = [sys.executable, "-c", SCRIPT, tiny_model("llama"), ray]
    printed, targets = run_traced(python, tmp_path / "trace")
    proxy_port, has_dashboard, *listening = printed.split()

    assert len(listening) >= 6
    assert [address for address in listening if not is_loopback(address)] == []
    # The lookups come from the dashboard's process, which a pool's own Ray does without.
    assert has_dashboard == str(ray == "cluster")
    assert (("127.0.0.1", int(proxy_port)) in targets) == (ray == "cluster")
    assert outward(targets) == {("192.0.2.2", 9)}
