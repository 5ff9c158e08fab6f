import sys

from traced import is_loopback, outward, run_traced

SCRIPT = """
import psutil, socket, sys
from samplepool import Pool

with Pool(sys.argv[1], backend="vllm", tensor_parallel_size=2, kv_cache_tokens=512) as pool:
    assert pool.generate({"prompt_token_ids": [3]})[0].error is None
    print(*(c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN))
# This one attempt, at the namespace's own address, shows that the trace would catch another.
socket.socket().connect_ex(("192.0.2.2", 9))
"""


def test_vllm_stays_on_loopback_and_off_stdout(foreign_model, tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    program = [sys.executable, "-c", SCRIPT, foreign_model("experts")]
    printed, targets = run_traced(program, tmp_path / "trace")
    [listening] = printed.splitlines()
    assert all(map(is_loopback, listening.split()))
    assert outward(targets) == {("192.0.2.2", 9)}
