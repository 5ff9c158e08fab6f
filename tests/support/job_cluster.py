"""Two Ray nodes, with the dashboard that `ray job submit` needs, on loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from processes import wait_until

from samplepool.cluster.runtime.local_head import loopback_environment, refusing_port

RAY = str(Path(sys.executable).with_name("ray"))
# `ray start --address` refuses to run under the setting that keeps Ray on loopback.
WORKER = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

sizes = {"num_cpus": 1, "object_store_memory": 99_000_000, "dashboard_agent_listen_port": None}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes), head=False)
signal.pause()
"""


def free_port():
    with refusing_port() as port:
        return port.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill_node(node):
    for process in family(node):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    node.wait()


class JobCluster(contextlib.ExitStack):
    """It has a token and a temporary folder of its own, so it is nobody's default cluster."""

    def __init__(self):
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.environment = {
            **os.environ,
            **loopback_environment(self.enter_context(refusing_port())),
        }
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.environment["RAY_TMPDIR"] = folder
        self.port, self.dashboard_port, self.agent_port = (free_port() for _ in range(3))

    def start_head(self, *flags, **variables):
        command = [RAY, "start", "--head", "--block", "--disable-usage-stats", "--num-cpus=1"]
        command += ["--node-ip-address=127.0.0.1", "--dashboard-host=127.0.0.1"]
        command += [f"--port={self.port}", f"--dashboard-port={self.dashboard_port}"]
        command += [f"--dashboard-agent-listen-port={self.agent_port}"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=99000000"]
        head = self._start([*command, f"--ray-client-server-port={free_port()}", *flags], variables)
        wait_until(lambda: listens(self.port))
        return head

    def start_worker(self, **variables):
        return self._start([sys.executable, "-c", WORKER, f"127.0.0.1:{self.port}"], variables)

    def _start(self, command, variables):
        node = psutil.Popen(command, env=self.environment | variables, stdin=subprocess.DEVNULL)
        self.callback(kill_node, node)
        return node
